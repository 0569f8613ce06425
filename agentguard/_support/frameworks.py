"""Recognises agent frameworks' own types by name, so that none of them is imported."""

import functools
import re
import sys
import typing
from typing import Any

_PAUSES = frozenset(
    {
        "pydantic_ai.ApprovalRequired",
        "langgraph.GraphInterrupt",
        "mcp.UrlElicitationRequiredError",
    }
)
_CORRECTIONS = frozenset({"pydantic_ai.ModelRetry", "pydantic_ai.ToolRetryError"})
_FEEDBACK = _CORRECTIONS | {
    "pydantic_ai.ToolFailed",
    "pydantic_ai.ToolFailedError",
    "langchain_core.ToolException",
    "mcp.ToolError",
    "anthropic.ToolError",
}
_CONTROL_FLOW = (
    _PAUSES
    | _FEEDBACK
    | {
        "pydantic_ai.CallDeferred",
        "pydantic_ai.SkipToolExecution",
        "pydantic_ai.SkipToolValidation",
        "pydantic_ai.SkipModelRequest",
        "pydantic_ai.RetryModelRequest",
        "pydantic_ai.RunCancelled",
        "pydantic_ai.UsageLimitExceeded",
        "langgraph.GraphBubbleUp",
        "agents.InputGuardrailTripwireTriggered",
        "agents.OutputGuardrailTripwireTriggered",
        "agents.ToolInputGuardrailTripwireTriggered",
        "agents.ToolOutputGuardrailTripwireTriggered",
        "agents.MaxTurnsExceeded",
        "agents.MCPToolCancellationError",
        "agents.UserError",
    }
)
# What an MCP server raises for a tool's crash. It is a `ToolError` only by inheritance.
_MASKED_FAILURES = frozenset({"mcp.UnexpectedToolError"})
_PAUSE_VALUES = frozenset({"mcp_types.InputRequiredResult"})
_CONTROL_VALUES = _PAUSE_VALUES | {"langgraph.Command"}
_RESULTS = frozenset({"mcp_types.CallToolResult"})
_INJECTED = frozenset(
    {
        "pydantic_ai.RunContext",
        "agents.RunContextWrapper",
        "langgraph.ToolRuntime",
        "langchain_core.RunnableConfig",
        "langchain_core.InjectedToolArg",
        "langchain_core.BaseCallbackManager",
        "langchain_core.BaseRunManager",
        "mcp.Context",
        "mcp.Resolve",
        "mcp.ServerRequestContext",
    }
)
_INJECTED_IN_TEXT = re.compile(
    r"\b(?:RunContext(?:Wrapper)?|ToolContext|ToolRuntime|RunnableConfig|Injected[A-Z]\w+)\b"
)


@functools.lru_cache(maxsize=1024)
def lineage(cls: type) -> frozenset[str]:
    """Return `package.Class` for the class and each of its bases."""
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__)


def is_model_class(cls: Any) -> bool:
    """Whether it is a pydantic model, without loading pydantic."""
    return "pydantic.BaseModel" in lineage(cls)


def _is_one_of(value: object, names: frozenset[str]) -> bool:
    cls: type = type(value)
    return not names.isdisjoint(known := lineage(cls)) and _MASKED_FAILURES.isdisjoint(known)


def is_control_flow(error: BaseException) -> bool:
    """Whether a framework raises this to steer its run, and must get it back untouched."""
    return _is_one_of(error, _CONTROL_FLOW) or _is_invalid_resume(error)


def is_feedback(error: BaseException) -> bool:
    """Whether this is a framework's way for a tool to send a message to the model."""
    return _is_one_of(error, _FEEDBACK)


def is_pause(error: BaseException) -> bool:
    """Whether a framework will ask the user something, and then run the tool again."""
    return _is_one_of(error, _PAUSES) or _is_invalid_resume(error)


def stops_before_acting(error: BaseException) -> bool:
    """Whether a tool raises this instead of acting: to ask for approval, or a better call."""
    return is_pause(error) or _is_one_of(error, _CORRECTIONS)


def is_control_value(value: object) -> bool:
    """Whether a returned value steers a framework's run, and so is no result to cache or check."""
    return _is_one_of(value, _CONTROL_VALUES)


def is_error_value(value: object) -> bool:
    """Whether a tool returns this to say that it has failed, as an MCP result with `is_error`."""
    return _is_one_of(value, _RESULTS) and getattr(value, "is_error", None) is True


def is_pause_value(value: object) -> bool:
    """Whether a tool returns this instead of acting, and is called again with the user's answer."""
    return _is_one_of(value, _PAUSE_VALUES)


def is_injected(hint: Any) -> bool:
    """Whether a framework, rather than the model, fills a parameter with this hint."""
    if isinstance(hint, str):
        return _INJECTED_IN_TEXT.search(hint) is not None
    origin = typing.get_origin(hint)
    cls = origin or hint
    if not _INJECTED.isdisjoint(lineage(cls if isinstance(cls, type) else type(cls))):
        return True
    is_wrapper = origin is typing.Annotated or origin in (typing.Union, type(int | str))
    return is_wrapper and any(
        is_injected(part) for part in typing.get_args(hint) if not isinstance(part, str)
    )


def _is_invalid_resume(error: BaseException) -> bool:
    check = getattr(sys.modules.get("langgraph.errors"), "is_invalid_resume", None)
    return check is not None and bool(check(error))
