"""Runs the one chain of layers for each kind of function."""

import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeVar

from agentguard._support.entries import current_session
from agentguard._support.kinds import Kind
from agentguard._support.values import NO_VALUE
from agentguard.core.binding import Binding, as_kind
from agentguard.core.call import ToolCall, new_call
from agentguard.core.context import CALL
from agentguard.core.events import AUDIENCE, report_error
from agentguard.core.lost_sessions import check_session
from agentguard.core.outcomes import CarriedStopIteration, original
from agentguard.core.streams import CLOSE, NEXT, Item, Resume
from agentguard.core.tool import Tool
from agentguard.core.tracebacks import hide_chain
from agentguard.errors import ConfigurationError

_Result = TypeVar("_Result")
_set_call, _reset_call = CALL.set, CALL.reset


def run_sync(awaitable: Awaitable[_Result]) -> _Result:
    """Run an awaitable that never suspends, with no event loop."""
    steps = awaitable.__await__()
    try:
        steps.send(None)
        while True:
            steps.throw(_suspended())
    except StopIteration as done:
        result: _Result = done.value
        return result


def _suspended() -> ConfigurationError:
    return ConfigurationError(
        "a layer awaited something that needs an event loop, but the tool is not async; "
        "use agentguard.sleep(), or check tool.is_async first"
    )


def _drive_function(tool: Tool) -> Callable[..., Any]:
    recall = tool.recall

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if recall is not None and (value := recall(args, kwargs)) is not NO_VALUE:
            return value
        call = new_call(tool, args, kwargs)
        token = _set_call(call)
        try:
            for _ in _enter(call):
                raise _suspended()
            value = call.result
            call.result = None  # A copy of the context, as in a connection pool, keeps the call.
            return value
        except CarriedStopIteration as carrier:
            stop = original(carrier)
        except BaseException as error:
            hide_chain(error)
            raise
        finally:
            _reset_call(token)
        raise stop

    return guarded


def _drive_coroutine(tool: Tool) -> Callable[..., Any]:
    recall = tool.recall

    async def guarded(*args: Any, **kwargs: Any) -> Any:
        if recall is not None and (value := recall(args, kwargs)) is not NO_VALUE:
            return value
        call = new_call(tool, args, kwargs)
        token = _set_call(call)
        try:
            await _enter(call)
            value = call.result
            call.result = None
            return value
        except BaseException as error:
            hide_chain(error)
            raise
        finally:
            if call.parent is not None:
                call.end_nested()
            try:  # noqa: SIM105 - suppress() costs as much as a whole layer.
                _reset_call(token)
            except ValueError:  # The garbage collector is closing us from another context.
                pass

    return guarded


def _drive_generator(tool: Tool) -> Callable[..., Any]:
    def items(args: Any, kwargs: Any) -> Generator[Any, Any, Any]:
        stream = _Stream(new_call(tool, args, kwargs))
        while (item := run_sync(stream.advance())) is not None:
            try:
                stream.sent((yield item.value))
            except BaseException as error:
                stream.thrown(error)
        return getattr(stream.call, "result", None)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return Binding(current_session()).items(items(args, kwargs))

    return as_kind(guarded, tool.kind)


def _drive_async_generator(tool: Tool) -> Callable[..., Any]:
    async def items(args: Any, kwargs: Any) -> AsyncGenerator[Any, Any]:
        stream = _Stream(new_call(tool, args, kwargs))
        while (item := await stream.advance()) is not None:
            try:
                stream.sent((yield item.value))
            except BaseException as error:
                stream.thrown(error)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return Binding(current_session()).async_items(items(args, kwargs))

    return as_kind(guarded, tool.kind)


@types.coroutine
def _enter(call: ToolCall) -> Generator[Any, Any, None]:
    """Run the chain. As a generator it can be awaited, and also looped over, which is faster."""
    tool: Any = call.tool  # A type checker does not know that `yield from` takes a coroutine.
    tool.tally.calls += 1
    try:
        check_session(tool.name, tool.exposure, AUDIENCE.require_session)
        if call.session is not None or AUDIENCE.present:
            call.result = yield from tool.full_chain(call)
            return
        try:
            call.result = yield from tool.chain(call)
            return
        except Exception as error:
            retries = tool.after_error and (yield from tool.after_error(call, error))
            if retries is None:
                raise
        call.result = yield from retries
    except BaseException as error:
        report_error(call, error)
        raise


class _Stream:
    """Steps a stream's chain from one item to the next."""

    def __init__(self, call: ToolCall) -> None:
        self.call = call
        _set_call(call)  # In the stream's own context.
        self._chain: Any = _enter(call)
        self._resume: Resume | None = None

    def sent(self, value: Any) -> None:
        self._resume = NEXT if value is None else Resume(sent=value)

    def thrown(self, error: BaseException) -> None:
        # Closing is sent as a message: under a GeneratorExit, no clean-up could await.
        self._resume = CLOSE if isinstance(error, GeneratorExit) else Resume(thrown=error)

    async def advance(self) -> Item | None:
        """Return the next item, or None at the end."""
        if self._chain.gi_frame is None:
            return None  # The garbage collector closed the chain before it closed us.
        return await self._until_next_item()

    @types.coroutine
    def _until_next_item(self) -> Generator[Any, Any, Item | None]:
        try:
            signal = self._chain.send(self._resume)
            while not isinstance(signal, Item):  # Anything else is for the event loop.
                try:
                    reply = yield signal
                except BaseException as error:
                    signal = self._chain.throw(error)
                else:
                    signal = self._chain.send(reply)
        except StopIteration:
            return None
        return signal


DRIVERS = {
    Kind.FUNCTION: _drive_function,
    Kind.COROUTINE: _drive_coroutine,
    Kind.GENERATOR: _drive_generator,
    Kind.ASYNC_GENERATOR: _drive_async_generator,
}
