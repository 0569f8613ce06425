"""Caps how many calls run at once, with a bounded first-come queue."""

from typing import Any

from agentguard._support.ids import unique_id
from agentguard.algorithms.machine import Holder
from agentguard.algorithms.slots import Slots
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.layer import Handler
from agentguard.core.tool import Tool
from agentguard.core.unfinished import run_then
from agentguard.core.waiting import LINES, Place, wake_first
from agentguard.errors import ConcurrencyLimitError
from agentguard.stores.base import Cell
from agentguard.stores.placement import Per, StatefulLayer


class ConcurrencyLimiter(StatefulLayer):
    """Raises `ConcurrencyLimitError` when its slots and its queue are full.

    Threads and tasks share the slots. A stream holds one until it ends, and so does a thread that
    a timeout has abandoned.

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
        super().reset()
        for line_id in tuple(LINES):
            wake_first(line_id)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        placement = self.place(tool)

        async def run(call: ToolCall) -> Any:
            cell = await placement.find(call)
            holder = Holder(unique_id(), cell.store.lease)
            if not await self._acquire(call, cell, holder):
                return await inner(call)
            stop_renewing = cell.keep_renewing(Slots.renew, holder)

            async def release(*_: object) -> None:
                stop_renewing()
                try:
                    await cell.tell(call, Slots.release, holder)
                finally:
                    wake_first(cell.id)

            return await run_then(call, inner, release)

        return run

    async def _acquire(self, call: ToolCall, cell: Cell, holder: Holder) -> bool:
        """Take a slot. Return False if it was refused, in a guard that only observes."""

        def undo(taken: bool) -> tuple[Any, Holder] | None:
            return (Slots.release, holder) if taken else None

        if cell.id not in LINES and await cell.ask(call, Slots.acquire, holder, undo):
            return True
        if self.max_queued and not call.tool.observing:
            with Place(cell.id, call) as place:
                if place.ahead < self.max_queued:
                    while not (
                        place.is_first and await cell.ask(call, Slots.acquire, holder, undo)
                    ):
                        await place.wait_in_time(call, "a free slot", cell.store.poll)
                    return True
        call.refuse(
            ConcurrencyLimitError(
                f"'{call.tool_name}' is at its limit of {self.max_running} running and "
                f"{self.max_queued} queued calls; try again when one has ended",
                tool_name=call.tool_name,
                max_running=self.max_running,
                max_queued=self.max_queued,
            )
        )
        return False
