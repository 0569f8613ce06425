"""Runs a user's own machine on a store that cannot: read it, apply the step here, swap it back."""

from agentguard._support import collector
from agentguard.algorithms.document import Document, Swap
from agentguard.algorithms.steps import ADMIT, APPLY, Replies, apply_steps
from agentguard.core.call import ToolCall
from agentguard.core.sync import run_sync
from agentguard.errors import StoreUnavailableError
from agentguard.stores.base import Batch, Receipt, Step
from agentguard.stores.transport import peek, state_from, text_of


class OptimisticBatch(Batch):
    """It holds one step, and starts again whenever another process was quicker."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def run(self, mode: str = ADMIT) -> Receipt:
        return run_sync(self._apply(None, mode))

    async def ask(self, call: ToolCall, mode: str = ADMIT) -> Receipt:
        return await self._apply(call, mode)

    async def tell(self, call: ToolCall, *, locally: bool = False) -> Replies:
        try:
            return (await self._apply(call, APPLY))[1]
        except StoreUnavailableError:
            return None

    def post(self, *, locally: bool = False) -> None:
        collector.put_off(lambda: self.run(APPLY))

    async def _apply(self, call: ToolCall | None, mode: str) -> Receipt:
        step, cell = self._step, self._step.cell
        stored = cell.store.cell(Document, cell.key, None)

        async def send(own: Step) -> Receipt:
            batch = cell.store.batch([own])
            return batch.run(APPLY) if call is None else await batch.ask(call, APPLY)

        while True:
            now, found, _ = await send(Step(stored, peek))
            before = found[0].text if found else ""
            state = state_from(cell.machine, before)
            bound = step.bound_to(state, 0)
            replies = apply_steps([bound], now, now, mode)
            if (after := text_of(state)) == (before or text_of(cell.machine())):
                return now, replies, False
            swap = Swap(before, after, state.keep_until(now, cell.rules))
            if (await send(Step(stored, Document.swap, swap)))[1] == {0: True}:
                return now, replies, False
