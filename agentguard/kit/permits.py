"""Obtains all of an attempt's permits or none, and gives them back once."""

import functools
from typing import Any

from agentguard._support import collector
from agentguard.algorithms.steps import ADMIT, CHECK
from agentguard.core.attempt import Attempt
from agentguard.core.call import ToolCall
from agentguard.core.pricing import Bill
from agentguard.core.waiting import LINES, clean_up
from agentguard.errors import AgentGuardError
from agentguard.kit.gates import Permit
from agentguard.kit.plans import Plan
from agentguard.stores.base import Receipt, Step, undoing


class Permits:
    """What one attempt holds. Most attempts get a plain yes and succeed, and need none."""

    __slots__ = ("_all", "_attempt", "_call", "_failures_before", "_plan", "_state")

    def __init__(self, plan: Plan, call: ToolCall, attempt: Attempt, failures_before: int) -> None:
        self._plan = plan
        self._call = call
        self._attempt = attempt
        self._failures_before = failures_before
        self._state = _ASKING
        self._all = [Permit(request, call, attempt) for request in plan.requests]
        attempt.permits = self

    def holds(self, cell_id: str) -> bool:
        """Whether the attempt now has a permit of that state."""
        return any(p.at is not None and p.request.cell.id == cell_id for p in self._all)

    def granted_plainly(self, receipt: Receipt) -> None:
        """Stand for an admission that was a plain yes, now that there is something to settle."""
        self._state = _ADMITTED
        _take_in(self._all, receipt, ADMIT)

    async def obtain(self, receipt: Receipt | None = None, mode: str = ADMIT) -> None:
        """Return once every permit is granted. A call that has to wait holds none meanwhile.

        Args:
            receipt: The answer to the first try, if that has been made already.
            mode: With `CHECK`, only raise the refusal that an attempt would meet now.
        """
        call, attempt, permits = self._call, self._attempt, self._all
        if (quote := call.tool.price.fixed) is None:
            attempt.bill = Bill(quote := await call.tool.price.quote(call))
        blocked = None
        for permit in permits:
            if permit.request.varies:
                permit.argument = permit.request.prepare(permit)
                if permit.objection is not None and permit.request.is_binding:
                    blocked = blocked or permit
        if receipt is None:
            refused = await self._ask(mode, blocked)
        else:
            refused = _take_in(permits, receipt, mode)
        if refused is not None:
            await self._wait_for_turn(refused, mode, blocked)
        if mode == CHECK:
            return
        self._state = _ADMITTED
        if quote.amounts.cost:
            self._charge(quote.amounts.cost)
        for permit in permits:
            if permit.objection is not None:  # In a guard that only observes, as below.
                call.refuse(permit.objection)
            if permit.reply is None:
                continue
            if permit.at is not None:
                permit.request.granted(permit)
            elif error := permit.request.refusal(permit):
                call.refuse(error)

    async def settle(self, value: Any, error: BaseException | None) -> None:
        """End the attempt, in one step for each store. Only the first call counts."""
        state, attempt = self._state, self._attempt
        if state >= _ENDING:
            return
        if error is not None and collector.is_closing_us():
            self._state = _HANDED_ON
            end = self._end if state == _ADMITTED else self._give_up
            await clean_up(self._call, functools.partial(attempt.when_finished, end, None, error))
            return
        self._state = _ENDING
        if state == _ASKING:
            await self._give_up(value, error)
        elif attempt.unfinished is None:
            await self._end(value, error)
        else:
            if error is not None:
                await self._release([p for p in self._all if p.request.settles_at_failure], error)
            await attempt.unfinished.then(self._end)
            self._state = _HANDED_ON

    def let_go(self) -> None:
        """Give back what an interrupt has kept `settle` from giving back."""
        if self._state == _HANDED_ON:
            return
        self._state = _HANDED_ON
        if self._attempt.unfinished is not None:  # An abandoned thread still needs its slot.
            self._attempt.unfinished.add(self._end)
            return
        for permit in self._all:
            permit.leave_line()
            permit.request.let_go(permit)
        self._attempt.permits = None

    async def _wait_for_turn(self, refused: Permit, mode: str, blocked: Permit | None) -> None:
        waiting: Permit | None = refused
        try:
            while waiting is not None:
                if waiting.objection is not None:
                    raise waiting.objection
                # A place that it kept in an earlier line would hold up calls that could run.
                for earlier in self._all[: self._all.index(waiting)]:
                    earlier.leave_line()
                if not collector.catch_up():
                    await waiting.request.wait(waiting)
                waiting = await self._ask(mode, blocked)
        finally:
            for permit in self._all:
                permit.leave_line()

    async def _ask(self, mode: str, refused: Permit | None) -> Permit | None:
        """Ask every store. Return the first permit that was refused, or that is behind in line."""
        plan, permits = self._plan, self._all
        if plan.queues and LINES:
            refused = next((p for p in permits if p is refused or _is_behind(p)), None)
            if refused is not None:
                refused.reply = None
        for places, batch in plan.groups:
            group = permits if len(places) == len(permits) else [permits[at] for at in places]
            if refused is not None:
                # Only to learn of an earlier refusal, so that every store gives the same one.
                mode, batch = CHECK, None
                if not (group := [permits[at] for at in places if at < permits.index(refused)]):
                    continue
            store = group[0].request.cell.store
            batch = batch or store.batch(list(map(_step_of, group)))
            receipt = await batch.ask(self._call, mode) if store.is_shared else batch.run(mode)
            if (refused := _take_in(group, receipt, mode) or refused) is not None:
                await self._take_back()
        return refused

    async def _take_back(self) -> None:
        """Undo what one store has granted, because another has not."""
        taken = [permit for permit in self._all if permit.at is not None]
        steps = {}
        for permit in taken:
            receipt, permit.at = (permit.at or 0.0, {0: permit.reply}, False), None
            for step in undoing([_step_of(permit)], receipt):
                steps[permit] = step
        await self._tell(steps)
        for permit in taken:
            permit.request.taken_back(permit)

    async def _give_up(self, value: Any, error: BaseException | None) -> None:
        await self._take_back()
        if not isinstance(error, AgentGuardError):  # It may have come before a reply was read.
            self._state = _ENDING
            self.let_go()
        self._attempt.permits = None

    async def _end(self, value: Any, error: BaseException | None) -> None:
        attempt = self._attempt
        try:
            if (bill := attempt.bill) is not None:
                await bill.settle(self._call, attempt, value, error)
                self._charge(bill.used.cost)
            elif attempt.cost and not attempt.started:
                self._charge(0)
        except BaseException as problem:
            error = problem
            raise
        finally:
            await self._release(self._all, error)
            attempt.permits = None

    async def _release(self, permits: list[Permit], error: BaseException | None) -> None:
        overlapped_failure, steps = self._plan.failures.count != self._failures_before, {}
        for permit in permits:
            if permit.at is not None:
                permit.overlapped_failure = overlapped_failure
                if step := permit.request.release(permit, error):
                    steps[permit] = step
                permit.at = None
        if steps:
            await self._tell(steps, announce=True)

    async def _tell(self, steps: dict[Permit, Step], *, announce: bool = False) -> None:
        """Send the steps for the first one's store, and then the rest."""
        if not steps:
            return
        first, rest, replies = next(iter(steps)), None, None
        if len(self._plan.groups) > 1:
            key = _batch_key(first)
            rest = {permit: step for permit, step in steps.items() if _batch_key(permit) != key}
            steps = {permit: step for permit, step in steps.items() if permit not in rest}
        try:
            batch = first.request.cell.store.batch(list(steps.values()))
            replies = await batch.tell(self._call, locally=first.is_local)
        finally:  # A cancellation while one store answers must not keep it from the others.
            if rest:
                await self._tell(rest, announce=announce)
            for place, permit in enumerate(steps if announce else ()):
                permit.request.released(permit, replies.get(place) if replies else None)

    def _charge(self, cost: int) -> None:
        self._plan.tally.cost += cost - self._attempt.cost
        self._attempt.cost = cost


_ASKING, _ADMITTED, _ENDING, _HANDED_ON = range(4)


def _take_in(group: list[Permit], receipt: Receipt, mode: str) -> Permit | None:
    """Give each permit its reply. Return the one that was refused, if one was."""
    at, replies, is_local = receipt
    given, refused = [], None
    for place, permit in enumerate(group):
        permit.reply = reply = replies.get(place) if replies else None
        if reply is None or not permit.request.cell.machine.refuses(reply):
            given.append(permit)
        elif permit.request.is_binding:
            refused = permit
            break
    for permit in given:
        if refused is None and mode == ADMIT:
            permit.at, permit.is_local = at, is_local
        else:
            permit.request.taken_back(permit)
    return refused


def _step_of(permit: Permit) -> Step:
    request = permit.request
    return Step(request.cell, request.operation, permit.argument, request.is_binding)


def _is_behind(permit: Permit) -> bool:
    if permit.place is not None:
        return not permit.place.is_first
    return permit.request.queues and permit.request.cell.id in LINES


def _batch_key(permit: Permit) -> str:
    return permit.request.cell.store.batch_key(permit.request.cell)
