"""Lets a gate guard a `with` block, as one attempt of a tool that has nothing else."""

import functools
import sys
import threading
from types import FrameType, TracebackType
from typing import Any, NamedTuple, Self

from agentguard._support.locking import LOCK
from agentguard._support.loops import running_task
from agentguard.core.attempt import STARTED, Attempt
from agentguard.core.call import ToolCall, new_call, open_attempt
from agentguard.core.pricing import FREE
from agentguard.core.runtime import RUNTIME, Tally
from agentguard.core.sync import run_sync
from agentguard.core.tool import Tool
from agentguard.core.verdicts import note_raised
from agentguard.errors import ConfigurationError
from agentguard.kit.gates import Gate
from agentguard.kit.permits import Permits
from agentguard.kit.plans import Plan


class _Block(NamedTuple):
    call: ToolCall
    attempt: Attempt
    permits: Permits
    runner: object
    """The task or thread that entered it."""


_open: dict[tuple["BlockGate", FrameType], list[_Block]] = {}


class BlockGate(Gate):
    """A gate that is also a context manager, sync and async. Many may be inside it at once."""

    def __enter__(self) -> Self:
        run_sync(self._begin(sys._getframe(1), is_async=False))
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        run_sync(self._end(sys._getframe(1), error))

    async def __aenter__(self) -> Self:
        await self._begin(sys._getframe(1), is_async=True)
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._end(sys._getframe(1), error)

    async def _begin(self, frame: FrameType, *, is_async: bool) -> None:
        if self.name is None and self.store().is_shared:
            raise ConfigurationError(
                f"a {type(self).__name__} around a block needs name= in a shared store, since "
                "there is no tool to know it by"
            )
        tool = _tool(self.name or "block", is_async)
        call = new_call(tool, (), {})
        plan = Plan(await self.requester(tool).requests(call), RUNTIME.epoch, Tally(), False)
        attempt = open_attempt(call)
        permits = Permits(plan, call, attempt, plan.failures.count)
        try:
            await permits.obtain()
            attempt.stage = STARTED
            with LOCK:
                _open.setdefault((self, frame), []).append(
                    _Block(call, attempt, permits, _runner())
                )
        except BaseException as error:
            await _settle(permits, error)
            raise

    async def _end(self, frame: FrameType, error: BaseException | None) -> None:
        with LOCK:
            if (key := (self, frame)) not in _open:  # An ExitStack leaves from another frame.
                own, runner = [key for key in _open if key[0] is self], _runner()
                key = next((key for key in own[::-1] if _open[key][-1].runner == runner), own[0])
            call, attempt, permits, _ = _open[key].pop()
            if not _open[key]:
                del _open[key]
        try:
            if error is not None:
                note_raised(call, attempt, error)
        finally:
            await _settle(permits, error)


async def _settle(permits: Permits, error: BaseException | None) -> None:
    try:
        await permits.settle(None, error)
    except BaseException:
        permits.let_go()
        raise


def _runner() -> object:
    return running_task() or threading.get_ident()


@functools.lru_cache(maxsize=256)
def _tool(name: str, is_async: bool) -> Tool:
    def block() -> None: ...

    async def async_block() -> None: ...

    function: Any = async_block if is_async else block
    return Tool.of(function, FREE, {"name": name})
