"""The steps of the dispatch, for an integration whose framework calls the tool itself."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any

from agentguard.agent.dispatch import with_cautions
from agentguard.agent.reading import read_arguments, read_named
from agentguard.agent.rendering import written
from agentguard.agent.replies import content_blocks
from agentguard.arguments import ValidateBySchema
from agentguard.arguments.intent import report
from agentguard.arguments.names import Naming, tool_meant
from agentguard.arguments.repair import Repairs
from agentguard.core.call import new_call
from agentguard.core.lost_sessions import LIMITS_COST, LIMITS_MODEL_CALLS, check_session
from agentguard.core.reports import report_bad_arguments
from agentguard.core.runtime import RUNTIME
from agentguard.core.session import Session
from agentguard.errors import ValidationError
from agentguard.failures.advice import error_lines
from agentguard.guard import tool_of
from agentguard.layers.permissions import Permissions
from agentguard.sessions import current_session

__all__ = [
    "approval_check",
    "argument_checker",
    "error_lines",
    "model_session",
    "read_arguments",
    "repaired_name",
    "result_content",
    "with_cautions",
]


def argument_checker(name: str, schema: Mapping[str, Any]) -> Callable[[Any], dict[str, Any]]:
    """Return `check(arguments)`, which repairs a model's arguments before a framework sees them.

    `check` takes a dict or the model's text, and returns the arguments by name. It raises
    `ValidationError`, which counts as a refused call of the tool.
    """
    validation = ValidateBySchema(name, schema)
    naming = Naming.of_schema(name, schema)

    def check(sent: Any) -> dict[str, Any]:
        repairs: Repairs = []
        try:
            arguments = validation.check(read_named(name, sent, naming), repairs)
        except ValidationError as error:
            report_bad_arguments(error)
            raise
        report(name, None, repairs)
        return arguments

    return check


def repaired_name(name: str, known: Collection[str]) -> str:
    """Return the tool that a model means by `name`, or else `name`."""
    meant = tool_meant(name, known) or name
    if meant != name:
        report(meant, None, [("tool_name", ())])
    return meant


def result_content(value: Any, cautions: Sequence[str] = ()) -> str | list[dict[str, Any]]:
    """Return a result as a model should read it: text, or Anthropic's blocks if it has images."""
    text, attachments = written(value)
    text = with_cautions(text, cautions)
    return content_blocks(text, attachments) if attachments else text


def model_session() -> Session | None:
    """Return the session that a request to a model is charged to here, or None.

    Raises:
        ConfigurationError: The request seems to have lost a session that would have limited it.
    """
    check_session("model", LIMITS_COST | LIMITS_MODEL_CALLS, RUNTIME.require_session)
    return current_session()


def approval_check(function: Callable[..., Any]) -> Callable[..., Awaitable[bool]] | None:
    """Return `await check(*args, **kwargs)`, which says whether that call needs approval.

    Nothing runs and nothing is issued. `check` raises `ValidationError` for bad arguments. This
    returns None for a function that never raises `ApprovalRequired` itself.
    """
    if (tool := tool_of(function)) is None:
        return None
    approval = tool.options.get("approval")
    if approval is None or approval.approver is not None:
        return None
    receiver = (function.__self__,) if inspect.ismethod(function) else ()
    rules = tool.options.get("allow") and not tool.observing and Permissions(tool)

    async def check(*args: Any, **kwargs: Any) -> bool:
        call = new_call(tool, (*receiver, *args), kwargs)
        if tool.validation:
            tool.validation.examine(call)
        if rules and await rules.examine(call):
            return bool(approval.on_breach)
        return bool(await approval.is_needed(call))

    return check
