"""Runs sync code for async callers and async code for sync callers, with context variables."""

import asyncio
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

from agentguard._support.locking import LOCK, after_fork
from agentguard.core.sync import run_sync
from agentguard.core.threads import IDLE_SECONDS
from agentguard.core.waiting import event_loop

_Result = TypeVar("_Result")
Work = Callable[[], Awaitable[_Result]]

MAX_AT_ONCE = 64

_idle: list["queue.SimpleQueue[_Job]"] = []
"""The inbox of each thread that waits for work."""
_Job = tuple[Callable[[], Any], Callable[[Any], object]]
after_fork(_idle.clear)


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
    ended: asyncio.Future[Ending[_Result]] = loop.create_future()

    def settle(ending: Ending[_Result]) -> None:
        if not ended.cancelled():
            ended.set_result(ending)

    def hand_over(ending: Ending[_Result]) -> None:
        with contextlib.suppress(RuntimeError):  # The caller has left, and its loop is closed.
            loop.call_soon_threadsafe(settle, ending)

    _in_thread(lambda: Ending() if ended.cancelled() else run_sync(_ending_of(work)), hand_over)
    return (await ended).result()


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


def _in_thread(function: Callable[[], Any], deliver: Callable[[Any], object]) -> None:
    """Use an idle thread or a new one. In a fixed pool, calls would queue behind hung ones."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="agentguard-call", daemon=True).start()
    inbox.put((functools.partial(contextvars.copy_context().run, function), deliver))


def _serve(inbox: "queue.SimpleQueue[_Job]") -> None:
    while True:
        try:
            function, deliver = inbox.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            with contextlib.suppress(ValueError):  # A caller has just taken us.
                _idle.remove(inbox)
                return
            continue
        try:
            ending = function()
        except BaseException as error:
            ending = Ending(error=error)
        _idle.append(inbox)  # First, so that the caller's next call finds this thread.
        deliver(ending)
        del function, deliver, ending


def _on_background_loop(work: Work[_Result]) -> _Result:
    with LOCK:
        loop, thread = _background_loop()
    future: Future[Ending[Any]]
    if thread is threading.current_thread():  # An async tool has made a sync call of its own.
        future = Future()
        future.set_running_or_notify_cancel()
        _in_thread(lambda: asyncio.run(_ending_of(work)), future.set_result)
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
