"""PydanticAI: `Agent(..., capabilities=[GuardCapability(policy)])`."""

import contextlib
import contextvars
import copy
import dataclasses
import functools
import inspect
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.durable_exec import BaseDurabilityCapability
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturn
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_core import to_jsonable_python

from agentguard import (
    ApprovalRequired,
    ConfigurationError,
    LLMCost,
    ModelMeter,
    ModelRequest,
    ModelRetry,
    Policy,
    TokenUsage,
    ValidationError,
    feedback_for,
    model_session,
    trust_prompt,
    with_cautions,
)
from agentguard.integrations._tools import (
    Overrides,
    ToolGuards,
    call_tool,
    concerns_about,
    raise_if_for_the_program,
)

__all__ = ["GuardCapability"]

_OWN_FEEDBACK = (
    exceptions.ModelRetry,
    exceptions.ToolFailed,
    exceptions.ToolRetryError,
    exceptions.ToolFailedError,
)
_PROCEED: contextvars.ContextVar[Callable[[dict[str, Any]], Awaitable[Any]]] = (
    contextvars.ContextVar("agentguard.pydantic_ai.proceed")
)


class GuardCapability(AbstractCapability[Any]):
    """Guards every tool of an agent, and charges its model requests to the enclosing session.

    Args:
        policy: Applies to every tool. A tool's own `guard` wins.
        overrides: A `Policy` by tool name, laid over `policy`.
        model_cost: Prices the model requests. The default knows the common models.
        max_output_tokens: Sent as `max_tokens` under a cost or token limit, if you set none.

    Raises:
        ConfigurationError: An argument is of the wrong kind, or a run uses durable execution.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        overrides: Overrides | None = None,
        model_cost: LLMCost | None = None,
        max_output_tokens: int = ModelMeter.DEFAULT_OUTPUT_CAP,
    ) -> None:
        self._guards = ToolGuards(policy, overrides)
        self._meter = ModelMeter(model_cost, max_output_tokens)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        # Other capabilities call tools and models through us, rather than the other way round.
        return CapabilityOrdering(position="innermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _GuardedToolset(toolset, self._guards)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return _metered(model, self._meter) if model_session() else None

    async def before_run(self, ctx: RunContext[Any]) -> None:
        if any(isinstance(other, BaseDurabilityCapability) for other in ctx.capabilities.values()):
            raise ConfigurationError(
                "durable execution looks each tool up again in its worker, where GuardCapability "
                "cannot guard it; remove GuardCapability and put @guard on the tools themselves"
            )

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any
    ) -> Any:
        try:
            repaired = self._guards.repair(tool_def.name, tool_def.parameters_json_schema, args)
        except ValidationError as error:
            raise exceptions.ModelRetry(error.feedback) from error
        # Text stays text, since pydantic's strict types accept more from JSON than from a dict.
        is_read = isinstance(args, str) and not isinstance(repaired, str)
        return json.dumps(repaired) if is_read else repaired


@dataclasses.dataclass
class _GuardedToolset(WrapperToolset[Any]):
    guards: ToolGuards

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.guards.check_overrides(tools, are_all=False)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if guarded_tool := self._with_guarded_function(name, tool):
            return await self.wrapped.call_tool(name, tool_args, ctx, guarded_tool)
        key = f"{tool.tool_def.toolset_id}/{name}"  # The toolset itself may be new in each run.
        guarded = self.guards.once(key, None, lambda: self.guards.guard(name, _opaque_tool))
        token = _PROCEED.set(lambda arguments: self.wrapped.call_tool(name, arguments, ctx, tool))
        try:
            return await self._call(guarded, lambda: guarded(ctx, **tool_args), ctx)
        finally:
            _PROCEED.reset(token)

    def _with_guarded_function(self, name: str, tool: Any) -> ToolsetTool[Any] | None:
        """Return a copy of the tool that runs its function guarded, if it has a function."""
        changes: dict[str, Any]
        if hasattr(tool, "source_tool"):  # A combined toolset holds its members' tools.
            if (source := self._with_guarded_function(name, tool.source_tool)) is None:
                return None
            changes = {"source_tool": source}
        elif isinstance(tool, FunctionToolsetTool) and hasattr(tool.call_func, "__self__"):
            changes = {"call_func": functools.partial(self._call_function, name, tool.call_func)}
        else:
            return None
        changed: ToolsetTool[Any] = dataclasses.replace(tool, **changes)
        return changed

    async def _call_function(
        self, name: str, call_func: Any, arguments: dict[str, Any], ctx: RunContext[Any]
    ) -> Any:
        schema = copy.copy(call_func.__self__)
        function = schema.function

        def make() -> Callable[..., Any]:
            context = list(inspect.signature(function).parameters)[: int(schema.takes_ctx)]
            return self.guards.guard(name, function, context)

        schema.function = guarded = self.guards.once(name, function, make)
        return await self._call(guarded, lambda: schema.call(arguments, ctx), ctx)

    async def _call(
        self, guarded: Callable[..., Any], invoke: Callable[[], Any], ctx: RunContext[Any]
    ) -> Any:
        def decide(request: ApprovalRequired) -> bool:
            if ctx.tool_call_approved:
                return True
            why = concerns_about(request).strip()
            shown = to_jsonable_python(request.arguments, fallback=str)
            raise exceptions.ApprovalRequired({"arguments": shown} | ({"why": why} if why else {}))

        cautions: list[str] = []
        try:
            with self.guards.scope(ctx.run_id):
                trust_prompt(_users_turns(ctx))
                value = await call_tool(guarded, invoke, ctx.tool_call_id, cautions, decide)
            return _cautioned(value, cautions) if cautions else value
        except _OWN_FEEDBACK:
            raise
        except Exception as error:
            raise_if_for_the_program(error)
            is_correctable = isinstance(error, ModelRetry) or (
                isinstance(error, ValidationError) and error.stage == "input"
            )
            feedback = exceptions.ModelRetry if is_correctable else exceptions.ToolFailed
            raise feedback(with_cautions(feedback_for(error), cautions)) from error


def _cautioned(value: Any, cautions: list[str]) -> Any:
    if isinstance(value, str):
        return with_cautions(value, cautions)
    whole = value if isinstance(value, ToolReturn) else ToolReturn(value)
    content = [whole.content] if isinstance(whole.content, str) else whole.content or ()
    return dataclasses.replace(whole, content=[*content, *cautions])


def _users_turns(ctx: RunContext[Any]) -> list[dict[str, Any]]:
    conversation: list[dict[str, Any]] = [{"role": "user", "content": ctx.prompt}]
    for message in ctx.messages:
        # A tool's extra content goes to the model as a user's part, beside its result.
        if not any(hasattr(part, "tool_call_id") for part in message.parts):
            said = [part for part in message.parts if part.part_kind == "user-prompt"]
            conversation += [{"role": "user", "content": part.content} for part in said]
    return conversation


async def _opaque_tool(_context: RunContext[Any], /, **arguments: Any) -> Any:
    """Stands for a tool whose function is out of reach, and which may read the run's context."""
    return await _PROCEED.get()(arguments)


