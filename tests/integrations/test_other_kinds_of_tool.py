"""Third-party tools, injected context, and what only one framework has."""

import asyncio
import json
from typing import Annotated
from unittest.mock import Mock

import agents
import agents.mcp
import pydantic_ai
import pytest
from anthropic import beta_tool
from anthropic.lib.tools import BetaBuiltinFunctionTool
from anthropic.tools import ToolError
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, Tool, ToolException
from langgraph.prebuilt import InjectedState
from langgraph.types import Command, interrupt
from pydantic_ai.durable_exec import BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.toolsets import ExternalToolset, FunctionToolset

from agentguard import (
    Approval,
    Cache,
    CircuitBreaker,
    ConfigurationError,
    Policy,
    RateLimiter,
    Retry,
    guard,
    session,
)
from agentguard.integrations.anthropic import GuardedClient
from agentguard.integrations.openai_agents import guard_agent, guard_run_config
from agentguard.integrations.pydantic_ai import GuardCapability
from tests.integrations.drivers import (
    Anthropic,
    LangChain,
    LangGraph,
    OpenAIAgents,
    PydanticAI,
    frameworks,
)
from tests.integrations.test_mcp import STDIO_SERVER
from tests.support.llm_server import Reply

RETRY = Policy(retry=Retry(1, initial_delay=0.001))
ONCE_AN_HOUR = {"calls_per_hour": 1}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
CALL = ("double", {"n": "2"})


def on(*drivers):
    return pytest.mark.parametrize("framework", frameworks(*drivers), ids=str, indirect=True)


def flaky_double():
    outages = [ConnectionError()]

    def double(n: int) -> str:
        if outages:
            raise outages.pop()
        return str(2 * n)

    return double


def opaque_toolset(function):
    class Remote(ExternalToolset):
        async def get_tools(self, ctx):
            tools = await super().get_tools(ctx)
            tools["double"].tool_def.kind = "function"
            return tools

        async def call_tool(self, name, tool_args, ctx, tool):
            return function(**tool_args)

    return Remote([pydantic_ai.ToolDefinition(name="double", parameters_json_schema=SCHEMA)])


def third_party_agent(framework, function, policy):
    """An agent whose tool is of the kind that a framework's other packages make."""
    if framework.driver is PydanticAI:
        driver = framework.agent([], policy)
        framework.closing.enter_context(driver.agent.override(toolsets=[opaque_toolset(function)]))
        return driver

    class Subclassed(BaseTool):
        def _run(self, n: int, run_manager=None):
            return function(n)

    async def invoke(context, text):
        return function(**json.loads(text))

    if framework.driver is OpenAIAgents:
        return framework.agent([agents.FunctionTool("double", "", SCHEMA, invoke)], policy)
    return framework.agent([Subclassed(name="double", description="", args_schema=SCHEMA)], policy)


@on(PydanticAI, LangChain, LangGraph, OpenAIAgents)
def test_a_third_party_tool_is_repaired_retried_and_approved(framework):
    asked = []
    agent = third_party_agent(framework, flaky_double(), RETRY.replace(approval=True))
    assert agent.run([CALL], lambda name, arguments: not asked.append(arguments)) == ["4"]
    assert [list(arguments) for arguments in asked] == [["n"]]


@on(PydanticAI, LangChain, OpenAIAgents)
def test_a_third_party_tool_that_sees_the_runs_context_needs_a_cache_key(framework):
    with pytest.raises(ConfigurationError, match="needs key="):
        third_party_agent(framework, flaky_double(), Policy(cache=Cache(60))).run([CALL])
    runs = []
    policy = Policy(cache=Cache(60, key=lambda call: call.inputs["n"]))
    third_party_agent(framework, lambda n: runs.append(n) or "4", policy).run([CALL, CALL])
    assert runs == [2]


@on(PydanticAI)
def test_a_function_in_a_nested_toolset_is_guarded_once_under_the_name_that_the_model_sees(
    framework,
):
    driver = framework.agent([], overrides={"my_double": RETRY})
    toolset = FunctionToolset([guard(framework.tool(flaky_double()))]).prefixed("my")
    with driver.agent.override(toolsets=[toolset]), session() as run:
        assert driver.run([("my_double", {"n": 2})]) == ["4"]
    assert run.usage.tool_calls == 2


