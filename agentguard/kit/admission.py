"""The layer that makes each attempt: it asks all the gates in one step, and settles in one more."""

from collections.abc import Sequence
from typing import Any

from agentguard.algorithms.steps import CHECK
from agentguard.core.attempt import WAITING, Attempt
from agentguard.core.call import ToolCall, attempt_of, open_attempt
from agentguard.core.layer import Handler
from agentguard.core.runtime import RUNTIME
from agentguard.core.tool import Tool
from agentguard.core.waiting import LINES
from agentguard.kit.gates import Request, Requester
from agentguard.kit.permits import Permits
from agentguard.kit.plans import Plan
from agentguard.stores.base import Receipt


class Admission:
    """Admits one tool's attempts.

    Args:
        requesters: Its gates, in the order in which their refusals count.
        tool: The tool.
        always_holds: Give every attempt its `permits`, for a layer inside that may end it early.
    """

    def __init__(
        self, requesters: Sequence[Requester], tool: Tool, *, always_holds: bool = False
    ) -> None:
        self._requesters = requesters
        self._has_bill = always_holds or tool.price.fixed is None
        self._outside_sessions: dict[Any, Any] = {}
        self._kept: tuple[object, dict[Requester, Sequence[Request]]] = None, {}

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        outside_sessions = self._outside_sessions
        cost = tool.price.fixed.amounts.cost if tool.price.fixed else 0

        async def run(call: ToolCall) -> Any:
            attempt = open_attempt(call)
            session = call.session
            plan = (outside_sessions if session is None else session.state).get(self)
            if plan is None or plan.epoch is not RUNTIME.epoch:
                plan = await self._plan(call)
            granted, failures = None, plan.failures.count
            try:
                try:
                    if not plan.is_plain or (plan.queues and LINES):
                        await Permits(plan, call, attempt, failures).obtain()
                    elif (receipt := plan.batch.run() if plan.batch else _YES)[1] and (
                        plan.has_news(receipt[1])
                    ):
                        await Permits(plan, call, attempt, failures).obtain(receipt)
                    else:
                        granted = receipt
                        if cost:
                            attempt.cost = cost
                            plan.tally.cost += cost
                    value = await inner(call)
                except BaseException as error:
                    if permits := _held(plan, call, attempt, granted, failures):
                        await permits.settle(None, error)
                    raise
                if (
                    granted is None or attempt.stage == WAITING or failures != plan.failures.count
                ) and (permits := _held(plan, call, attempt, granted, failures)):
                    await permits.settle(value, None)
                return value
            except BaseException:
                if attempt.permits is not None:  # An interrupt has cut the settling short.
                    attempt.permits.let_go()
                raise

        return run

    async def check(self, call: ToolCall) -> None:
        """Raise the refusal that an attempt would meet now, without making one."""
        await Permits(await self._plan(call), call, Attempt(), 0).obtain(mode=CHECK)

    async def _plan(self, call: ToolCall) -> Plan:
        """Gather the gates' requests, and keep them for as long as they stay the same."""
        epoch = RUNTIME.epoch
        if self._kept[0] is not epoch:
            self._kept = epoch, {}
        kept, is_settled = self._kept[1], True
        requests: list[Request] = []
        for requester in self._requesters:
            if (own := kept.get(requester)) is None:
                own = await requester.requests(call)
                if not requester.is_settled_for(call):
                    is_settled = False
                elif not requester.varies_by_session:
                    kept[requester] = own
            requests += own
        plan = Plan(requests, epoch, RUNTIME.tallies[call.tool.name], self._has_bill)
        if is_settled:
            (self._outside_sessions if call.session is None else call.session.state)[self] = plan
        return plan


_YES: Receipt = 0.0, None, False


def _held(
    plan: Plan, call: ToolCall, attempt: Attempt, granted: Receipt | None, failures: int
) -> Permits | None:
    if granted is not None:
        Permits(plan, call, attempt, failures).granted_plainly(granted)
    permits: Permits | None = attempt.permits
    return permits


class Repeats:
    """Sits beneath users' per-attempt layers. Each further run of the tool is an attempt too.

    Args:
        admission: Admits those further attempts.
    """

    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            attempt = attempt_of(call)
            if (runs := attempt.runs) is None:
                attempt.runs = runs = _Runs(attempt)
                return await runs.first(inner, call)
            await runs.repeated()
            return await admitted(call)

        admitted = self._admission.wrap(run, tool)
        return run


class _Runs:
    """Ends an attempt with its own run of the tool, once a layer asks for another."""

    def __init__(self, attempt: Attempt) -> None:
        self._permits = attempt.permits
        self._ending: tuple[Any, BaseException | None] | None = None
        self._is_repeated = False

    async def first(self, inner: Handler, call: ToolCall) -> Any:
        try:
            value = await inner(call)
            self._ending = value, None
            return value
        except BaseException as error:
            self._ending = None, error
            raise
        finally:
            if self._is_repeated:
                await self.repeated()

    async def repeated(self) -> None:
        self._is_repeated = True
        if self._ending is not None:
            await self._permits.settle(*self._ending)
