"""Makes the guarded twin of one `FunctionTool` of the OpenAI Agents SDK."""

import contextlib
import contextvars
import copy
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from agents import (
    AgentsException,
    FunctionTool,
    RunContextWrapper,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
    UserError,
    function_tool,
)
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval

from agentguard import (
    AgentGuardError,
    AnomalousResponseError,
    ApprovalRequired,
    BudgetExceededError,
    ModelRetry,
    ValidationError,
    approval_check,
    feedback_for,
    trust_prompt,
    with_cautions,
)
from agentguard.integrations._tools import ToolGuards, call_tool, for_the_program, takes_fixed_names

_RUNNING: contextvars.ContextVar[FunctionTool] = contextvars.ContextVar("agentguard.agents.tool")


class _BudgetEndsRun(BudgetExceededError, AgentsException):
    """The SDK lets only its own errors out of a tool, and rewraps all others."""


class _Guarded(NamedTuple):
    """Each callable takes the SDK's context and the arguments as JSON."""

    function: Callable[..., Any]
    schema: dict[str, Any] | None
    invoke: Callable[[ToolContext[Any], str], Any]
    needs_approval: Callable[[ToolContext[Any], str], Any] | None


def guard_tool(guards: ToolGuards, tool: FunctionTool) -> FunctionTool:
    """Return a copy of the tool that runs guarded. The original may serve other agents."""
    function = getattr(tool, "__wrapped__", None)
    build = _from_function if function else _from_invoker
    # The tools of an MCP server are made anew on each turn, so those are known by their server.
    source = function or (tool._mcp_server_ref() if tool._mcp_server_ref else tool)
    guarded = guards.once(tool.qualified_name, source, lambda: build(guards, tool))
    calls = _Calls(guards, tool, guarded)
    # Made on every turn, so not by `copy`, which would copy and check the whole schema again.
    twin = object.__new__(type(tool))
    vars(twin).update(vars(tool))
    twin.on_invoke_tool = calls.invoke
    is_own_check = callable(tool.needs_approval)
    if is_own_check or (guarded.needs_approval and not tool.needs_approval):
        twin.needs_approval = calls.needs_approval
    return twin


def _from_function(guards: ToolGuards, tool: Any) -> _Guarded:
    function = guards.guard(tool.name, tool.__wrapped__)
    as_tool = functools.partial(
        function_tool, name_override=tool.name, strict_mode=False, failure_error_function=None
    )
    runner, dry_run = as_tool(function), None
    if (check := approval_check(function)) is not None:

        @functools.wraps(function)
        async def would_ask(*args: Any, **kwargs: Any) -> bool:
            return await check(*args, **kwargs)

        dry_run = as_tool(would_ask).on_invoke_tool
    return _Guarded(function, runner.params_json_schema, runner.on_invoke_tool, dry_run)


def _from_invoker(guards: ToolGuards, tool: FunctionTool) -> _Guarded:
    function = guards.guard(tool.name, _opaque_tool)
    check = approval_check(function)
    return _Guarded(
        function,
        None,
        lambda context, text: function(context, **json.loads(text or "{}")),
        check and (lambda context, text: check(context, **json.loads(text or "{}"))),
    )


async def _opaque_tool(_context: ToolContext[Any], /, **arguments: Any) -> Any:
    """Stands for a tool whose function is out of reach, and which may read the run's context."""
    raising = set_function_tool_failure_error_function(copy.copy(_RUNNING.get()), None)
    try:
        return await raising.on_invoke_tool(_context, json.dumps(arguments))
    except UserError as error:
        if type(error) is not UserError or raising._mcp_server_ref is None:
            raise
        # This is how the SDK reports a lost MCP server: a failure, after which it may have acted.
        raise AnomalousResponseError(error.message, tool_name=raising.name) from error


def _cautioned(value: Any, cautions: list[str]) -> Any:
    """The SDK sends its own output types as blocks, and any other value as `str(value)`."""
    if not cautions:
        return value
    parts = value if isinstance(value, list | tuple) else [value]
    if parts and all(map(_is_block, parts)):
        return [*parts, *(ToolOutputText(text=line) for line in cautions)]
    return with_cautions(str(value), cautions)


def _is_block(part: Any) -> bool:
    if isinstance(part, dict):
        return part.get("type") in ("text", "image", "file")
    return isinstance(part, ToolOutputText | ToolOutputImage | ToolOutputFileContent)


class _Calls:
    """Answers the SDK's two questions about a call: does it need approval, and what comes of it."""

    def __init__(self, guards: ToolGuards, tool: FunctionTool, guarded: _Guarded) -> None:
        self._guards = guards
        self._tool = tool
        self._guarded = guarded

    async def needs_approval(
        self, context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        try:
            text = self._repair(json.dumps(arguments))
        except ValidationError:
            return False  # The call will be refused, so there is nothing to approve.
        if callable(self._tool.needs_approval):
            own = await evaluate_function_tool_approval(self._tool, context, text, call_id)
            if own.outcome != "invoke":
                return True
        if self._guarded.needs_approval is None:
            return False
        of_call = ToolContext.from_agent_context(
            context, call_id, tool_name=self._tool.name, tool_arguments=text
        )
        try:
            with self._scope(context):
                return bool(await self._guarded.needs_approval(of_call, text))
        except Exception:
            return False  # The call meets the same error, and its guard still demands approval.

    async def invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        tool, guarded = self._tool, self._guarded

        def decide(request: ApprovalRequired) -> bool | None:
            return context.is_tool_approved(context.qualified_tool_name, context.tool_call_id)

        cautions: list[str] = []
        token = _RUNNING.set(tool)
        try:
            invoke = functools.partial(guarded.invoke, context, self._repair(arguments))
            with self._scope(context):
                value = await call_tool(
                    guarded.function, invoke, context.tool_call_id, cautions, decide
                )
            declared = tool._output_type_adapter
            return (
                _cautioned(value, cautions) if declared is None else declared.validate_python(value)
            )
        except Exception as error:
            return with_cautions(await self._feedback(context, error), cautions)
        finally:
            _RUNNING.reset(token)

    @contextlib.contextmanager
    def _scope(self, context: RunContextWrapper[Any]) -> Iterator[None]:
        # All contexts of a run share its usage, which is the only mark of the run.
        with self._guards.scope(id(context.usage), context.usage):
            trust_prompt(context.turn_input)
            yield

    def _repair(self, text: str) -> str:
        schema = self._guarded.schema or self._tool.params_json_schema
        is_closed = takes_fixed_names(self._guarded.function)
        repaired = self._guards.repair(self._tool.name, schema, text, drops_unknown=is_closed)
        return repaired if isinstance(repaired, str) else json.dumps(repaired)

    async def _feedback(self, context: ToolContext[Any], error: Exception) -> str:
        signal = for_the_program(error)
        if isinstance(signal, BudgetExceededError):
            figures = ("tool_name", "spent", "limit", "resource", "scope", "session_key")
            raise _BudgetEndsRun(signal.message, **{n: getattr(signal, n) for n in figures})
        # The SDK words its own errors for the model too, except for its private ones.
        is_worded = isinstance(signal, AgentsException) and type(signal).__name__[0] != "_"
        if signal is not None and not is_worded:
            raise signal
        has_own_wording = not self._tool._use_default_failure_error_function or (
            context.run_config is not None and context.run_config.tool_error_formatter is not None
        )
        if isinstance(error, AgentGuardError | ModelRetry) or not has_own_wording:
            return feedback_for(error)
        text = await maybe_invoke_function_tool_failure_error_function(
            function_tool=self._tool, context=context, error=error
        )
        if text is None:
            raise error
        return text
