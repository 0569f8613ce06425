"""Runs a generator inside the chain, so that the layers hold their permits for its whole life.

`Pump` sits between the layers that span the stream and those that apply to each item. It hands
every item to the driver by suspending the chain, and no timeout is running while it does so.
"""

import sys
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from agentguard._support.values import NO_VALUE
from agentguard.core.body import note_raised
from agentguard.core.call import STARTED, ToolCall
from agentguard.core.layer import Handler
from agentguard.core.tool import Tool
from agentguard.core.unfinished import when_finished
from agentguard.errors import ToolTimeoutError


class Resume(NamedTuple):
    """What the consumer did with an item: sent a value, threw an error in, or closed the stream."""

    sent: Any = None
    thrown: BaseException | None = None
    close: bool = False


NEXT = Resume()
CLOSE = Resume(close=True)


class Item:
    """Awaiting it suspends the chain until the consumer wants the next one."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __await__(self) -> Generator["Item", Resume, Resume]:
        return (yield self)


class StreamEnded(BaseException):
    """Tells `Pump` that there are no more items, past the layers in between."""

    def __init__(self, value: Any = None) -> None:
        self.value = value


class Source:
    """One attempt's generator."""

    def __init__(self) -> None:
        self.generator: Any = None
        self.resume = NEXT
        self.thread: Any = None
        """The worker that runs a sync generator under a timeout."""
        self.on_close: Callable[[], None] | None = None


class Pump:
    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            source = call.source = Source()
            last = NO_VALUE

            async def clean_up(*_: object) -> None:
                try:
                    await _close(source.generator, tool)
                finally:
                    if source.on_close is not None:
                        source.on_close()

            try:
                while True:
                    last = await inner(call)
                    call.has_yielded = True
                    source.resume = await Item(last)
            except StreamEnded as end:
                call.answer = NO_VALUE if source.resume.close else last
                return end.value
            except ToolTimeoutError:
                if not source.resume.close:  # Closing is allowed after the deadline.
                    raise
            finally:
                await when_finished(call, clean_up)

        return run


def item_handler(tool: Tool) -> Handler:
    """Return the innermost handler of a stream, which fetches one item."""

    async def run(call: ToolCall) -> Any:
        source, attempt = call.source, call.retry
        assert source is not None
        call.stage = STARTED
        sent, thrown, close = source.resume
        try:
            if source.generator is None:
                source.generator = tool.body(*call.args, **call.kwargs)
                if tool.is_async:
                    return await _first_step(source.generator)
            generator = source.generator
            if close:
                await _close(generator, tool)
            elif tool.is_async:
                return await (generator.asend(sent) if thrown is None else generator.athrow(thrown))
            else:
                return generator.send(sent) if thrown is None else generator.throw(thrown)
        except (StopIteration, StopAsyncIteration) as stop:
            raise StreamEnded(getattr(stop, "value", None)) from None
        except BaseException as error:
            # What the consumer threw in is no fault of the tool.
            if call.retry == attempt and error is not thrown:
                note_raised(call, error)
            raise
        raise StreamEnded

    return run


def _first_step(generator: Any) -> Any:
    """Start an async generator unseen by the loop, whose shutdown would race us to close it."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(firstiter=hooks.firstiter)


async def _close(generator: Any, tool: Tool) -> None:
    if generator is None:
        return
    if tool.is_async:
        await generator.aclose()
    else:
        generator.close()
