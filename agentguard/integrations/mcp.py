"""MCP: `guard_server(server, policy)` for your own tools, `remote_toolbox(client)` for others'."""

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from mcp import Client
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.server.mcpserver.tools import Tool
from mcp.shared.exceptions import MCPError
from mcp_types import (
    CallToolResult,
    ElicitRequest,
    ElicitRequestFormParams,
    ElicitResult,
    InputRequiredResult,
    InputResponseRequestParams,
    TextContent,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import to_json

from agentguard import (
    AnomalousResponseError,
    ApprovalRequired,
    BudgetExceededError,
    ConfigurationError,
    Policy,
    Session,
    Toolbox,
    error_lines,
    feedback_for,
    session,
    with_cautions,
)
from agentguard.integrations._tools import (
    Overrides,
    ToolGuards,
    call_tool,
    concerns_about,
    denial_of,
    for_the_program,
    is_asked_by,
)

__all__ = ["RemoteToolError", "guard_server", "remote_toolbox"]

_Server = TypeVar("_Server", bound=MCPServer[Any])
_APPROVAL = "agentguard_approval"
_FORM = {
    "type": "object",
    "properties": {"approve": {"type": "boolean", "title": "Approve this call"}},
    "required": ["approve"],
}


def guard_server(
    server: _Server,
    policy: Policy | None = None,
    *,
    overrides: Overrides | None = None,
    session: Callable[[Context[Any, Any]], Session] | None = None,
) -> _Server:
    """Guard every tool of the server, those added later too, in place, and return it.

    Args:
        server: The server.
        policy: Applies to every tool. A tool's own `guard` wins.
        overrides: A `Policy` by tool name, laid over `policy`.
        session: `f(context)` that returns the `session(...)` which a call belongs to.

    Raises:
        ConfigurationError: The server is already guarded, or an argument is of the wrong kind.
    """
    guards = ToolGuards(policy, overrides)
    # An extension would see only results that are already masked.
    manager = server._tool_manager
    if "call_tool" in vars(manager):
        raise ConfigurationError(f"the server '{server.name}' is already guarded")

    async def call(name: str, arguments: dict[str, Any], context: Any, **options: Any) -> Any:
        # A name is not repaired here: the client, or a middleware, may have allowed it as it is.
        if (tool := manager.get_tool(name)) is None:
            raise ToolError(f"Unknown tool: {name}")
        cautions: list[str] = []
        guards.check_overrides([known.name for known in manager.list_tools()], are_all=False)
        try:
            twin = guards.once(name, tool, lambda: _twin_of(guards, tool))
            arguments = guards.repair(name, tool.parameters, arguments, drops_unknown=True)
            with session(context) if session else contextlib.nullcontext():
                result = await _call_with_approval(twin, arguments, context, options, cautions)
            if cautions and isinstance(result, CallToolResult):
                return _cautioned(result, cautions)
            return result
        except (ToolError, MCPError):
            raise
        except Exception as error:
            # A server cannot end its client's run, so a spent budget is advice like the rest.
            if not isinstance(for_the_program(error), BudgetExceededError | None):
                raise UnexpectedToolError(f"Error executing tool {name}") from error
            raise ToolError(with_cautions(feedback_for(error), cautions)) from error

    vars(manager)["call_tool"] = call
    return server


def _cautioned(result: CallToolResult, cautions: list[str]) -> CallToolResult:
    """The lines join the last text, since some clients show a model only one block."""
    content = list(result.content)
    last = content.pop() if content and isinstance(content[-1], TextContent) else None
    last = last if isinstance(last, TextContent) else TextContent(type="text", text="")
    content.append(last.model_copy(update={"text": with_cautions(last.text, cautions)}))
    return result.model_copy(update={"content": content})


def _twin_of(guards: ToolGuards, tool: Tool) -> Tool:
    injected = filter(None, (tool.context_kwarg, *tool.resolved_params))
    return tool.model_copy(update={"fn": guards.guard(tool.name, tool.fn, injected)})


async def _call_with_approval(
    tool: Tool,
    arguments: dict[str, Any],
    context: Context[Any, Any],
    options: dict[str, Any],
    cautions: list[str],
) -> Any:
    """Ask the client's user by elicitation, in the way that the protocol's version has."""
    approval_id, answer, context = _resumed(context)

    async def invoke() -> Any:
        try:
            return await tool.run(arguments, context, **options)
        except UnexpectedToolError as masked:
            error = masked.__cause__ or masked
        raise error

    async def ask_now(request: ApprovalRequired) -> bool:
        reply = await context.session.elicit_form(_question(request), _FORM, context.request_id)
        return _approves(reply)

    if not _can_ask(context):
        return await call_tool(tool.fn, invoke, None, cautions)
    if context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
        return await call_tool(tool.fn, invoke, context.request_id, cautions, ask_now)
    try:
        # The id is good for one run, so a client gains nothing by sending its answer again.
        with session(approved=[approval_id]) if _approves(answer) else contextlib.nullcontext():
            return await call_tool(tool.fn, invoke, context.request_id, cautions)
    except ApprovalRequired as request:
        if not is_asked_by(tool.fn, request):
            raise
        if answer is not None and not _approves(answer):
            raise denial_of(request) from None
        return _paused(request, context)


def _can_ask(context: Context[Any, Any]) -> bool:
    try:
        capabilities = context.client_capabilities
    except ValueError:  # The program itself has called `server.call_tool`.
        return False
    offer = capabilities.elicitation if capabilities else None
    if offer is None or (offer.form is None and offer.url is not None):
        return False
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS or context.session.can_send_request


def _question(request: ApprovalRequired) -> str:
    arguments = to_json(request.arguments, fallback=str).decode()
    return f"Allow '{request.tool_name}' to run with {arguments}?{concerns_about(request)}"


def _approves(answer: object) -> bool:
    return (
        isinstance(answer, ElicitResult)
        and answer.action == "accept"
        and (answer.content or {}).get("approve") is True
    )


def _paused(request: ApprovalRequired, context: Context[Any, Any]) -> InputRequiredResult:
    """The state, which the SDK seals, also carries what the tool's own questions have gathered."""
    so_far = InputResponseRequestParams(
        request_state=context.request_state, input_responses=context.input_responses
    )
    state = json.dumps([request.approval_id, so_far.model_dump(mode="json", by_alias=True)])
    form = ElicitRequestFormParams(message=_question(request), requested_schema=_FORM)
    return InputRequiredResult(
        input_requests={_APPROVAL: ElicitRequest(params=form)}, request_state=_APPROVAL + state
    )


def _resumed(context: Context[Any, Any]) -> tuple[str, object, Context[Any, Any]]:
    """Return what `_paused` asked about, the answer, and the context as it was before."""
    state = context.request_state or ""
    if not state.startswith(_APPROVAL):
        return "", None, context
    approval_id, so_far = json.loads(state.removeprefix(_APPROVAL))
    earlier = context.model_copy()
    earlier._input_params = InputResponseRequestParams.model_validate(so_far)
    return approval_id, (context.input_responses or {}).get(_APPROVAL), earlier


class RemoteToolError(AnomalousResponseError):
    """An MCP server answered with `is_error`. `response` is its `CallToolResult`.

    Unless its text blames the call, it counts against a breaker, and an idempotent tool is retried.
    """

    code = "remote_tool_error"

    @property
    def feedback(self) -> str:
        lines = error_lines(_text_of(self.response)) if self.response else self.detail
        return f"'{self.tool_name}' reported an error: {lines or 'it gave no reason.'}"


async def remote_toolbox(
    client: Client, policy: Policy | None = None, *, overrides: Overrides | None = None
) -> Toolbox:
    """Return the tools of a connected client's server as a `Toolbox`. Use its async methods.

    Args:
        client: It must stay connected for as long as the tools are used.
        policy: Applies to every tool.
        overrides: A `Policy` by tool name, laid over `policy`.

    Raises:
        ConfigurationError: An override names no tool, or the policy does not fit a tool.
    """
    guards, box, cursor = ToolGuards(policy, overrides), Toolbox(), None
    while True:
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            box.add(
                _remote_function(client, tool.name),
                name=tool.name,
                description=tool.description or "",
                schema=tool.input_schema,
                policy=guards.policy_of(tool.name),
            )
        if not (cursor := page.next_cursor):
            guards.check_overrides(box.names, are_all=True)
            return box


def _remote_function(client: Client, name: str) -> Callable[..., Any]:
    async def remote(**arguments: Any) -> Any:
        result = await client.call_tool(name, arguments)
        if result.is_error:
            raise RemoteToolError(
                f"'{name}' reported an error",
                tool_name=name,
                response=result,
                detail=_text_of(result),
            )
        if not all(isinstance(block, TextContent) for block in result.content):
            return result.content
        match result.structured_content:
            case None:
                return _text_of(result)
            case {"result": value, **others} if not others:  # How servers wrap a plain value.
                return value
            case value:
                return value

    return remote


def _text_of(result: CallToolResult) -> str:
    return "\n".join(block.text for block in result.content if isinstance(block, TextContent))
