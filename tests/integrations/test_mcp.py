import sys
from pathlib import Path
from typing import Annotated

import pytest
from mcp import Client, StdioServerParameters
from mcp.server.lowlevel import Server
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import CallToolResult, ElicitResult, ListToolsResult, Tool
from pydantic import BaseModel

from agentguard import (
    Budget,
    Cache,
    CircuitBreaker,
    ConfigurationError,
    LoopDetector,
    Policy,
    Retry,
    guard,
    session,
)
from agentguard.integrations.mcp import RemoteToolError, guard_server, remote_toolbox
from tests.support.kinds import Script, attempt

STDIO_SERVER = {"command": sys.executable, "args": [str(Path(__file__).parent / "stdio_server.py")]}
APPROVE = ElicitResult(action="accept", content={"approve": True})


def answering(*answers):
    left = list(answers)

    async def answer(context, params):
        return left.pop(0)

    return answer


def text_of(result):
    return result.content[0].text


def refunding(policy=None, **options):
    server, refunds = guard_server(MCPServer("shop"), policy, **options), []

    @server.tool()
    def refund(order: str) -> int:
        refunds.append(order)
        return len(refunds)

    return server, refunds


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_retry_advice_and_approval_work_over_stdio(mode):
    person = answering(ElicitResult(action="decline"), APPROVE)
    server = StdioServerParameters(**STDIO_SERVER)
    async with Client(server, mode=mode, elicitation_callback=person) as client:
        found, limited = [await client.call_tool("search", {"query": "tea"}) for _ in range(2)]
        denied, approved = [await client.call_tool("refund", {"order": "A"}) for _ in range(2)]
    assert text_of(found) == "found tea"
    assert limited.is_error and "'search' is rate limited" in text_of(limited)
    assert denied.is_error and "approval was denied" in text_of(denied)
    assert approved.structured_content == {"result": 1}


async def test_a_client_that_cannot_ask_its_user_is_told_that_approval_is_awaited():
    server, refunds = refunding(Policy(approval=True))
    async with Client(server) as client:
        assert "awaits approval" in text_of(await client.call_tool("refund", {"order": "A"}))
    assert refunds == []


async def test_an_answer_that_is_sent_again_does_not_run_the_tool_again():
    server, refunds = refunding(Policy(approval=True))
    async with Client(server, elicitation_callback=answering()) as client:

        def send(**resume):
            call = client.session.call_tool
            return call("refund", {"order": "A"}, allow_input_required=True, **resume)

        asked = await send()
        answers = dict.fromkeys(asked.input_requests, APPROVE)
        first, second = [
            await send(input_responses=answers, request_state=asked.request_state) for _ in "12"
        ]
    assert (first.result_type, second.result_type) == ("complete", "input_required")
    assert refunds == ["A"]


class Reason(BaseModel):
    why: str


def ask_why() -> Elicit[Reason]:
    return Elicit("Why?", Reason)


async def test_approval_keeps_the_answers_to_the_tools_own_questions():
    server = guard_server(MCPServer("shop"), Policy(approval=True))

    @server.tool()
    def refund(reason: Annotated[Reason, Resolve(ask_why)]) -> str:
        return reason.why

    person = answering(ElicitResult(action="accept", content={"why": "late"}), APPROVE)
    async with Client(server, elicitation_callback=person) as client:
        assert text_of(await client.call_tool("refund")) == "late"


async def test_each_caller_can_have_a_session_with_a_budget_and_a_loop_history():
    budget, loops = Budget(max_tool_calls=2), LoopDetector()

    def session_of(context):
        return session(context.request_context.meta["user"], budget=budget, loop_detector=loops)

    server, refunds = refunding(session=session_of)
    async with Client(server) as client:
        for user in "aaab":
            await client.call_tool("refund", {"order": user}, meta={"user": user})
    assert refunds == ["a", "a", "b"]


async def test_a_cache_without_a_key_is_refused_for_a_tool_that_sees_the_caller(caplog):
    server = guard_server(MCPServer("shop"), Policy(cache=Cache(60)))

    @server.tool()
    def balance(context: Context) -> str:
        return "private"

    async with Client(server) as client:
        assert text_of(await client.call_tool("balance")) == "Error executing tool balance"
    assert "needs key=" in caplog.text


