"""Keeps an attempt open for as long as the SDK's stream that it returned is."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Self

from agentguard._support import collector
from agentguard._support.kinds import is_awaitable
from agentguard._support.values import NO_VALUE
from agentguard.core.attempt import Unfinished
from agentguard.core.call import ToolCall, attempt_of
from agentguard.core.layer import Handler
from agentguard.core.reports import report_error
from agentguard.core.timeouts import continuation_of, in_time
from agentguard.core.verdicts import note_raised
from agentguard.core.waiting import run_off_loop
from agentguard.errors import ToolTimeoutError
from agentguard.spend.events import Meter, is_only_usage

_END: Any = object()


def follow(call: ToolCall, value: Any, meter: Meter, *, hides_usage: bool) -> Any:
    """Return `value`, or a proxy for it if it is an open stream."""
    if isinstance(value, dict):
        if "stream" not in value or not hasattr(events := value["stream"], "close"):
            return value
        # Bedrock's.
        return value | {"stream": _SyncStream(_Reading(call, events, meter, False, is_async=False))}
    if hasattr(value, "choices") or hasattr(value, "usage"):  # A whole response, such as a mock's.
        return value
    if isinstance(value, AsyncIterator) and (call.tool.is_async or not isinstance(value, Iterator)):
        return _AsyncStream(_Reading(call, value, meter, hides_usage, is_async=True))
    if isinstance(value, Iterator):
        return _SyncStream(_Reading(call, value, meter, hides_usage, is_async=False))
    return value


class ResponseFailed(Exception):
    """Tells the layers of a failure that the SDK passes on as an ordinary event."""


class _Reading:
    """Takes events from the stream, and ends the attempt when the stream ends."""

    def __init__(
        self, call: ToolCall, stream: Any, meter: Meter, hides_usage: bool, *, is_async: bool
    ) -> None:
        self.stream = stream
        self._events: Any = stream if is_async or isinstance(stream, Iterator) else iter(stream)
        self._call = call
        self._meter = meter
        self._hides_usage = hides_usage
        self._is_async = is_async
        self._last = NO_VALUE
        self._is_over = self._timed_out = False
        self._attempt = attempt_of(call)
        self._unfinished = self._attempt.unfinished = Unfinished()
        self._wait = continuation_of(call)
        self._fetch: Handler = self._next
        if limit := call.tool.time_limit:
            self._fetch = in_time(self._next, limit, is_async=is_async)

    async def _next(self, call: ToolCall) -> Any:
        return await anext(self._events, _END) if self._is_async else next(self._events, _END)

    async def next_event(self) -> Any:
        """Return the next event for the caller, or `_END`."""
        while not self._timed_out:
            try:
                event = await self._fetch(self._wait)
            except BaseException as error:
                await self._fail(error)
                raise
            if event is _END:
                await self._finish(self._last)
                break
            self._last = event
            self._meter.see(event)
            if self._meter.has_failed:
                await self._fail(ResponseFailed("the model's response failed"))
            elif self._meter.is_final:  # The caller has no need to read on, and may not.
                await self._finish(event)
            if not (self._hides_usage and is_only_usage(event)):
                return event
        return _END

    async def close(self) -> None:
        try:
            names = ("aclose", "close") if self._is_async else ("close",)
            # Mistral's streams are closed through their response.
            owners = self.stream, getattr(self.stream, "response", None)
            closers = (getattr(owner, name, None) for owner in owners for name in names)
            if (close := next(filter(None, closers), None)) and is_awaitable(closing := close()):
                await closing
        finally:
            await self._finish(NO_VALUE)

    def blocking(self, work: Callable[[], Awaitable[Any]]) -> Any:
        return run_off_loop(self._call, work)

    def abandon(self) -> None:
        if not self._is_over:
            collector.put_off(self._drop) if collector.is_running() else self._drop()

    def _drop(self) -> None:
        with contextlib.suppress(Exception):  # There is no caller left to raise it to.
            self.blocking(lambda: self._finish(NO_VALUE))

    async def _fail(self, error: BaseException) -> None:
        if not self._is_over:
            note_raised(self._call, self._attempt, error)
            report_error(self._call, error)
        try:
            await self._finish(NO_VALUE, error)
        finally:
            if isinstance(error, ToolTimeoutError):
                self._timed_out = True
                await self.close()

    async def _finish(self, value: Any, error: BaseException | None = None) -> None:
        if not self._is_over:
            self._is_over = True
            await self._unfinished.finish(value, error)


class _Proxy:
    """Passes for the SDK's stream, with `isinstance` too."""

    def __init__(self, reading: _Reading) -> None:
        self._reading = reading

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._reading.stream.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reading.stream, name)

    def __repr__(self) -> str:
        return repr(self._reading.stream)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("an open stream cannot be copied or pickled")

    def __del__(self) -> None:
        self._reading.abandon()


class _SyncStream(_Proxy):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (event := self._reading.blocking(self._reading.next_event)) is _END:
            raise StopIteration
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        self._reading.blocking(self._reading.close)


class _AsyncStream(_Proxy):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (event := await self._reading.next_event()) is _END:
            raise StopAsyncIteration
        return event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._reading.close()

    aclose = close
