"""Obtains all of an attempt's permits or none, and gives them back once."""

from collections.abc import Iterable, Sequence
from typing import Any

from agentguard._support import collector
from agentguard.algorithms.steps import ADMIT, CHECK
from agentguard.core.attempt import Attempt
from agentguard.core.call import ToolCall
from agentguard.core.pricing import Bill
from agentguard.core.runtime import RUNTIME
from agentguard.core.waiting import LINES, clean_up
from agentguard.errors import AgentGuardError
from agentguard.kit.gates import Failures, Permit, Request
from agentguard.stores.base import Batch, Receipt, Step, undoing

_NO_FAILURES = Failures()


class Plan:
    """The requests that admit a tool's attempts, in the batches that their stores take.

    Attributes:
        groups: The places of each store's requests, memory first, with their batch if it is fixed.
        batch: The one batch, if there is one, it is in memory, and a plain yes needs nothing more.
    """

    __slots__ = ("batch", "epoch", "failures", "groups", "is_plain", "queues", "requests")

    def __init__(self, requests: Sequence[Request], epoch: object, has_bill: bool) -> None:
        self.requests = requests
        self.epoch = epoch
        self.failures = _NO_FAILURES
        self.queues = varies = settles = False
        places: dict[str, list[int]] = {}
        steps: list[Step] = []
        for request in requests:
            cell = request.cell
            places.setdefault(cell.store.batch_key(cell), []).append(len(steps))
            steps.append(Step(cell, request.operation, request.argument, request.is_binding))
            self.failures = request.failures or self.failures
            self.queues = self.queues or request.queues
            varies, settles = varies or request.varies, settles or request.always_settles
        self.groups: list[tuple[list[int], Batch | None]] = [
            (group, None if varies else _batch([steps[place] for place in group]))
            for _, group in sorted(places.items())
        ]
        self.is_plain = not (varies or settles or has_bill) and len(places) <= 1
        self.batch = self.groups[0][1] if self.is_plain and places else None
        if self.batch is not None and requests[0].cell.store.is_shared:
            self.is_plain = False