@on(PydanticAI)
def test_a_context_without_a_hint_is_not_shown_to_the_approver(framework):
    shown = []
    approval = Approval(approver=lambda call: not shown.append(call.inputs))
    tool = pydantic_ai.Tool(lambda ctx, n: ctx.tool_name, name="double", takes_ctx=True)
    assert framework.agent([tool], Policy(approval=approval)).run([CALL]) == ["double"]
    assert shown == [{"n": "2"}]


async def test_durable_execution_is_refused_rather_than_left_unguarded():
    class Durable(BaseDurabilityCapability):
        engine_spec = DurabilityEngineSpec(
            engine_name="engine", durable_unit_noun="step", durable_container_noun="workflow"
        )
        in_durable_context = False

        def get_durable_operation_backend(self):
            return Mock()

    agent = pydantic_ai.Agent("test", name="a", capabilities=[GuardCapability(), Durable()])
    with pytest.raises(ConfigurationError, match="durable execution"):
        await agent.run("Go")


@on(LangChain, LangGraph)
def test_injected_state_and_commands_work_beside_an_approval(framework):
    @framework.tool
    def note(
        text: str, state: Annotated[dict, InjectedState], id: Annotated[str, InjectedToolCallId]
    ):
        message = ToolMessage(f"{text} after {state['messages'][0].text}", tool_call_id=id)
        return Command(update={"messages": [message]})

    agent = framework.agent([note], Policy(approval=True))
    turn = [("note", {"text": "a"}), ("note", {"text": "b", "state": {"messages": []}})]
    read = agent.run([turn], lambda name, arguments: list(arguments) == ["text"])
    assert sorted(read) == ["a after Go", "b after Go"]


@on(LangChain, LangGraph)
def test_a_tools_own_interrupt_does_not_repeat_an_approved_call_beside_it(framework):
    ran = []

    def refund() -> str:
        ran.append("refund")
        return "refunded"

    def survey() -> str:
        for _ in range(2):
            interrupt({"action_requests": [{"name": "survey", "args": {}}]})
        return "surveyed"

    tools = [framework.tool(refund), framework.tool(survey)]
    agent = framework.agent(tools, RETRY, overrides={"refund": Policy(approval=True)})
    read = agent.run([[("refund", {}), ("survey", {})]], lambda *_: True)
    assert (sorted(read), ran) == (["refunded", "surveyed"], ["refund"])


@on(LangChain)
def test_langchains_other_kinds_of_tool_and_its_own_feedback_work(framework):
    def refuse():
        raise ToolException("Ask for less")

    tools = [
        Tool("shout", str.upper, "Shout."),
        StructuredTool.from_function(refuse, description="Refuse."),
        StructuredTool(name="double", description="", args_schema=SCHEMA, func=flaky_double()),
    ]
    script = [("shout", {"__arg1": "hi"}), ("refuse", {}), CALL, ("missing", {})]
    *read, unknown = framework.agent(tools, RETRY).run(script)
    assert read == ["HI", "Ask for less", "4"] and "not a valid tool" in unknown


@on(OpenAIAgents)
def test_a_tools_own_error_function_and_approval_rule_are_kept(framework):
    async def is_large(context, arguments, call_id):
        return arguments["n"] > 10

    tool = agents.function_tool(
        flaky_double(), failure_error_function=lambda *_: "My words", needs_approval=is_large
    )
    asked = []
    agent = framework.agent([tool])
    read = agent.run([CALL, CALL, ("double", {"n": "50"})], lambda *call: not asked.append(call))
    assert (read, asked) == (["My words", "4", "100"], [("double", {"n": "50"})])


