"""Sleeping and queueing: the only waits that have a sync and an async form."""

import collections
import math
import threading
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Self, TypeVar

from agentguard._support import collector
from agentguard._support.locking import LOCK, after_fork
from agentguard._support.loops import running_loop
from agentguard.core.call import ToolCall
from agentguard.core.deadlines import out_of_time, time_to_wait
from agentguard.core.runtime import RUNTIME
from agentguard.core.sync import run_sync
from agentguard.errors import ConfigurationError

_Result = TypeVar("_Result")
_LONGEST_WAIT = 86_400.0  # A lock takes no huge timeout, and every waiter looks again anyway.


def can_await(call: ToolCall) -> bool:
    """Whether a layer must wait by awaiting rather than by blocking."""
    return call.tool.is_async and not call._is_off_loop


def run_off_loop(call: ToolCall, work: Callable[[], Awaitable[_Result]]) -> _Result:
    """Do work for a call from sync code, even if its tool is async."""
    call._is_off_loop = True
    return run_sync(work())


async def clean_up(call: ToolCall, work: Callable[[], Awaitable[Any]]) -> None:
    """Do work that ends a call. If the collector is closing the call, that is done after it."""
    if collector.is_closing_us():
        collector.put_off(lambda: run_off_loop(call, work))
    else:
        await work()


async def sleep(call: ToolCall, seconds: float) -> None:
    """Wait in a layer: by blocking for a sync tool, and by awaiting for an async one."""
    if can_await(call):
        event_loop(call.tool_name)
        await RUNTIME.clock.async_sleep(seconds)
    else:
        RUNTIME.clock.sleep(seconds)


def event_loop(tool_name: str) -> Any:
    """Return the running asyncio loop, for a call that has to wait or to time out."""
    if (loop := running_loop()) is None:
        raise needs_asyncio(tool_name)
    return loop


def needs_asyncio(tool_name: str) -> ConfigurationError:
    return ConfigurationError(
        f"'{tool_name}' needs an asyncio event loop here, and none is running; agentguard does "
        "not support trio or any other loop, so run the tool under asyncio"
    )


def round_up(seconds: float) -> float:
    """Round a wait up to the millisecond, so that a sleep of that length is never a hair short."""
    return math.ceil(seconds * 1000) / 1000


class _Line:
    def __init__(self) -> None:
        self.places: collections.OrderedDict[Place, None] = collections.OrderedDict()
        self.weight = 0
        self.blocked: collections.Counter[object] = collections.Counter()


LINES: dict[str, _Line] = {}
"""The lines that have someone in them, by what they are waiting for."""
after_fork(LINES.clear)


class Place:
    """A place in a first-come line that threads and tasks of any event loop share.

    Only the first in line tries for what they all want, so nobody is overtaken, and someone who
    leaves early holds nothing that would have to be given back.

    Attributes:
        ahead: How many were in line on arrival.
        weight_ahead: The sum of their weights.
        blocked: How many holders of what they want are waiting for someone in this line.
        bad_news: An error that someone ahead met while this one waited.
    """

    bad_news: Exception | None = None
    _line = _Line()

    def __init__(
        self, line_id: str, call: ToolCall, weight: int = 0, blocks: Collection[object] = ()
    ) -> None:
        self._blocks = blocks
        self._line_id = line_id
        self._weight = weight
        self._tool_name = call.tool_name
        self._is_async = can_await(call)
        self._is_woken = False
        self._rouse: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        with LOCK:
            self._line = line = LINES.get(self._line_id) or LINES.setdefault(self._line_id, _Line())
            self.ahead, self.weight_ahead = len(line.places), line.weight
            line.places[self] = None
            line.weight += self._weight
            line.blocked.update(self._blocks)
            self.blocked = len(line.blocked)
        return self

    def __exit__(self, *exc_info: object) -> None:
        collector.safely(self.leave)

    def leave(self) -> None:
        """Leave the line, and let the next one try. It may be called again."""
        with LOCK:
            self._leave()
            wake_first(self._line_id)

    @property
    def is_first(self) -> bool:
        with LOCK:
            return next(iter(self._line.places), None) is self

    async def wait(self, seconds: float | None) -> None:
        """Wait until woken, for at most `seconds`. A wake-up since the last wait counts."""
        try:
            await (self._wait_async if self._is_async else self._wait_sync)(seconds)
        finally:
            self._is_woken, self._rouse = False, None

    async def wait_in_time(self, call: ToolCall, waiting_for: str, poll: float | None) -> None:
        """Like `wait`, but within the call's deadline. The first in line looks every `poll` s."""
        limit = time_to_wait(call)
        if limit == 0:
            raise out_of_time(call, waiting_for)
        if poll is not None and self.is_first:
            limit = poll if limit is None else min(limit, poll)
        await self.wait(limit)

    def pass_back(self, error: Exception) -> None:
        """Tell everyone who is in line now."""
        with LOCK:
            for place in self._line.places:
                place.bad_news = error

    def _leave(self) -> None:
        if self in self._line.places:
            del self._line.places[self]
            self._line.weight -= self._weight
            if self._blocks:
                self._line.blocked -= collections.Counter(self._blocks)

    async def _wait_sync(self, seconds: float | None) -> None:
        asleep = threading.Lock()
        asleep.acquire()
        if self._can_sleep(asleep.release):
            asleep.acquire(timeout=-1 if seconds is None else min(max(seconds, 0), _LONGEST_WAIT))

    async def _wait_async(self, seconds: float | None) -> None:
        loop, thread = event_loop(self._tool_name), threading.get_ident()
        asleep = loop.create_future()

        def end() -> None:
            if not asleep.done():
                asleep.set_result(None)

        def rouse() -> None:
            is_here = threading.get_ident() == thread and loop.is_running()
            (loop.call_soon if is_here else loop.call_soon_threadsafe)(end)

        if self._can_sleep(rouse):
            timer = None if seconds is None else loop.call_later(seconds, end)
            try:
                await asleep
            finally:
                if timer is not None:
                    timer.cancel()

    def _can_sleep(self, rouse: Callable[[], None]) -> bool:
        with LOCK:
            self._rouse = rouse
            return not self._is_woken

    def _wake(self) -> bool:
        rouse, self._rouse, self._is_woken = self._rouse, None, True
        try:
            if rouse is not None:
                rouse()
        except RuntimeError:  # Its loop was closed under it, and it would block the line for good.
            self._leave()
            return False
        return True


def wake_first(line_id: str) -> None:
    """Tell the first in line, if there is one, to try again."""
    if line_id in LINES:
        with LOCK:
            while line := LINES.get(line_id):
                if not line.places:
                    del LINES[line_id]
                elif next(iter(line.places))._wake():
                    return
