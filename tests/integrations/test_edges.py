import agents
import pydantic_ai
import pytest
from mcp import Client
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel
from pydantic_ai.models.test import TestModel

from agentguard import Budget, ConfigurationError, guard, session
from agentguard.integrations.mcp import guard_server, remote_toolbox
from agentguard.integrations.openai_agents import guard_agent, guard_run_config
from agentguard.integrations.pydantic_ai import GuardCapability
from tests.support.llm_server import LLMServer, Reply


async def test_a_handoff_to_a_model_that_cannot_be_charged_is_refused():
    with LLMServer(Reply(calls=[("transfer_to_b", {})]), "hi") as server:
        client = server.openai(is_async=True)
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        model = agents.OpenAIResponsesModel("gpt-4o-mini", client)
        team = agents.Agent("a", model=model, handoffs=[agents.Agent("b", model="gpt-4o")])
        with session(budget=Budget(max_cost=1)), pytest.raises(ConfigurationError, match="of 'b'"):
            await agents.Runner.run(guard_agent(team), "x", run_config=config)


async def test_a_budget_inside_one_tool_is_advice_and_does_not_end_the_run():
    def research() -> str:
        with session(budget=Budget(max_cost=0)):
            return guard(lambda: "found", cost=1)()

    agent = pydantic_ai.Agent(TestModel(), tools=[research], capabilities=[GuardCapability()])
    assert "budget is used up" in (await agent.run("x")).output


async def test_a_remote_tools_error_is_redacted_for_the_model():
    server = MCPServer("db")

    @server.tool()
    def query() -> str:
        raise ToolError("cannot reach postgres://app:hunter2@db/x\n  File '/srv/db.py'")

    async with Client(server) as client:
        seen = await (await remote_toolbox(client)).acall("query", {})
    assert "cannot reach" in seen.text
    assert "hunter2" not in seen.text
    assert "/srv" not in seen.text


class Order(BaseModel):
    id: int
    paid: bool


async def test_a_remote_tools_result_keeps_its_form_and_an_unknown_tool_is_an_error():
    server = MCPServer("shop")

    @server.tool()
    def order() -> Order:
        return Order(id=1, paid=True)

    @server.tool(structured_output=False)
    def note():
        return "plain"

    @server.tool(structured_output=False)
    def photo():
        return Image(data=b"png", format="png")

    async with Client(guard_server(server)) as client:
        box = await remote_toolbox(client)
        values = [(await box.acall(name, {})).value for name in ("order", "note", "photo")]
        assert (await client.call_tool("missing", {})).is_error
    assert values[:2] == [{"id": 1, "paid": True}, "plain"]
    assert values[2][0].type == "image"


def test_an_override_must_be_a_policy():
    with pytest.raises(ConfigurationError, match="must be a Policy"):
        GuardCapability(overrides={"search": {"timeout": 1}})


@pytest.mark.parametrize(
    ("formatter", "text"), [(None, "KeyError"), (lambda failure: "mine", "mine")]
)
async def test_the_run_config_charges_its_own_model_and_words_a_tools_error(formatter, text):
    @agents.function_tool
    def find() -> str:
        raise KeyError("order")

    with LLMServer(Reply(calls=[("find", {})]), "done") as server, session() as run:
        model = agents.OpenAIResponsesModel("gpt-4o", server.openai(is_async=True))
        config = guard_run_config(agents.RunConfig(model=model, tool_error_formatter=formatter))
        await agents.Runner.run(agents.Agent("a", tools=[find]), "x", run_config=config)
    assert run.usage.requests == 2
    assert text in str(server.requests[1])