def test_handoffs_agents_as_tools_and_clones_are_guarded():
    def helper(name):
        script = [[agents.testing.function_call(*CALL, call_id=name)], [message(name)]]
        model = agents.testing.ScriptedModel(script)
        return agents.Agent(name, tools=[agents.function_tool(flaky_double())], model=model)

    message = agents.testing.assistant_message
    driver, consulted, successor = OpenAIAgents(True, [], RETRY), helper("one"), helper("two")
    driver.agent = driver.agent.clone(
        tools=[consulted.as_tool("consult", "")], handoffs=[agents.handoff(successor)]
    )
    driver.run([("consult", {"input": "Go"}), ("transfer_to_two", {})])
    for agent in (consulted, successor):
        assert agent.model.last_call.input[-1]["output"] == "4"
    with pytest.raises(ConfigurationError, match="already guarded"):
        guard_agent(successor)


async def lose_connection(*args, **kwargs):
    raise agents.UserError("Connection lost")


async def test_the_tools_of_an_agents_mcp_server_are_guarded():
    limited = Policy(approval=True, rate_limit=RateLimiter(**ONCE_AN_HOUR))
    breaking = Policy(circuit_breaker=CircuitBreaker(failure_threshold=1))
    driver = OpenAIAgents(True, [], overrides={"echo": limited, "refund": breaking})
    driver.turns = [[("echo", {"text": text})] for text in "ab"]
    async with agents.mcp.MCPServerStdio(STDIO_SERVER, client_session_timeout_seconds=60) as server:
        driver.agent.mcp_servers.append(server)
        result = await agents.Runner.run(driver.agent, "Go")
        for _ in "ab":
            state = result.to_state()
            state.approve(*result.interruptions)
            result = await agents.Runner.run(driver.agent, state)
        server.call_tool = lose_connection
        driver.turns = [[("refund", {"order": "A"})]] * 2
        after_loss = await agents.Runner.run(driver.agent, "Go")
    assert "unavailable after repeated failures" in after_loss.to_input_list()[-2]["output"]
    echoed, advice = (item["output"] for item in result.to_input_list() if "output" in item)
    assert echoed == [{"type": "input_text", "text": "a"}] and "rate limited" in str(advice)


def test_the_run_config_unmasks_a_guards_error_in_an_agent_that_is_not_guarded():
    double = guard(lambda n: "4", name="double", rate_limit=RateLimiter(**ONCE_AN_HOUR))
    tool = agents.function_tool(double, name_override="double", strict_mode=False)
    turns = [[agents.testing.function_call(*CALL, call_id=id)] for id in "ab"]
    model = agents.testing.ScriptedModel([*turns, [agents.testing.assistant_message("Done")]])
    agent = agents.Agent("a", tools=[tool], model=model)
    asyncio.run(agents.Runner.run(agent, "Go", run_config=guard_run_config()))
    assert "'double' is rate limited" in model.last_call.input[-1]["output"]


@on(Anthropic)
def test_the_runner_gets_data_as_json_and_blocks_and_tool_errors_as_they_are(framework):
    blocks = [{"type": "text", "text": "hi"}]
    answers = [{"a": 1}, [1, 2], blocks, ToolError(blocks)]

    @framework.tool
    def look(n: int):
        if isinstance(answers[n], Exception):
            raise answers[n]
        return answers[n]

    read = framework.agent([look]).run([("look", {"n": n}) for n in range(4)])
    assert read == ['{"a":1}', "[1,2]", blocks, blocks]


@pytest.mark.parametrize("framework", frameworks(Anthropic)[:1], ids=str, indirect=True)
def test_a_built_in_tool_of_the_runner_is_guarded(framework):
    double = flaky_double()

    class BuiltIn(BetaBuiltinFunctionTool):
        def to_dict(self):
            return {"type": "memory_20250818", "name": "memory"}

        def call(self, input):
            return double(**input)

    assert framework.agent([BuiltIn()], RETRY).run([("memory", {"n": 2})]) == ["4"]


def test_a_tool_that_is_added_to_a_runner_is_guarded(llm):
    llm.script(Reply(calls=[CALL]), "Done")
    runner = GuardedClient(llm.anthropic(), RETRY).tool_runner(
        model="any", max_tokens=10, messages=[{"role": "user", "content": "Go"}], tools=[]
    )
    runner.add_tools(beta_tool(flaky_double()))
    runner.until_done()
    assert llm.requests[-1]["messages"][-1]["content"][0]["content"] == "4"
