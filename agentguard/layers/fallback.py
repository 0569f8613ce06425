"""Serves a call from other functions when the tool cannot."""

import logging
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from agentguard._support.redaction import describe_error
from agentguard.core.body import body_handler
from agentguard.core.call import RAISED, ToolCall, new_call
from agentguard.core.context import CALL
from agentguard.core.events import emit
from agentguard.core.layer import Handler, Layer
from agentguard.core.outcomes import calls_for_fallback, original
from agentguard.core.streams import Pump, item_handler
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError, FallbackExceptionGroup


class Fallback:
    """Tries the functions in order. They run bare: guard one to give it layers of its own."""

    def __init__(self, functions: Sequence[Callable[..., Any]], tool: Tool, budgets: Layer) -> None:
        self._stand_ins = [_StandIn(function, tool) for function in functions]
        # An attempt that never starts is refunded, so this only asks whether one would fit.
        self._check_budgets = budgets.wrap(_start_nothing, tool)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            try:
                return await inner(call)
            except Exception as error:
                if not calls_for_fallback(error, call):
                    raise
                errors = [original(error)]
            if not call.started:  # A limiter or the breaker refused it before any budget could.
                await self._check_budgets(call)
            return await self._fall_back(call, errors)

        return run

    async def _fall_back(self, call: ToolCall, errors: list[Any]) -> Any:
        for stand_in in self._stand_ins:
            reason = describe_error(errors[-1])
            emit("falling_back", call, logging.WARNING, fallback=stand_in.tool.name, error=reason)
            # A call of its own, so that it does not inherit the time that the tool used up.
            attempt = new_call(stand_in.tool, *_arguments_for(stand_in.tool, call))
            attempt.parent, attempt.session = call.parent, call.session
            call.stand_in = attempt
            CALL.set(attempt)  # The driver puts back what was there before the call.
            try:
                return await stand_in.handler(attempt)
            except Exception as error:
                if not calls_for_fallback(error, attempt):
                    call.stage = attempt.stage
                    raise
                errors.append(original(error))
        call.stage = RAISED
        raise FallbackExceptionGroup(
            f"'{call.tool_name}' and all of its fallbacks failed", errors, tool_name=call.tool_name
        )


class _StandIn:
    def __init__(self, function: Callable[..., Any], tool: Tool) -> None:
        self.tool = Tool(function)
        self.tool.ignore = tool.ignore
        if self.tool.is_stream != tool.is_stream or (self.tool.is_async and not tool.is_async):
            raise ConfigurationError(
                f"the fallback '{self.tool.name}' ({self.tool.kind.value}) cannot stand in for "
                f"'{tool.name}' ({tool.kind.value})"
            )
        _require_same_parameters(self.tool, tool)
        if tool.is_stream:
            self.handler = Pump().wrap(item_handler(self.tool), self.tool)
        else:
            self.handler = body_handler(self.tool, may_await=tool.is_async)


async def _start_nothing(call: ToolCall) -> None:
    pass


def _arguments_for(stand_in: Tool, call: ToolCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the call's arguments and defaults: by name if the names match, or else by position."""
    if _has_the_same_names(stand_in, call.tool):
        return (), call.arguments
    bound = call.tool.parameters.signature.bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _has_the_same_names(stand_in: Tool, tool: Tool) -> bool:
    mine, theirs = (t.parameters.signature.parameters for t in (stand_in, tool))
    by_name = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    return mine.keys() == theirs.keys() and all(p.kind in by_name for p in mine.values())


def _require_same_parameters(stand_in: Tool, tool: Tool) -> None:
    """Find a mismatch now, rather than in the middle of an outage."""
    parameters = tool.parameters.signature.parameters.values()
    is_open = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
    if is_open or _has_the_same_names(stand_in, tool):
        return
    by_position = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    by_name = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
    try:
        stand_in.parameters.signature.bind(*by_position, **by_name)
    except TypeError as error:
        raise ConfigurationError(
            f"the fallback '{stand_in.name}' must take the arguments of '{tool.name}': {error}"
        ) from None
