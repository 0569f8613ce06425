"""Lets another function serve a call in its tool's place."""

from collections.abc import Callable
from inspect import Parameter
from typing import Any

from agentguard._support import collector
from agentguard.core.body import Body, body_handler
from agentguard.core.call import ToolCall, new_call, open_attempt
from agentguard.core.context import CURRENT
from agentguard.core.pricing import FREE
from agentguard.core.streams import Pump, item_handler
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError


class Substitute:
    """A function that takes a tool's arguments. It runs with none of that tool's layers.

    Raises:
        ConfigurationError: It is of another kind, or takes other arguments.
    """

    def __init__(self, function: Callable[..., Any], tool: Tool) -> None:
        self.tool = own = Tool.of(function, FREE, {"ignore": tool.ignore})
        if own.is_stream != tool.is_stream or (own.is_async and not tool.is_async):
            raise ConfigurationError(
                f"the fallback '{own.name}' ({own.kind.value}) cannot stand in for "
                f"'{tool.name}' ({tool.kind.value})"
            )
        _require_same_parameters(own, tool)
        if tool.is_stream:
            self._handler = Pump().wrap(item_handler(own, Body(function)), own)
        else:
            self._handler = body_handler(own, Body(function), may_await=tool.is_async)

    async def serve(self, call: ToolCall) -> Any:
        """Run as a call of its own, so that it does not inherit the time that the tool used up."""
        call._fallback = own = new_call(self.tool, *_arguments_for(self.tool, call))
        own.session, own._caller = call.session, call._caller
        open_attempt(own)
        token = CURRENT.set(own)
        try:
            return await self._handler(own)
        finally:
            collector.reset(token)


def _arguments_for(other: Tool, call: ToolCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the call's arguments and defaults: by name if the names match, or else by position."""
    if _has_the_same_names(other, call.tool):
        return (), call.arguments
    bound = call.tool.parameters.signature.bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _has_the_same_names(other: Tool, tool: Tool) -> bool:
    mine, theirs = (t.parameters.signature.parameters for t in (other, tool))
    by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return mine.keys() == theirs.keys() and all(p.kind in by_name for p in mine.values())


def _require_same_parameters(other: Tool, tool: Tool) -> None:
    """Find a mismatch now, rather than in the middle of an outage."""
    parameters = tool.parameters.signature.parameters.values()
    is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    if is_open or _has_the_same_names(other, tool):
        return
    by_position = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    by_name = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    try:
        other.parameters.signature.bind(*by_position, **by_name)
    except TypeError as error:
        raise ConfigurationError(
            f"the fallback '{other.name}' must take the arguments of '{tool.name}': {error}"
        ) from None
