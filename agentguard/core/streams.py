"""Runs a generator inside the chain, so that the layers hold their permits for its whole life.

`Pump` sits between the layers that span the stream and those that apply to each item. It hands
every item to the driver by suspending the chain, and no timeout is running while it does so.
"""

import inspect
import types
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from agentguard._support import collector
from agentguard._support.values import NO_VALUE
from agentguard.core.attempt import STARTED
from agentguard.core.binding import first_step
from agentguard.core.body import Body
from agentguard.core.call import ToolCall, attempt_of
from agentguard.core.layer import Handler
from agentguard.core.tool import Tool
from agentguard.core.verdicts import note_raised
from agentguard.errors import ToolTimeoutError


class _Resume(NamedTuple):
    """What the consumer did with an item: sent a value, threw an error in, or closed the stream."""

    sent: Any = None
    thrown: BaseException | None = None
    close: bool = False


_NEXT = _Resume()
_CLOSE = _Resume(close=True)


class Item:
    """Awaiting it suspends the chain until the consumer wants the next one."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __await__(self) -> Generator["Item", _Resume, _Resume]:
        return (yield self)


class StreamEnded(BaseException):
    """Tells `Pump` that there are no more items, past the layers in between."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


class Source:
    """One attempt's generator."""

    def __init__(self) -> None:
        self.generator: Any = None
        self.resume = _NEXT
        self.thread: Any = None
        """The worker that runs a sync generator under a timeout."""
        self.on_close: Callable[[], None] | None = None


class Stream:
    """The driver's side: steps a stream's chain from one item to the next."""

    def __init__(self, chain: Any) -> None:
        self._chain = chain
        self._resume: _Resume | None = None

    def sent(self, value: Any) -> None:
        self._resume = _NEXT if value is None else _Resume(sent=value)

    def thrown(self, error: BaseException) -> None:
        # Closing is sent as a message: under a GeneratorExit, no clean-up could await.
        self._resume = _CLOSE if isinstance(error, GeneratorExit) else _Resume(thrown=error)

    def drop(self) -> None:
        self._chain.close()

    @types.coroutine
    def advance(self) -> Generator[Any, Any, Item | None]:
        """Return the next item, or None at the end."""
        if self._chain.gi_frame is None:
            return None  # The collector closed the chain before it closed the driver.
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


class Pump:
    """The chain's side: fetches items until there are no more, or the consumer has had enough."""

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            attempt = attempt_of(call)
            source = attempt.source = Source()
            last = NO_VALUE
            try:
                while True:
                    last = await inner(call)
                    attempt.has_yielded = True
                    source.resume = await Item(last)
            except StreamEnded as end:
                attempt.answer = NO_VALUE if source.resume.close else last
                return end.value
            except ToolTimeoutError:
                if not source.resume.close:  # Closing is allowed after the deadline.
                    raise
            finally:
                if not (tool.is_async and collector.is_closing_us()):
                    await attempt.when_finished(lambda *_: close_source(source))

        return run


def item_handler(tool: Tool, body: Body) -> Handler:
    """Return the innermost handler of a stream, which fetches one item."""

    async def run(call: ToolCall) -> Any:
        attempt = attempt_of(call)
        attempt.stage, source = STARTED, attempt.source
        sent, thrown, close = source.resume
        try:
            if source.generator is None:
                source.generator = body.function(*call.args, **call.kwargs)
                if tool.is_async:
                    return await first_step(source.generator)
            generator = source.generator
            if close:
                await _close(generator)
            elif tool.is_async:
                return await (generator.asend(sent) if thrown is None else generator.athrow(thrown))
            else:
                return generator.send(sent) if thrown is None else generator.throw(thrown)
        except (StopIteration, StopAsyncIteration) as stop:
            raise StreamEnded(getattr(stop, "value", None)) from None
        except BaseException as error:
            if error is not thrown:  # What the consumer threw in is no fault of the tool.
                note_raised(call, attempt, error)
            raise
        raise StreamEnded

    return run


async def close_source(source: Source) -> None:
    """Close the generator, and free its thread. Only the first call does anything."""
    generator, on_close = source.generator, source.on_close
    source.generator = source.on_close = None
    try:
        if generator is not None:
            await _close(generator)
    finally:
        if on_close is not None:
            on_close()


async def _close(generator: Any) -> None:
    if inspect.isasyncgen(generator):
        await generator.aclose()
    else:
        generator.close()
