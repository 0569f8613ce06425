"""Keeps an attempt open for as long as the SDK's stream that it returned is."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

from agentguard._support.frameworks import lineage
from agentguard._support.values import NO_VALUE
from agentguard.core.body import body_handler, note_raised
from agentguard.core.call import STARTED, ToolCall, new_call
from agentguard.core.drivers import run_sync
from agentguard.core.events import report_error
from agentguard.core.tool import Tool
from agentguard.core.unfinished import Unfinished
from agentguard.errors import ToolTimeoutError
from agentguard.layers.timeout import Timeout
from agentguard.spend.responses import Meter, is_only_usage

_SYNC = frozenset({"openai.Stream", "anthropic.Stream"})
_ASYNC = frozenset({"openai.AsyncStream", "anthropic.AsyncStream"})
_END: Any = object()


def follow(call: ToolCall, value: Any, meter: Meter, *, hides_usage: bool) -> Any:
    """Return `value`, or a stand-in for it if it is an open stream."""
    names = lineage(value.__class__)
    if names & _SYNC:
        return _SyncStream(_Reading(call, value, meter, hides_usage, is_async=False))
    if names & _ASYNC:
        return _AsyncStream(_Reading(call, value, meter, hides_usage, is_async=True))
    return value


class ResponseFailed(Exception):
    """Tells the layers of a failure that the SDK passes on as an ordinary event."""


class _Reading:
    """Takes events from the stream, and ends the attempt when the stream ends."""

    def __init__(
        self, call: ToolCall, stream: Any, meter: Meter, hides_usage: bool, *, is_async: bool
    ) -> None:
        self.stream = stream
        self._call = call
        self._meter = meter
        self._hides_usage = hides_usage
        self._is_async = is_async
        self._last = NO_VALUE
        self._is_over = self._timed_out = False
        self._unfinished = call.unfinished = Unfinished()
        # The wait for an event is a call of its own, so that it has a timeout of its own.
        reader = Tool(_next_async if is_async else _next_sync, call.tool_name, like=call.tool)
        self._fetch = body_handler(reader)
        if call.tool.attempt_limit:
            self._fetch = Timeout(call.tool.attempt_limit).wrap(self._fetch, reader)
        self._wait = wait = new_call(reader, (stream,), {})
        wait.parent, wait.stage = None, STARTED
        wait.deadline, wait.deadline_at = call.deadline, call.deadline_at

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
            closing = self.stream.close()
            if self._is_async:
                await closing
        finally:
            await self._finish(NO_VALUE)

    def abandon(self) -> None:
        self._is_async = False
        with contextlib.suppress(Exception):  # There is no caller left to raise it to.
            run_sync(self._finish(NO_VALUE))

    async def _fail(self, error: BaseException) -> None:
        if not self._is_over:
            note_raised(self._call, error)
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
            self._call.detached = not self._is_async
            await self._unfinished.finish(value, error)


def _next_sync(stream: Iterator[Any]) -> Any:
    return next(stream, _END)


async def _next_async(stream: AsyncIterator[Any]) -> Any:
    return await anext(stream, _END)


class _StandIn:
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


class _SyncStream(_StandIn):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if (event := run_sync(self._reading.next_event())) is _END:
            raise StopIteration
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        run_sync(self._reading.close())


class _AsyncStream(_StandIn):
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
