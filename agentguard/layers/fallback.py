"""Serves a call from other functions when the tool cannot."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from agentguard import kit
from agentguard.errors import FallbackExceptionGroup
from agentguard.kit import Bookmarks, Handler, Tool, ToolCall


class Fallback:
    """Tries the functions in order. They run bare: guard one to give it layers of its own.

    Args:
        functions: The fallbacks.
        check_budgets: Raises if an attempt of the tool would not fit its budgets now.
    """

    def __init__(
        self,
        functions: Sequence[Callable[..., Any]],
        check_budgets: Callable[[ToolCall], Awaitable[None]],
    ) -> None:
        self._functions = functions
        self._check_budgets = check_budgets

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        substitutes = [kit.Substitute(function, tool) for function in self._functions]
        may_consume = tool.may_take_streams

        async def run(call: ToolCall) -> Any:
            bookmarks = Bookmarks.of(call) if may_consume else None
            try:
                return await inner(call)
            except Exception as error:
                if not _may_go_on(call, error, bookmarks):
                    raise
                errors: list[Any] = [kit.original(error)]
            # A limiter or the breaker may have refused it before any budget could.
            if not any(attempt.started for attempt in call.attempts):
                await self._check_budgets(call)
            for substitute in substitutes:
                name, reason = substitute.tool.name, kit.describe_error(errors[-1])
                kit.emit("falling_back", call, logging.WARNING, fallback=name, error=reason)
                try:
                    return await substitute.serve(call)
                except Exception as error:
                    is_last = substitute is substitutes[-1]
                    if not _may_go_on(call, error, None if is_last else bookmarks):
                        raise
                    errors.append(kit.original(error))
            raise FallbackExceptionGroup(
                f"'{tool.name}' and all of its fallbacks failed", errors, tool_name=tool.name
            )

        return run


def _may_go_on(call: ToolCall, error: Exception, bookmarks: Bookmarks | None) -> bool:
    return kit.calls_for_fallback(call, error) and (not bookmarks or bookmarks.rewind(error))