async def test_the_program_can_call_its_own_server_without_a_client():
    server, refunds = refunding()
    assert text_of(await server.call_tool("refund", {"order": "A"})) == "1"
    assert refunds == ["A"]


def test_a_server_is_not_guarded_twice():
    with pytest.raises(ConfigurationError, match="already guarded"):
        guard_server(refunding()[0])


@pytest.fixture
def remote():
    server = MCPServer("remote")
    server.runs = []

    @server.tool()
    def total(numbers: list[int]) -> int:
        """Add numbers."""
        return sum(numbers)

    @server.tool()
    def broken() -> str:
        server.runs.append(1)
        raise ToolError("the warehouse is closed")

    return server


async def test_remote_tools_keep_their_definitions_and_get_repaired_arguments(remote):
    async with Client(remote) as client:
        box = await remote_toolbox(client)
        [listed, _] = (await client.list_tools()).tools
        assert (await box.acall("total", '{"numbers": "[1, 2]"}')).value == 3
    described = box.schemas("mcp")[0]
    assert (described["description"], described["inputSchema"]) == (
        "Add numbers.",
        listed.input_schema,
    )


async def test_an_is_error_result_is_an_error_that_opens_the_circuit(remote):
    policy = Policy(circuit_breaker=CircuitBreaker(failure_threshold=1))
    async with Client(remote) as client:
        box = await remote_toolbox(client, policy)
        failed, refused = await box.acall("broken"), await box.acall("broken")
    assert not failed.ok and isinstance(failed.error, RemoteToolError)
    assert "the warehouse is closed" in failed.text
    assert (refused.error.code, len(remote.runs)) == ("circuit_open", 1)


@pytest.mark.parametrize(("idempotent", "runs"), [(False, 1), (True, 3)])
async def test_an_is_error_result_is_retried_only_if_that_is_safe(remote, idempotent, runs):
    overrides = {"broken": Policy(idempotent=idempotent)}
    async with Client(remote) as client:
        policy = Policy(retry=Retry(2, initial_delay=0.001))
        await (await remote_toolbox(client, policy, overrides=overrides)).acall("broken")
    assert len(remote.runs) == runs


async def test_an_is_error_result_that_blames_the_call_is_an_answer():
    server, runs = MCPServer("files"), []

    @server.tool()
    def read(path: str) -> str:
        runs.append(path)
        raise ToolError(f"File not found: {path}")

    policy = Policy(circuit_breaker=CircuitBreaker(1), read_only=True, max_retries=2)
    async with Client(server) as client:
        box = await remote_toolbox(client, policy)
        results = [await box.acall("read", {"path": path}) for path in "abc"]
    assert (runs, "File not found: c" in results[-1].text) == ([*"abc"], True)


async def test_a_result_that_breaks_its_output_schema_is_not_asked_for_again():
    runs, schema = [], {"type": "object", "properties": {"id": {"type": "integer"}}}

    async def listing(context, params):
        return ListToolsResult(
            tools=[Tool(name="pay", input_schema={"type": "object"}, output_schema=schema)]
        )

    async def call(context, params):
        runs.append(params.name)
        return CallToolResult(content=[], structured_content={"id": "r-1"})

    async with Client(Server("bank", on_list_tools=listing, on_call_tool=call)) as client:
        seen = await (await remote_toolbox(client, Policy(max_retries=2))).acall("pay")
    assert (seen.ok, runs) == (False, ["pay"])


def test_an_is_error_result_is_not_kept_as_a_success():
    failed = CallToolResult(content=[], is_error=True)
    cached = guard(Script(failed, "fine").body, cache=Cache(60))
    once = guard(Script(failed, "fine").body, at_most_once=True)
    assert (cached(), cached(), once()) == (failed, "fine", failed)
    assert attempt(once).code == "outcome_unknown"


async def test_an_override_for_no_remote_tool_is_refused(remote):
    async with Client(remote) as client:
        with pytest.raises(ConfigurationError, match="'totl'"):
            await remote_toolbox(client, overrides={"totl": Policy(approval=True)})
