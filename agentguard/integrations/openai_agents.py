"""OpenAI Agents SDK: `guard_agent(agent, policy)`, and `guard_run_config()` for named models."""

import copy
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from agents import (
    Agent,
    AgentHooks,
    FunctionTool,
    Handoff,
    Model,
    ModelProvider,
    RunConfig,
    RunContextWrapper,
    Tool,
)

from agentguard import (
    AgentGuardError,
    ConfigurationError,
    LLMCost,
    ModelMeter,
    ModelRequest,
    Policy,
    Session,
    TokenUsage,
    current_session,
    feedback_for,
    model_session,
)
from agentguard.integrations._agents_tools import guard_tool
from agentguard.integrations._bridge import awaited
from agentguard.integrations._tools import Overrides, ToolGuards

__all__ = ["guard_agent", "guard_run_config"]

_Agent = TypeVar("_Agent", bound=Agent[Any])
_MARK = "_agentguard"
_charged: "weakref.WeakKeyDictionary[Session, int]" = weakref.WeakKeyDictionary()
"""For each session, the charged requests whose responses an agent has yet to see."""
_POSITIONAL = list(inspect.signature(Model.get_response).parameters)[1:]


def guard_agent(
    agent: _Agent,
    policy: Policy | None = None,
    *,
    overrides: Overrides | None = None,
    model_cost: LLMCost | None = None,
    max_output_tokens: int = ModelMeter.DEFAULT_OUTPUT_CAP,
) -> _Agent:
    """Guard the agent's function and MCP tools, in place, and return it.

    The agents that it hands off to or uses as tools are guarded too, unless they already are. A
    model given as an object is charged to the enclosing session. One that is given by name is
    looked up by the run, so it needs `guard_run_config`.

    Args:
        agent: The agent. Its clones are guarded as well.
        policy: Applies to every tool. A tool's own `guard` wins.
        overrides: A `Policy` by tool name, laid over `policy`.
        model_cost: Prices the model calls. The default knows the common models.
        max_output_tokens: Sent as `max_tokens` under a cost or token limit, if you set none.

    Raises:
        ConfigurationError: The agent is already guarded, or the policy does not fit a tool.
    """
    if hasattr(agent, _MARK):
        raise ConfigurationError(f"the agent '{agent.name}' is already guarded; guard it only once")
    _Team(ToolGuards(policy, overrides), ModelMeter(model_cost, max_output_tokens)).adopt(agent)
    return agent


def guard_run_config(
    config: RunConfig | None = None,
    *,
    model_cost: LLMCost | None = None,
    max_output_tokens: int = ModelMeter.DEFAULT_OUTPUT_CAP,
) -> RunConfig:
    """Return a copy of `config` that charges its models to the enclosing session.

    It also tells the model of a guard's error in an agent that `guard_agent` has not seen, where
    the SDK would mask it, and of an unknown tool, where the SDK would end the run.
    The keywords are those of `guard_agent`.
    """
    config = config or RunConfig()
    meter = ModelMeter(model_cost, max_output_tokens)
    own_formatter = config.tool_error_formatter

    async def format_error(failure: Any) -> Any:
        if isinstance(failure.error, AgentGuardError):
            return feedback_for(failure.error)
        if own_formatter is not None:
            return await awaited(own_formatter(failure))
        return None if failure.error is None else feedback_for(failure.error)

    if isinstance(config.model, Model):
        _meter_model(config.model, meter)
    provider = _MeteredProvider(config.model_provider, meter)
    return dataclasses.replace(
        config,
        model_provider=provider,
        tool_error_formatter=format_error,
        tool_not_found_behavior="return_error_to_model",
    )


def _unguarded_team(agent: Any, seen: list[Any]) -> Iterator[Agent[Any]]:
    """Yield the agent and those that it can reach, as far as they are not guarded yet."""
    if isinstance(agent, Handoff):
        agent = agent._agent_ref and agent._agent_ref()
    if isinstance(agent, Agent) and not any(agent is other for other in seen):
        seen.append(agent)
        if not hasattr(agent, _MARK):
            yield agent
        for other in (*agent.handoffs, *(getattr(t, "_agent_instance", None) for t in agent.tools)):
            yield from _unguarded_team(other, seen)


class _Team:
    """The agents that one call of `guard_agent` covers."""

    def __init__(self, guards: ToolGuards, meter: ModelMeter) -> None:
        self._guards = guards
        self._meter = meter
        self._tool_names: set[str] = set()
        self._with_unlisted_tools: set[str] = set()

    def adopt(self, agent: Agent[Any]) -> None:
        members = list(_unguarded_team(agent, []))
        for member in members:  # First, so that a policy which does not fit leaves none changed.
            self._guarded(member.tools)
        for member in members:
            member.__class__ = self._subclass_of(type(member))
            _watch_model(member, self._meter)
            if member.mcp_servers:
                self._with_unlisted_tools.add(member.name)

    def _subclass_of(self, base: type[Agent[Any]]) -> type[Agent[Any]]:
        """A clone gets its agent's class, but not its other attributes."""

        async def get_all_tools(agent: Agent[Any], run_context: RunContextWrapper[Any]) -> Any:
            # Asked on every turn, so this also covers what was added after `guard_agent`.
            self.adopt(agent)
            _watch_model(agent, self._meter)
            tools = self._guarded(await base.get_all_tools(agent, run_context))
            self._with_unlisted_tools.discard(agent.name)
            if not self._with_unlisted_tools:
                self._guards.check_overrides(self._tool_names, are_all=False)
            return tools

        return type(base.__name__, (base,), {"get_all_tools": get_all_tools, _MARK: True})

    def _guarded(self, tools: list[Tool]) -> list[Tool]:
        self._tool_names.update(tool.name for tool in tools if isinstance(tool, FunctionTool))
        return [guard_tool(self._guards, t) if isinstance(t, FunctionTool) else t for t in tools]


