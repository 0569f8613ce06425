"""LangChain: `create_agent(..., middleware=[GuardMiddleware(policy)])`.

LangGraph: `GuardedToolNode(tools, policy)` in place of `ToolNode(tools)`.
"""

import asyncio
import concurrent.futures
import functools
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from langchain.agents.middleware import AgentMiddleware
from langchain.agents.middleware import ModelRequest as AgentRequest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.messages.tool import tool_call
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import get_fields
from langgraph.config import get_config
from langgraph.func import task
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.runtime import Runtime
from langgraph.types import interrupt
from pydantic_core import to_jsonable_python

from agentguard import (
    ApprovalRequired,
    LLMCost,
    ModelMeter,
    Policy,
    ValidationError,
    approval_check,
    feedback_for,
    model_session,
    read_arguments,
    repaired_name,
    trust_prompt,
    with_cautions,
)
from agentguard.integrations._bridge import awaited, finish
from agentguard.integrations._langchain_models import call_model
from agentguard.integrations._tools import (
    Overrides,
    ToolGuards,
    call_tool,
    concerns_about,
    raise_if_for_the_program,
    takes_fixed_names,
)

__all__ = ["GuardMiddleware", "GuardedToolNode"]

_INJECTED_BY_NAME = ("callbacks", "run_manager", "runtime")
_UNREADABLE = "unreadable_arguments"
"""Holds the text of a call's arguments, where LangChain wants an object."""


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """Guards every tool of an agent, and charges its model calls to the enclosing session.

    Put it last in the list, so that it sees what other middleware has chosen or retries.

    Args:
        policy: Applies to every tool. A tool's own `guard` wins.
        overrides: A `Policy` by tool name, laid over `policy`.
        model_cost: Prices the model calls. The default knows the common models.
        max_output_tokens: Sent as the output cap under a cost or token limit, if you set none.

    Raises:
        ConfigurationError: An argument is of the wrong kind.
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

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return finish(_call_tool(self._guards, request, handler))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        return await _call_tool(self._guards, request, handler)

    def wrap_model_call(self, request: AgentRequest[Any], handler: Callable[..., Any]) -> Any:
        return _mend_calls(request, finish(self._call_model(request, handler, is_async=False)))

    async def awrap_model_call(
        self, request: AgentRequest[Any], handler: Callable[..., Any]
    ) -> Any:
        return _mend_calls(request, await self._call_model(request, handler, is_async=True))

    async def _call_model(
        self, request: AgentRequest[Any], handler: Callable[..., Any], *, is_async: bool
    ) -> Any:
        names = [tool.name for tool in request.tools if isinstance(tool, BaseTool)]
        self._guards.check_overrides(names, are_all=False)
        if model_session() is None:
            return await awaited(handler(request))
        tools = [self._definition_of(tool) for tool in request.tools]
        return await call_model(self._meter, request, handler, tools, is_async=is_async)

    def _definition_of(self, tool: BaseTool | dict[str, Any]) -> dict[str, Any]:
        if not isinstance(tool, BaseTool):
            return convert_to_openai_tool(tool)
        # Its schema is slow to make and fixed, but middleware may reword it for each request.
        function = self._guards.definition(tool, convert_to_openai_tool).get("function")
        if function is None:  # A provider's own kind of tool.
            return convert_to_openai_tool(tool)
        return {**function, "description": tool.description}


def _mend_calls(request: AgentRequest[Any], response: Any) -> Any:
    """Repair names before other middleware goes by them, and let no broken call end the run."""
    names = [tool.name for tool in request.tools if isinstance(tool, BaseTool)]
    for reply in response.result:
        if not isinstance(reply, AIMessage):
            continue
        for broken in list(reply.invalid_tool_calls):
            if (name := repaired_name(broken["name"] or "", names)) not in names:
                continue  # It may be the structured answer, which LangChain deals with.
            text = (broken["args"] or "").strip() or "{"  # Text that never began was cut off.
            try:
                arguments = read_arguments(name, text)
            except ValidationError:
                arguments = {_UNREADABLE: text}
            reply.invalid_tool_calls.remove(broken)
            reply.tool_calls.append(
                tool_call(name=name, args=arguments, id=broken["id"] or uuid.uuid4().hex)
            )
        for call in reply.tool_calls:
            call["name"] = repaired_name(call["name"], names)
    return response


class GuardedToolNode(ToolNode):
    """A `ToolNode` whose tools are all guarded.

    Args:
        tools: As for `ToolNode`, and so are `name`, `tags` and `messages_key`.
        policy: Applies to every tool. A tool's own `guard` wins.
        overrides: A `Policy` by tool name, laid over `policy`.

    Raises:
        ConfigurationError: An override names no tool, or the policy does not fit a tool.
    """

    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        policy: Policy | None = None,
        *,
        overrides: Overrides | None = None,
        name: str = "tools",
        tags: list[str] | None = None,
        messages_key: str = "messages",
    ) -> None:
        guards = ToolGuards(policy, overrides)
        call = functools.partial(_call_tool, guards, messages_key=messages_key)
        super().__init__(
            tools,
            name=name,
            tags=tags,
            messages_key=messages_key,
            wrap_tool_call=lambda request, handler: finish(call(request, handler)),
            awrap_tool_call=call,
        )
        guards.check_overrides(self.tools_by_name, are_all=True)
        self._may_pause = {
            name
            for name, tool in self.tools_by_name.items()
            if approval_check(_guarded(guards, tool).function) is not None
        }

    def _func(self, input: Any, config: RunnableConfig, runtime: Runtime[Any]) -> Any:
        run = super()._func
        if not (parts := self._split(input)):
            return run(input, config, runtime)

        @task
        def guarded_tool_call(part: Any) -> Any:
            return run(part, get_config(), runtime)

        futures = [guarded_tool_call(part) for part in parts]
        concurrent.futures.wait(futures)
        return self._join(input, [future.result() for future in futures])

    async def _afunc(self, input: Any, config: RunnableConfig, runtime: Runtime[Any]) -> Any:
        run = super()._afunc
        if not (parts := self._split(input)):
            return await run(input, config, runtime)

        @task
        async def guarded_tool_call(part: Any) -> Any:
            return await run(part, get_config(), runtime)

        futures: list[Any] = [guarded_tool_call(part) for part in parts]
        await asyncio.gather(*futures, return_exceptions=True)
        return self._join(input, [future.result() for future in futures])

    def _split(self, input: Any) -> list[dict[str, Any]]:
        """Return one input for each call, if a pause could come between the calls.

        LangGraph reruns a whole node on resume, and hands out the answers in the order that its
        threads ask. As a task, each call has its own answers, and once finished is not run again.
        """
        calls, _ = self._parse_input(input)
        if len(calls) < 2 or self._may_pause.isdisjoint(call["name"] for call in calls):
            return []
        state = self._extract_state(input, get_config())
        return [{"__type": "tool_call_with_context", "tool_call": c, "state": state} for c in calls]

    def _join(self, input: Any, results: list[Any]) -> Any:
        updates = [u for r in results for u in (r if isinstance(r, list) else [r])]
        outputs = [u[self._messages_key] if isinstance(u, dict) else u for u in updates]
        return self._combine_tool_outputs(outputs, self._parse_input(input)[1])


class _Guarded(NamedTuple):
    tool: BaseTool
    function: Callable[..., Any]
    schema: dict[str, Any]
    injected: frozenset[str]


def _guarded(guards: ToolGuards, tool: BaseTool) -> _Guarded:
    def make() -> _Guarded:
        schema = convert_to_openai_tool(tool)["function"].get("parameters", {})
        declared = () if isinstance(tool.args_schema, dict) else get_fields(tool.get_input_schema())
        injected = frozenset({*_INJECTED_BY_NAME, *declared} - schema.get("properties", {}).keys())
        if isinstance(tool, Tool):  # Its one argument is shown under another name.
            injected = frozenset(_INJECTED_BY_NAME)
        twin = tool.model_copy()
        function: Any = None
        for attribute in _functions_of(tool):
            function = guards.guard(tool.name, getattr(tool, attribute), injected, function)
            object.__setattr__(twin, attribute, function)
        return _Guarded(twin, function, schema, injected)

    return guards.once(tool.name, tool, make)


def _functions_of(tool: BaseTool) -> list[str]:
    """Return the attributes that hold the tool's own code."""
    names = [name for name in ("func", "coroutine") if getattr(tool, name, None)]
    if names and isinstance(tool, StructuredTool | Tool):
        return names
    # The default `_arun` calls `_run`.
    return ["_run"] if type(tool)._arun is BaseTool._arun else ["_run", "_arun"]