def _metered(model: Model, meter: ModelMeter) -> Model:
    if not isinstance(model, FallbackModel):
        return _MeteredModel(model, meter)
    each_metered = copy.copy(model)  # Its members have their own prices.
    each_metered.models = [_metered(member, meter) for member in model.models]
    return each_metered


class _MeteredModel(WrapperModel):
    def __init__(self, wrapped: Model, meter: ModelMeter) -> None:
        super().__init__(wrapped)
        self._meter = meter

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        settings, request, set_cap = self._describe(
            messages, model_settings, model_request_parameters
        )
        send = functools.partial(super().request, messages, settings, model_request_parameters)
        response: ModelResponse = await self._meter.call(request, send, _usage_of, set_cap=set_cap)
        return response

    @contextlib.asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        settings, request, set_cap = self._describe(
            messages, model_settings, model_request_parameters
        )
        opened = super().request_stream(messages, settings, model_request_parameters, run_context)

        async def stream_then_response() -> AsyncGenerator[Any, None]:
            async with opened as stream:
                yield stream
            yield stream.get()

        steps = self._meter.stream(request, stream_then_response(), _usage_of, set_cap=set_cap)
        async with contextlib.aclosing(steps):
            yield await anext(steps)
            async for _ in steps:
                pass

    def _describe(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> tuple[ModelSettings | None, ModelRequest, Any]:
        own = (merge_model_settings(self.settings, settings) or {}).get("max_tokens")
        if cap := self._meter.cap(own):
            settings = {**(settings or {}), "max_tokens": cap}
        prompt = {
            "instructions": getattr(messages[-1], "instructions", None),
            "messages": [[_billed(part) for part in message.parts] for message in messages],
            "tools": [
                {"name": t.name, "about": t.description, "parameters": t.parameters_json_schema}
                for t in (*parameters.function_tools, *parameters.output_tools)
            ]
            + [{"type": tool.kind} for tool in parameters.native_tools],
            "output": parameters.output_object,
        }
        sent: Any = settings
        set_cap = None if own else lambda lowered: sent.update(max_tokens=lowered)
        return settings, ModelRequest(self.model_name, prompt, cap, self.base_url), set_cap


def _billed(part: object) -> list[Any]:
    """Leave out a part's timestamps and other fields that are not sent."""
    names = ("content", "tool_name", "tool_call_id", "args")
    return [_as_sent(value) for name in names if (value := getattr(part, name, None))]


def _as_sent(value: Any) -> Any:
    """Plain data goes as JSON text, whatever it looks like. Media come as objects."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return [_as_sent(item) for item in value] if isinstance(value, list) else value


def _usage_of(response: object) -> TokenUsage | None:
    if not isinstance(response, ModelResponse) or response.state in ("incomplete", "interrupted"):
        return None
    used = response.usage
    return ModelMeter.tokens(
        used.input_tokens, used.output_tokens, used.cache_read_tokens, used.cache_write_tokens
    )
