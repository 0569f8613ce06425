"""Caps how many calls run at once, with a bounded first-come queue."""

from typing import Any

from agentguard import kit
from agentguard.algorithms.machine import Holder
from agentguard.algorithms.slots import Slots
from agentguard.errors import ConcurrencyLimitError
from agentguard.kit import RUNTIME, Cell, Limiter, Per, Permit, Request, Step, Tool, settings


class ConcurrencyLimiter(Limiter):
    """Raises `ConcurrencyLimitError` when its slots and its queue are full.

    Threads and tasks share the slots. A stream holds one until it ends, and so does a thread that
    a timeout has abandoned. It also guards a block, as `with limiter:` or `async with limiter:`.

    Args:
        max_running: How many calls may run at once.
        max_queued: How many may wait in each process, in order and within their deadline.
        name: Finds its state by this name, also in other processes.
        store: Keeps its state here rather than in the default store.
        per: `"all"`, `"tool"`, `"session"`, `"tenant"` or `key(call)`: who shares one state.
    """

    machine = Slots

    @settings.checked
    def __init__(
        self,
        max_running: int,
        max_queued: int = 0,
        *,
        name: str | None = None,
        store: Any = None,
        per: Per | None = None,
    ) -> None:
        self.max_running = settings.count("max_running", max_running)
        self.max_queued = settings.count("max_queued", max_queued, minimum=0)
        super().__init__(self.max_running, name, store, per)

    @property
    def running(self) -> int:
        """How many slots are taken."""
        return sum(cell.apply(Slots.read) for cell in self.visible_cells())

    def reset(self) -> None:
        cells = self.visible_cells()
        super().reset()
        for cell in cells:
            kit.wake_first(cell.id)

    def request(self, cell: Cell, tool: Tool) -> Request:
        return _Slot(self, cell, tool)


class _Slot(Request):
    varies = always_settles = True

    def __init__(self, limiter: ConcurrencyLimiter, cell: Cell, tool: Tool) -> None:
        super().__init__(cell, Slots.acquire, None, tool)
        self._limiter = limiter
        self.queues = self.is_binding

    def prepare(self, permit: Permit) -> Holder:
        return Holder(kit.unique_id(), self.cell.store.lease)

    def refusal(self, permit: Permit) -> ConcurrencyLimitError:
        limiter = self._limiter
        return self._error(
            permit,
            f"is at its limit of {limiter.max_running} running and {limiter.max_queued} queued "
            "calls; try again when one has ended",
        )

    async def wait(self, permit: Permit) -> None:
        if permit.place is None:
            self._queue(permit)
        elif permit.gives_up_at is not None and RUNTIME.clock.ticks() >= permit.gives_up_at:
            raise self._deadlock(permit)
        else:
            await permit.place.wait_in_time(permit.call, "a free slot", self.cell.store.poll)

    def granted(self, permit: Permit) -> None:
        self.cell.keep_renewing(permit, Slots.renew, permit.argument)

    def taken_back(self, permit: Permit) -> None:
        kit.wake_first(self.cell.id)

    def release(self, permit: Permit, error: BaseException | None) -> Step:
        self.cell.store.stop_renewing(permit)
        return Step(self.cell, Slots.release, permit.argument)

    def released(self, permit: Permit, reply: None) -> None:
        kit.wake_first(self.cell.id)

    def let_go(self, permit: Permit) -> None:
        self.cell.store.stop_renewing(permit)
        if permit.argument is not None:
            self.cell.post(Slots.release, permit.argument)
            kit.wake_first(self.cell.id)

    def _queue(self, permit: Permit) -> None:
        if not self._limiter.max_queued:
            raise self.refusal(permit)
        callers = [attempt for _, attempt in kit.callers_of(permit.call) if attempt]
        holders = [each for each in callers if each.permits and each.permits.holds(self.cell.id)]
        place = permit.join_line(blocks=holders)
        if place.ahead >= self._limiter.max_queued:
            raise self.refusal(permit)
        if holders and place.blocked >= self._limiter.max_running:
            raise self._deadlock(permit)
        if holders and self.cell.store.is_shared:  # Other processes may be stuck in the same way.
            permit.gives_up_at = RUNTIME.clock.ticks() + self.cell.store.lease

    def _deadlock(self, permit: Permit) -> ConcurrencyLimitError:
        return self._error(
            permit,
            "would wait for a slot that its own callers hold; give the inner tool a limiter of "
            "its own",
        )

    def _error(self, permit: Permit, problem: str) -> ConcurrencyLimitError:
        return ConcurrencyLimitError(
            f"'{permit.call.tool_name}' {problem}",
            tool_name=permit.call.tool_name,
            max_running=self._limiter.max_running,
            max_queued=self._limiter.max_queued,
        )
