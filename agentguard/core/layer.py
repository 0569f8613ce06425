"""The protocol that built-in layers and users' own share."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias, runtime_checkable

from agentguard._support.frameworks import is_control_value
from agentguard.core.call import ToolCall, attempt_of
from agentguard.core.runtime import RUNTIME
from agentguard.core.tool import Tool

Handler: TypeAlias = Callable[[ToolCall], Awaitable[Any]]
"""The rest of the chain. Awaiting it runs the inner layers and the tool, and gives the result."""


@runtime_checkable
class Layer(Protocol):
    """Something that wraps a tool's calls.

    One async handler serves sync tools too, so it may await only `inner` and `agentguard.sleep`,
    unless `tool.is_async`. For a stream, `inner` returns when the stream has ended or is closed.
    A layer runs once for each call. Give it `per_attempt = True` to run once for each attempt.
    """

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        """Return a handler that calls `inner`. Called when the tool is decorated."""
        ...


class ResultCheck:
    """Base of the layers that judge a result, or each item of a stream."""

    async def check(self, call: ToolCall, value: Any, elapsed: float | None) -> Any:
        """Return the value to pass on, or raise. `elapsed` is in seconds, if it is known."""
        raise NotImplementedError

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            began = RUNTIME.clock.now()
            value = await inner(call)
            attempt = attempt_of(call)
            # An SDK's stream is still open at this point, and checking it would consume it.
            if attempt.unfinished is not None or is_control_value(value):
                return value
            if not tool.is_stream:
                attempt.answer = value
            return await self.check(call, value, RUNTIME.clock.now() - began)

        return run