class Permits:
    """What one attempt holds. Most attempts get a plain yes and succeed, and need none."""

    def __init__(self, plan: Plan, call: ToolCall, attempt: Attempt) -> None:
        self._plan = plan
        self._call = call
        self._attempt = attempt
        self._failures_before = plan.failures.count
        self._all = [Permit(request, call, attempt) for request in plan.requests]
        self._is_admitted = self._is_ending = self._has_ended = False
        attempt.permits = self

    def holds(self, cell_id: str) -> bool:
        """Whether the attempt now has a permit of that state."""
        return any(p.at is not None and p.request.cell.id == cell_id for p in self._all)

    def granted_plainly(self, receipt: Receipt, failures_before: int) -> None:
        """Stand for an admission that was a plain yes, now that there is something to settle."""
        self._is_admitted, self._failures_before = True, failures_before
        for permit in self._all:
            permit.at = receipt[0]

    async def obtain(self, receipt: Receipt | None = None) -> None:
        """Return once every permit is granted. A call that has to wait holds none meanwhile.

        `receipt` is the answer to the first try, if that has been made already.
        """
        try:
            if receipt is None:
                await self._prepare()
                waiting = await self._ask(ADMIT)
            else:
                waiting = self._take_in(self._all, receipt, ADMIT)
            while waiting is not None:
                if waiting.objection is not None:
                    raise waiting.objection
                # A place that it keeps in an earlier line would hold up calls that could run.
                for earlier in self._all[: self._all.index(waiting)]:
                    earlier.leave_line()
                if not collector.catch_up():
                    await waiting.request.wait(waiting)
                waiting = await self._ask(ADMIT)
        finally:
            for permit in self._all if self._plan.queues else ():
                permit.leave_line()
        self._is_admitted = True
        self._charge(self._reserved())
        for permit in self._all:
            if permit.objection is not None:
                self._call.refuse(permit.objection)
            if permit.reply is not None:
                self._announce(permit)

    async def check(self) -> None:
        """Raise the refusal that an attempt would meet now, and take nothing."""
        await self._prepare()
        refused = await self._ask(CHECK)
        if error := refused and (refused.objection or refused.request.refusal(refused)):
            raise error

    async def settle(self, value: Any, error: BaseException | None) -> None:
        """End the attempt, in one step for each store. Only the first call counts."""
        if not self._is_ending:
            self._is_ending = True
            if error is not None and collector.is_closing_us():
                self._has_ended = True
            await clean_up(self._call, lambda: self._settle(value, error))

    def let_go(self) -> None:
        """Give back what an interrupt has kept `settle` from giving back."""
        if not self._has_ended:
            self._has_ended = True
            if self._attempt.unfinished is not None:  # An abandoned thread still needs its slot.
                self._attempt.unfinished.add(self._end)
                return
            for permit in self._all:
                permit.leave_line()
                permit.request.let_go(permit)
            self._attempt.permits = None

    async def _prepare(self) -> None:
        price = self._call.tool.price
        if price.fixed is None:
            self._attempt.bill = Bill(await price.quote(self._call))
        for permit in self._all:
            if permit.request.varies:
                permit.argument = permit.request.prepare(permit)

    async def _ask(self, mode: str) -> Permit | None:
        """Ask every store. Return the first permit that was refused, or that is behind in line."""
        permits = self._all
        waiting = next(filter(_need_not_ask, permits), None)
        if waiting is not None:
            waiting.reply = None
        for places, batch in self._plan.groups:
            group = [permits[place] for place in places]
            if waiting is not None:
                # Only to learn of an earlier refusal, so that every store gives the same one.
                mode, batch = CHECK, None
                group = [permits[place] for place in places if place < permits.index(waiting)]
            if group:
                batch = batch or _batch([permit.step for permit in group])
                waiting = self._take_in(group, await batch.ask(self._call, mode), mode) or waiting
                if waiting is not None:
                    await self._take_back()
        return waiting

    def _take_in(self, group: list[Permit], receipt: Receipt, mode: str) -> Permit | None:
        at, replies, is_local = receipt
        given = []
        for place, permit in enumerate(group):
            request = permit.request
            permit.reply = reply = replies.get(place) if replies else None
            if reply is None or not request.cell.machine.refuses(reply):
                given.append(permit)
            elif request.is_binding:
                for earlier in given:
                    earlier.request.taken_back(earlier)
                return permit
        for permit in given:
            if mode == ADMIT:
                permit.at, permit.is_local = at, is_local
            else:
                permit.request.taken_back(permit)
        return None

    async def _take_back(self) -> None:
        """Undo what one store has granted, because another has not."""
        taken = [permit for permit in self._all if permit.at is not None]
        steps = [
            (permit, step)
            for permit in taken
            for step in undoing([permit.step], (permit.at or 0.0, {0: permit.reply}, False))
        ]
        for permit in taken:
            permit.at = None
        for group in _by_store(steps):
            await _batch([step for _, step in group]).tell(self._call, locally=group[0][0].is_local)
        for permit in taken:
            permit.request.taken_back(permit)

    def _announce(self, permit: Permit) -> None:
        if permit.at is not None:
            permit.request.granted(permit)
        elif error := permit.request.refusal(permit):
            self._call.refuse(error)

    async def _settle(self, value: Any, error: BaseException | None) -> None:
        attempt = self._attempt
        if not self._is_admitted:
            await self._take_back()
            self._has_ended = isinstance(error, AgentGuardError)  # A refusal has taken nothing.
            self.let_go()
            attempt.permits = None
        elif attempt.unfinished is None:
            await self._end(value, error)
        else:
            if error is not None:
                await self._release([p for p in self._all if p.request.settles_at_failure], error)
            await attempt.unfinished.then(self._end)
            self._has_ended = True

    async def _end(self, value: Any, error: BaseException | None) -> None:
        attempt = self._attempt
        try:
            if attempt.bill is not None:
                await attempt.bill.settle(self._call, attempt, value, error)
        except BaseException as problem:
            error = problem
            raise
        finally:
            used = attempt.bill.used.cost if attempt.bill else self._reserved() * attempt.started
            self._charge(used)
            await self._release(self._all, error)
            self._has_ended, attempt.permits = True, None

    async def _release(self, permits: Iterable[Permit], error: BaseException | None) -> None:
        overlapped_failure, steps = self._plan.failures.count != self._failures_before, []
        for permit in permits:
            if permit.at is not None:
                permit.overlapped_failure = overlapped_failure
                if step := permit.request.release(permit, error):
                    steps.append((permit, step))
                permit.at = None
        await self._tell(_by_store(steps))

    async def _tell(self, groups: list[list[tuple[Permit, Step]]]) -> None:
        if groups:
            group, replies = groups[0], None
            try:
                batch = _batch([step for _, step in group])
                replies = await batch.tell(self._call, locally=group[0][0].is_local)
            finally:  # A cancellation while one store answers must not keep it from the others.
                await self._tell(groups[1:])
                for place, (permit, _) in enumerate(group):
                    permit.request.released(permit, replies and replies.get(place))

    def _reserved(self) -> int:
        bill = self._attempt.bill
        quote = bill.quote if bill else self._call.tool.price.fixed
        return quote.amounts.cost if quote else 0

    def _charge(self, cost: int) -> None:
        RUNTIME.tallies[self._call.tool.name].cost += cost - self._attempt.cost
        self._attempt.cost = cost


def _need_not_ask(permit: Permit) -> bool:
    """Whether it has an objection, or others are ahead of it."""
    if permit.objection is not None:
        return permit.request.is_binding
    if permit.place is not None:
        return not permit.place.is_first
    return permit.request.queues and bool(LINES) and permit.request.cell.id in LINES


def _batch(steps: list[Step]) -> Batch:
    return steps[0].cell.store.batch(steps)


def _by_store(steps: list[tuple[Permit, Step]]) -> list[list[tuple[Permit, Step]]]:
    groups: dict[str, list[tuple[Permit, Step]]] = {}
    for permit, step in steps:
        groups.setdefault(step.cell.store.batch_key(step.cell), []).append((permit, step))
    return [group for _, group in sorted(groups.items())]
