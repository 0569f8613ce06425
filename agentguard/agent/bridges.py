"""Runs sync code for async callers and async code for sync callers, with context variables."""

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from agentguard._support.locking import LOCK, after_fork
from agentguard.core.sync import run_sync
from agentguard.core.waiting import event_loop

_Result = TypeVar("_Result")
Work = Callable[[], Awaitable[_Result]]

MAX_AT_ONCE = 64


class Ending(NamedTuple, Generic[_Result]):
    """How some work ended. A task that raised `SystemExit` itself would stop its event loop."""

    value: _Result | None = None
    error: BaseException | None = None

    def result(self) -> _Result:
        if self.error is not None:
            raise self.error
        return self.value  # type: ignore[return-value]


async def perform(work: Work[_Result], *, is_async: bool, caller_is_async: bool) -> _Result:
    """Do `work`, which suspends only if `is_async`, in the way that suits the caller."""
    if is_async == caller_is_async:
        return await work()
    if is_async:
        return _on_background_loop(work)
    loop = event_loop("Toolbox")
    in_thread = _in_thread(lambda: run_sync(_ending_of(work)))
    return (await asyncio.wrap_future(in_thread, loop=loop)).result()


async def side_by_side(works: Sequence[Work[_Result]]) -> list[Ending[_Result]]:
    """Do all of the work at once, and let each piece end whatever becomes of the others."""
    event_loop("Toolbox")
    places = asyncio.Semaphore(MAX_AT_ONCE)

    async def in_turn(work: Work[_Result]) -> Ending[_Result]:
        async with places:
            return await _ending_of(work)

    return await asyncio.gather(*map(in_turn, works))


async def _ending_of(work: Work[_Result]) -> Ending[_Result]:
    try:
        return Ending(await work())
    except GeneratorExit:
        raise
    except BaseException as error:
        return Ending(error=error)


def _in_thread(function: Callable[[], _Result]) -> Future[_Result]:
    """A thread for each call: in a pool, healthy calls would queue behind hung ones."""
    future: Future[_Result] = Future()
    context = contextvars.copy_context()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            future.set_result(context.run(function))

    threading.Thread(target=run, name="agentguard-call", daemon=True).start()
    return future


def _on_background_loop(work: Work[_Result]) -> _Result:
    with LOCK:
        loop, thread = _background_loop()
    future: Future[Ending[Any]]
    if thread is threading.current_thread():  # An async tool has made a sync call of its own.
        future = _in_thread(lambda: asyncio.run(_ending_of(work)))
    else:
        future = asyncio.run_coroutine_threadsafe(_ending_of(work), loop)
    try:
        ending: Ending[_Result] = future.result()
    finally:
        future.cancel()  # In case we were interrupted.
    return ending.result()


@functools.cache
def _background_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """One loop for all calls, because an async client's connections belong to their first loop."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # From a tool's own task.
                loop.run_forever()

    thread = threading.Thread(target=serve, name="agentguard-loop", daemon=True)
    thread.start()
    return loop, thread


after_fork(_background_loop.cache_clear)
