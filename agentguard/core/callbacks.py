"""Calls the user's callbacks, which may be async when the tool is."""

from collections.abc import Callable
from typing import Any

from agentguard._support.frameworks import is_control_flow
from agentguard._support.kinds import Kind, discard, is_awaitable, kind_of
from agentguard.core.call import ToolCall
from agentguard.core.tool import Tool
from agentguard.core.waiting import can_await
from agentguard.errors import AgentGuardError, ConfigurationError


def require_callable_from(tool: Tool, role: str, *callbacks: Any) -> None:
    """Refuse an async callback on a sync tool, which has no event loop to run it on."""
    if not tool.is_async and any(
        callable(item) and kind_of(item) is Kind.COROUTINE for item in callbacks
    ):
        raise _needs_async_tool(tool.name, role)


async def invoke(call: ToolCall, role: str, callback: Callable[..., Any], *args: Any) -> Any:
    """Return the callback's answer, awaited if need be."""
    answer = callback(*args)
    if not is_awaitable(answer):
        return answer
    if can_await(call):
        return await answer
    discard(answer)
    raise _needs_async_tool(call.tool_name, role)


async def consult(call: ToolCall, role: str, callback: Callable[..., Any], *args: Any) -> Any:
    """Like `invoke`, for a callback that has no business failing, such as a key or an estimate.

    Its error must not pass for the tool's, which would be retried or sent to a fallback.
    """
    try:
        return await invoke(call, role, callback, *args)
    except Exception as error:
        if isinstance(error, ConfigurationError | AgentGuardError) or is_control_flow(error):
            raise
        raise ConfigurationError(
            f"{role} of '{call.tool_name}' raised {type(error).__name__}"
        ) from error


def _needs_async_tool(tool_name: str, role: str) -> ConfigurationError:
    return ConfigurationError(
        f"{role} of '{tool_name}' is async, but the tool is not; make both async, or neither"
    )