async def _call_tool(
    guards: ToolGuards,
    request: ToolCallRequest,
    handler: Callable[..., Any],
    messages_key: str = "messages",
) -> Any:
    if request.tool is None:  # LangGraph tells the model which tools there are.
        return await awaited(handler(request))
    guarded, call = _guarded(guards, request.tool), request.tool_call
    cautions: list[str] = []
    try:
        if call["args"].keys() == {_UNREADABLE}:
            read_arguments(call["name"], call["args"][_UNREADABLE])
        supplied = {k: v for k, v in call["args"].items() if k in guarded.injected}
        sent = {k: v for k, v in call["args"].items() if k not in supplied}
        if not isinstance(guarded.tool, Tool):  # That kind takes its one argument by any name.
            has_model = isinstance(guarded.tool.args_schema, type)
            is_closed = has_model or takes_fixed_names(guarded.function)
            sent = guards.repair(call["name"], guarded.schema, sent, drops_unknown=is_closed)
        request = request.override(tool=guarded.tool, tool_call={**call, "args": sent | supplied})
        messages = _messages_of(request, messages_key)
        with guards.scope(_run_of(request, messages)):
            trust_prompt(map(_as_a_turn, messages))
            invoke = functools.partial(handler, request)
            result = await call_tool(guarded.function, invoke, call["id"], cautions, _ask)
        return _cautioned(result, cautions)
    except Exception as error:
        raise_if_for_the_program(error)
        text = with_cautions(feedback_for(error), cautions)
        return ToolMessage(text, name=call["name"], tool_call_id=call["id"], status="error")


