"""Work that goes on after its attempt has ended: an abandoned thread, or an SDK's open stream."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from agentguard._support.locking import LOCK
from agentguard.core.call import ToolCall
from agentguard.core.layer import Handler

Sequel: TypeAlias = Callable[[Any, BaseException | None], Awaitable[None]]


class Unfinished:
    """Lets layers put off what they do at the end of an attempt until the work really ends."""

    def __init__(self) -> None:
        self._sequels: list[Sequel] = []
        self._ending: tuple[Any, BaseException | None] | None = None

    async def then(self, sequel: Sequel) -> None:
        """Run `sequel(value, error)` when the work ends, or now if it already has."""
        with LOCK:
            if self._ending is None:
                self._sequels.append(sequel)
                return
        await sequel(*self._ending)

    async def finish(self, value: Any, error: BaseException | None) -> None:
        """End the work. Only the first call counts."""
        with LOCK:
            if self._ending is not None:
                return
            self._ending = value, error
        await self._run_sequels(value, error)

    async def _run_sequels(self, value: Any, error: BaseException | None) -> None:
        if self._sequels:
            try:
                await self._sequels.pop(0)(value, error)
            finally:  # One that raises must not keep the others from releasing what they hold.
                await self._run_sequels(value, error)


async def when_finished(
    call: ToolCall, sequel: Sequel, value: Any = None, error: BaseException | None = None
) -> None:
    """Run `sequel` on this attempt's ending: the one given, unless its work is still going on."""
    if call.unfinished is None:
        await sequel(value, error)
    else:
        await call.unfinished.then(sequel)


async def run_then(call: ToolCall, inner: Handler, sequel: Sequel) -> Any:
    """Run the attempt, and `sequel` exactly once when its work has ended, however it ends."""
    try:
        value = await inner(call)
    except BaseException as error:
        await when_finished(call, sequel, None, error)
        raise
    await when_finished(call, sequel, value)
    return value