def _watch_model(agent: Agent[Any], meter: ModelMeter) -> None:
    if isinstance(agent.model, Model):
        _meter_model(agent.model, meter)
    if hasattr(agent.hooks, _MARK):
        return
    hooks: Any = agent.hooks or AgentHooks()
    own_hook = hooks.on_llm_end

    async def on_llm_end(*arguments: Any) -> None:
        _require_charging(agent)
        await own_hook(*arguments)

    vars(hooks).update({"on_llm_end": on_llm_end, _MARK: True})
    agent.hooks = hooks


def _require_charging(agent: Agent[Any]) -> None:
    """An agent cannot see a model that the run chose, and a budget must not silently miss it."""
    session = model_session()
    if session is not None and _charged.get(session):
        _charged[session] -= 1
    elif session is not None and session.budgets_in_force:
        raise ConfigurationError(
            f"the model of '{agent.name}' was chosen by the run, so the session's budget could not "
            "be charged for it; pass run_config=guard_run_config(...) to the Runner"
        )


class _MeteredProvider(ModelProvider):
    def __init__(self, provider: ModelProvider, meter: ModelMeter) -> None:
        self._provider = provider
        self._meter = meter

    def get_model(self, model_name: str | None) -> Model:
        model = self._provider.get_model(model_name)
        _meter_model(model, self._meter)
        return model

    async def aclose(self) -> None:
        await self._provider.aclose()


def _meter_model(model: Model, meter: ModelMeter) -> None:
    """Wrap the two methods in place, because the SDK treats each class of model in its own way."""
    if hasattr(model, _MARK):
        return
    respond: Callable[..., Any] = model.get_response
    stream: Callable[..., Any] = model.stream_response

    def prepare(method: Any, args: Any, kwargs: Any) -> tuple[ModelRequest, Any, Any]:
        if (session := current_session()) is not None:
            _charged[session] = _charged.get(session, 0) + 1
        named = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        settings = named["model_settings"] = copy.copy(named["model_settings"])
        set_cap = (
            None if settings.max_tokens else functools.partial(setattr, settings, "max_tokens")
        )
        settings.max_tokens = meter.cap(settings.max_tokens)
        request = _describe(model, named)
        positional = [named.pop(name) for name in _POSITIONAL[: len(args)]]
        return request, functools.partial(method, *positional, **named), set_cap

    async def get_response(*args: Any, **kwargs: Any) -> Any:
        if model_session() is None:
            return await respond(*args, **kwargs)
        request, send, set_cap = prepare(respond, args, kwargs)
        return await meter.call(request, send, _usage_of, set_cap=set_cap)

    def stream_response(*args: Any, **kwargs: Any) -> Any:
        if model_session() is None:
            return stream(*args, **kwargs)
        request, start, set_cap = prepare(stream, args, kwargs)
        return meter.stream(
            request, start(), lambda e: _usage_of(getattr(e, "response", None)), set_cap=set_cap
        )

    methods = {"get_response": get_response, "stream_response": stream_response}
    vars(model).update({**methods, _MARK: True})


def _describe(model: Model, named: dict[str, Any]) -> ModelRequest:
    output = named["output_schema"]
    prompt = {
        "instructions": named["system_instructions"],
        "input": named["input"],
        "tools": [
            {"name": tool.name, "about": tool.description, "parameters": tool.params_json_schema}
            if isinstance(tool, FunctionTool)
            else {"type": tool.name}
            for tool in named["tools"]
        ],
        "handoffs": [(h.tool_description, h.input_json_schema) for h in named["handoffs"]],
        "schema": None if output is None or output.is_plain_text() else output.json_schema(),
        "previous_response_id": named.get("previous_response_id"),
        "conversation": named.get("conversation_id"),
        "prompt": named.get("prompt"),
    }
    name = getattr(model, "model", None) or type(model).__name__
    url = getattr(getattr(model, "_client", None), "base_url", None)
    given = {key: value for key, value in prompt.items() if value is not None}
    return ModelRequest(str(name), given, named["model_settings"].max_tokens, url and str(url))


def _usage_of(response: Any) -> TokenUsage | None:
    if (used := getattr(response, "usage", None)) is None:
        return None
    cache = used.input_tokens_details
    cached = (getattr(cache, name, 0) or 0 for name in ("cached_tokens", "cache_write_tokens"))
    return ModelMeter.tokens(used.input_tokens, used.output_tokens, *cached)