def _cautioned(result: Any, cautions: list[str]) -> Any:
    if not cautions or not isinstance(result, ToolMessage):
        return result
    if isinstance(result.content, str):
        return result.model_copy(update={"content": with_cautions(result.content, cautions)})
    lines = [{"type": "text", "text": line} for line in cautions]
    return result.model_copy(update={"content": [*result.content, *lines]})


def _ask(request: ApprovalRequired) -> bool:
    """Pause in the format of LangChain's own human-in-the-loop middleware."""
    name, arguments = request.tool_name, to_jsonable_python(request.arguments, fallback=str)
    why = concerns_about(request)
    description = f"'{name}' needs approval{why and '.'}{why}"
    answer = interrupt(
        {
            "action_requests": [{"name": name, "args": arguments, "description": description}],
            "review_configs": [{"action_name": name, "allowed_decisions": ["approve", "reject"]}],
        }
    )
    match answer:
        case True | {"decisions": [{"type": "approve"}]}:
            return True
    return False


def _messages_of(request: ToolCallRequest, messages_key: str) -> list[Any]:
    state = request.state
    messages = state.get(messages_key) if isinstance(state, Mapping) else state
    messages = getattr(messages, messages_key, messages)
    return messages if isinstance(messages, list) else []


def _as_a_turn(message: Any) -> dict[str, Any]:
    """A named message is another agent's, and one with a source is a model's summary."""
    if isinstance(message, HumanMessage):
        is_the_users = not (message.name or "lc_source" in message.additional_kwargs)
        return {"role": "user", "content": message.content if is_the_users else None}
    return {"role": "tool" if isinstance(message, ToolMessage) else "assistant"}


def _run_of(request: ToolCallRequest, messages: list[Any]) -> Hashable | None:
    """A run has no id of its own, so it is known by the user's message that it answers."""
    for message in reversed(messages):
        if isinstance(message, HumanMessage) and message.id:
            thread = request.runtime.config.get("configurable", {}).get("thread_id")
            return str(thread), message.id
    return None
