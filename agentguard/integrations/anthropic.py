"""Anthropic: `GuardedClient(client, policy).tool_runner(...)`."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from anthropic import Anthropic, APIRequest, AsyncAnthropic, Middleware
from anthropic.lib.tools import (
    BetaAsyncBuiltinFunctionTool,
    BetaAsyncFunctionTool,
    BetaBuiltinFunctionTool,
    BetaFunctionTool,
)
from anthropic.tools import ToolError

from agentguard import (
    ApprovalRequired,
    LLMCost,
    ModelMeter,
    Policy,
    feedback_for,
    model_session,
    result_content,
    trust_prompt,
    with_cautions,
)
from agentguard.integrations._bridge import awaited, finish
from agentguard.integrations._tools import (
    Overrides,
    ToolGuards,
    call_tool,
    for_the_program,
    takes_fixed_names,
)

__all__ = ["GuardedClient"]

_FUNCTION_TOOLS = (BetaFunctionTool, BetaAsyncFunctionTool)
_RUNNABLE = (*_FUNCTION_TOOLS, BetaBuiltinFunctionTool, BetaAsyncBuiltinFunctionTool)
_RESULT_BLOCKS = ("text", "image", "document", "search_result", "tool_reference")


class GuardedClient:
    """Starts tool runners whose tools are guarded and whose requests are charged to the session.

    Keep it for as long as the client, since the state of the tools' layers lives here.

    Args:
        client: A sync or an async client.
        policy: Applies to every tool. A tool's own `guard` wins.
        overrides: A `Policy` by tool name, laid over `policy`.
        model_cost: Prices the requests. The default knows Anthropic's models.

    Raises:
        ConfigurationError: An argument is of the wrong kind.
    """

    def __init__(
        self,
        client: Anthropic | AsyncAnthropic,
        policy: Policy | None = None,
        *,
        overrides: Overrides | None = None,
        model_cost: LLMCost | None = None,
    ) -> None:
        self._client = client
        self._guards = ToolGuards(policy, overrides)
        self._meter = ModelMeter(model_cost)

    def tool_runner(
        self,
        *,
        tools: Iterable[Any],
        on_approval_required: Callable[[ApprovalRequired], Any] | None = None,
        **params: Any,
    ) -> Any:
        """Return the SDK's own runner, as `client.beta.messages.tool_runner` does.

        Args:
            tools: As for the SDK, and so are `params`.
            on_approval_required: Gets each request for approval, with its `approval_id`. The
                runner cannot pause, so the model is told that the call awaits approval.

        Raises:
            ConfigurationError: The policy does not fit a tool.
        """
        run = _Run(self._guards, self._meter, on_approval_required)
        if "messages" in params:
            run.prompt = list(params["messages"])
            params["messages"] = run.prompt[:]
        tools = [run.guard(tool) for tool in tools]
        names = [tool.name for tool in tools if isinstance(tool, _RUNNABLE)]
        self._guards.check_overrides(names, are_all=False)
        if ModelMeter.is_spending_limited():
            # A request on a server's thread hides its size, and would reserve a context window.
            params.setdefault("thread", False)
        runner = self._client.with_middleware(run).beta.messages.tool_runner(tools=tools, **params)
        add_tools = runner.add_tools
        runner.add_tools = lambda *more: add_tools(*map(run.guard, more))
        return runner


class _Run(Middleware):
    """One runner's tools and requests."""

    def __init__(
        self,
        guards: ToolGuards,
        meter: ModelMeter,
        on_approval_required: Callable[[ApprovalRequired], Any] | None,
    ) -> None:
        self.prompt: list[Any] = []
        self._guards = guards
        self._meter = meter
        self._on_approval_required = on_approval_required
        # The runner turns every exception of a tool into text, so this waits for the next request.
        self._ending: BaseException | None = None

    def guard(self, tool: Any) -> Any:
        if not isinstance(tool, _RUNNABLE):
            return tool
        source = tool.func if isinstance(tool, _FUNCTION_TOOLS) else tool
        guarded = self._guards.once(tool.name, source, lambda: _guarded(self._guards, tool))
        call = functools.partial(self._call_tool, tool, *guarded)
        twin = copy.copy(tool)
        is_async = inspect.iscoroutinefunction(tool.call)
        vars(twin)["call"] = call if is_async else lambda input: finish(call(input))
        return twin

    def handle(self, request: APIRequest, call_next: Any) -> Any:
        return finish(self._request(request, call_next, _send))

    async def handle_async(self, request: APIRequest, call_next: Any) -> Any:
        return await self._request(request, call_next, _send_async)

    async def _call_tool(
        self, tool: Any, function: Callable[..., Any], invoke: Callable[[Any], Any], input: Any
    ) -> Any:
        cautions: list[str] = []
        try:
            if schema := getattr(tool, "input_schema", None):
                input = self._guards.repair(
                    tool.name, schema, input, drops_unknown=takes_fixed_names(function)
                )
            with self._guards.scope(self):
                trust_prompt(self.prompt)
                value = await call_tool(function, lambda: invoke(input), None, cautions)
            return _content(value, cautions)
        except ToolError:
            raise
        except Exception as error:
            self._ending = self._ending or for_the_program(error)
            if isinstance(error, ApprovalRequired) and self._on_approval_required:
                await awaited(self._on_approval_required(error))
            raise ToolError(with_cautions(feedback_for(error), cautions)) from error

    async def _request(self, request: APIRequest, call_next: Any, send: Callable[..., Any]) -> Any:
        if self._ending is not None:
            raise self._ending
        body: Any = request.json
        if not request.path.endswith("/messages") or model_session() is None:
            return await awaited(call_next(request))
        exchange = _Exchange(lambda: call_next(request))
        try:
            parsed = await awaited(self._meter.guarded(send)(exchange, **body))
        except _Rejected:
            return exchange.response
        # A stream is settled as it is read, so the SDK must read it through the guard's stand-in.
        kept = exchange.response._parsed_by_type
        kept.update(dict.fromkeys(kept, parsed))
        return exchange.response


