"""A guarded function under each framework's own decorator, with no adapter."""

from typing import Annotated, Literal

import agents
import anthropic.tools
import langgraph.errors
import pydantic_ai
import pytest
from agents.tool_context import ToolContext
from langchain_core.callbacks import Callbacks
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.types import Command
from mcp.server.mcpserver import Context, Resolve
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.server.mcpserver.tools import Tool as MCPTool
from mcp.shared.exceptions import MCPError, UrlElicitationRequiredError
from mcp_types import InputRequiredResult
from pydantic import BaseModel, Field
from pydantic_ai import exceptions
from pydantic_ai.messages import ToolReturnPart

from agentguard import (
    Budget,
    Cache,
    CircuitBreaker,
    CircuitState,
    ConcurrencyLimiter,
    ConfigurationError,
    Retry,
    current_call,
    guard,
)
from tests.integrations.drivers import as_async


class Address(BaseModel):
    city: str


def whoever() -> str:
    return "someone"


def with_context(hint):
    def ship(
        context,
        to: "Address",
        speed: Literal["slow", "fast"] = "slow",
        boxes: Annotated[int, Field(gt=0)] = 1,
    ) -> dict:
        """Ship an order.

        Args:
            to: Where it goes.
            speed: How fast.
        """
        return {"context": context, "inputs": current_call().inputs}

    ship.__annotations__["context"] = hint
    return ship


def in_pydantic_ai(function):
    made = pydantic_ai.Tool(function).tool_def
    return made.name, made.description, made.parameters_json_schema


def in_agents(function):
    made = agents.function_tool(function)
    return made.name, made.description, made.params_json_schema


def in_langchain(function):
    return convert_to_openai_tool(tool(function))


def in_mcp(function):
    made = MCPTool.from_function(function)
    return made.name, made.description, made.parameters, made.output_schema, made.is_async


INJECTED = [
    (in_pydantic_ai, pydantic_ai.RunContext[int]),
    (in_agents, agents.RunContextWrapper[int]),
    (in_agents, ToolContext),
    (in_langchain, ToolRuntime),
    (in_langchain, RunnableConfig),
    (in_langchain, Annotated[dict, InjectedState]),
    (in_langchain, Annotated[str, InjectedState("user")]),
    (in_langchain, Annotated[object, InjectedStore()]),
    (in_langchain, Annotated[str, InjectedToolCallId]),
    (in_mcp, Context),
    (in_mcp, Context | None),
    (in_mcp, Annotated[str, Resolve(whoever)]),
]


@pytest.mark.parametrize("as_kind", [lambda function: function, as_async], ids=["sync", "async"])
@pytest.mark.parametrize(("describe", "hint"), INJECTED)
def test_the_schema_is_that_of_the_unguarded_function(describe, hint, as_kind):
    function = as_kind(with_context(hint))
    described = describe(guard(function, timeout=5, max_retries=1))
    assert described == describe(function)
    assert "'context'" not in str(described) and "boxes" in str(described)


def test_the_schema_is_that_of_the_unguarded_function_for_anthropic():
    function = with_context(str)
    assert anthropic.beta_tool(guard(function)).to_dict() == anthropic.beta_tool(function).to_dict()
    twin, decorate = as_async(function), anthropic.beta_async_tool
    assert decorate(guard(twin)).to_dict() == decorate(twin).to_dict()


@pytest.mark.parametrize("hint", [*(hint for _, hint in INJECTED), Callbacks])
def test_injected_context_is_passed_on_unchecked_and_unseen(hint):
    context = object()
    result = guard(with_context(hint))(context, '{"city": "Oslo"}')
    assert result["context"] is context
    assert result["inputs"] == {"to": Address(city="Oslo"), "speed": "slow", "boxes": 1}
    with pytest.raises(ConfigurationError, match="key="):
        guard(with_context(hint), cache=Cache(60))


PART = ToolReturnPart("tool", "text")
PAUSES = [
    exceptions.ApprovalRequired(),
    langgraph.errors.GraphInterrupt(),
    UrlElicitationRequiredError([]),
]
CONTROL_FLOW = [
    *PAUSES,
    exceptions.ModelRetry("again"),
    exceptions.ToolFailed("no"),
    exceptions.CallDeferred(),
    exceptions.SkipToolExecution(1),
    exceptions.SkipToolValidation({}),
    exceptions.ToolRetryError(PART),
    exceptions.ToolFailedError(PART),
    exceptions.UsageLimitExceeded("spent"),
    exceptions.RunTimedOut("late"),
    langgraph.errors.ParentCommand(Command()),
    langgraph.errors.GraphDrained(),
    ToolException("no"),
    ToolError("no"),
    anthropic.tools.ToolError("no"),
    agents.MaxTurnsExceeded("enough"),
    agents.UserError("wrong"),
    *(
        cls.__new__(cls)
        for cls in (
            exceptions.SkipModelRequest,
            exceptions.RetryModelRequest,
            agents.InputGuardrailTripwireTriggered,
            agents.OutputGuardrailTripwireTriggered,
            agents.ToolInputGuardrailTripwireTriggered,
            agents.ToolOutputGuardrailTripwireTriggered,
            agents.exceptions.MCPToolCancellationError,
        )
    ),
]


def raising(error, runs, **options):
    @guard(**options)
    def act():
        runs.append(1)
        raise error

    return act


@pytest.mark.parametrize("error", CONTROL_FLOW, ids=lambda error: type(error).__name__)
def test_control_flow_passes_every_layer_and_releases_what_was_held(error):
    runs, breaker = [], CircuitBreaker(failure_threshold=1)
    act = raising(
        error,
        runs,
        retry=Retry(2, initial_delay=0.001),
        idempotent=True,
        timeout=60,
        fallback=lambda: "fallback",
        circuit_breaker=breaker,
        concurrency_limit=ConcurrencyLimiter(1),
        budget=Budget(max_tool_calls=2),
    )
    for _ in range(2):
        with pytest.raises(type(error)) as caught:
            act()
        assert caught.value is error
    assert (len(runs), breaker.state) == (2, CircuitState.CLOSED)


@pytest.mark.parametrize("pause", PAUSES, ids=lambda error: type(error).__name__)
def test_a_pause_frees_the_key_of_an_at_most_once_tool(pause):
    runs = []
    act = raising(pause, runs, at_most_once=True)
    for _ in range(2):
        with pytest.raises(type(pause)):
            act()
    assert len(runs) == 2


@pytest.mark.parametrize(
    "error",
    [MCPError(-32000, "down"), UnexpectedToolError("Error executing tool inner")],
    ids=lambda error: type(error).__name__,
)
def test_a_real_failure_in_a_frameworks_clothes_is_still_a_failure(error):
    breaker = CircuitBreaker(failure_threshold=1)
    with pytest.raises(type(error)):
        raising(error, [], circuit_breaker=breaker)()
    assert breaker.state is CircuitState.OPEN


@pytest.mark.parametrize("value", [Command(goto="end"), InputRequiredResult(request_state="s")])
def test_a_value_that_steers_the_run_is_neither_cached_nor_checked(value):
    runs = []

    @guard(cache=Cache(60), validate_output=True, output_validators=[lambda call, value: False])
    def steer() -> int:
        runs.append(1)
        return value

    assert steer() is value and steer() is value
    assert len(runs) == 2