class _Exchange:
    def __init__(self, start: Callable[[], Any]) -> None:
        self._start = start
        self.response: Any = None

    async def parsed(self) -> Any:
        self.response = await awaited(self._start())
        if self.response.http_response.is_error:
            raise _Rejected(self.response.status_code)
        return await awaited(self.response.parse())


class _Rejected(Exception):
    """Shows the guard a response's status. The SDK then raises its own error, or retries."""

    def __init__(self, status_code: int) -> None:
        super().__init__(f"HTTP {status_code}")
        self.status_code = status_code


def _send(exchange: _Exchange, /, **body: Any) -> Any:
    return finish(exchange.parsed())


async def _send_async(exchange: _Exchange, /, **body: Any) -> Any:
    return await exchange.parsed()


def _guarded(guards: ToolGuards, tool: Any) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """Return the guarded function, and a function that calls it with the model's input."""
    if isinstance(tool, _FUNCTION_TOOLS):
        function = guards.guard(tool.name, tool.func)
        return function, type(tool)(function, name=tool.name, input_schema=tool.input_schema).call

    def built_in(**input: Any) -> Any:
        return tool.call(input)

    async def built_in_async(**input: Any) -> Any:
        return await tool.call(input)

    is_async = isinstance(tool, BetaAsyncBuiltinFunctionTool)
    function = guards.guard(tool.name, built_in_async if is_async else built_in)
    return function, lambda input: function(**input)


def _content(value: Any, cautions: list[str]) -> Any:
    """The runner takes only text or blocks: of a dict it would send just the keys."""
    if value is None and not cautions:
        return value
    if isinstance(value, Iterator | list | tuple):
        value = list(value)
        if value and all(isinstance(b, Mapping) and b.get("type") in _RESULT_BLOCKS for b in value):
            return [*value, *({"type": "text", "text": line} for line in cautions)]
    return result_content(value, cautions)
