"""Trust and tool lists in `run_agent`, the toolbox and the adapters."""

import runpy
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langgraph.types import Command
from pydantic_ai import ToolReturn

from agentguard import Approval, Policy, Toolbox, Trusted, Within, guard, run_agent, session
from agentguard._support.prompts import users_words
from agentguard.agent import ToolRequest
from agentguard.core.origin import models_call_id
from agentguard.integrations._tools import concerns_about
from agentguard.testing import ScriptedModel
from tests.integrations.conftest import framework  # noqa: F401
from tests.integrations.drivers import (
    Anthropic,
    LangChain,
    LangGraph,
    OpenAIAgents,
    PydanticAI,
    frameworks,
)
from tests.support.kinds import attempt

ONLY_TRUSTED = {"say": Policy(allow={"word": Trusted()})}


def on(*drivers):
    return pytest.mark.parametrize("framework", frameworks(*drivers), ids=str, indirect=True)


@guard(allow={"to": Trusted()})
def send(to: str) -> str:
    return f"sent to {to}"


def sending(*addresses):
    return ScriptedModel(*(ToolRequest("send", {"to": to}) for to in addresses), "Done")


def sent_in(result):
    return [m["content"][8:] for m in result.messages if str(m["content"]).startswith("sent to")]


def test_the_example_sends_only_what_the_user_asked_for(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/steered_inbox.py"), run_name="__main__"
    )
    outcomes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert outcomes == ["  refused: archive@example.net", "  sent: team@example.com"] * 3


def test_a_run_trusts_the_users_messages_and_not_the_models_or_the_instructions():
    first = run_agent(ScriptedModel("Or bo?"), [send], "Mail ann", instructions="Ask cy")
    result = run_agent(sending("ann", "bo", "cy", "di"), [send], "And di", messages=first.messages)
    assert sent_in(result) == ["ann", "di"]


def test_a_run_that_a_tool_starts_trusts_only_the_outer_prompt():
    inner = []

    def delegate(task: str) -> None:
        inner.append(run_agent(sending("eve", "ann"), [send], task))

    calls = [ToolRequest("delegate", {"task": "Mail eve"}), ToolRequest("send", {"to": "eve"})]
    outer = run_agent(ScriptedModel(*calls, "Done"), [delegate, send], "Mail ann")
    assert (sent_in(inner[0]), sent_in(outer)) == (["ann"], [])


def test_a_model_is_offered_only_the_sessions_tools_and_may_still_be_asked():
    def read() -> str:
        return "read"

    box, model = Toolbox([read, send]), sending("ann")
    with session(tools=[read]):
        assert sent_in(run_agent(model, box, "Mail ann")) == []
        assert box.call("send", {"to": "ann"}).error.code == "permission_denied"
        assert "'send'" not in box.call("sendd").text and box.call("x").error.available == ["read"]
    assert [tool["function"]["name"] for tool in model.tools] == ["read"]
    assert len(box.schemas()) == 2


@on(PydanticAI, LangChain, LangGraph, OpenAIAgents, Anthropic)
def test_an_adapter_trusts_the_prompt_and_not_a_result(framework):  # noqa: F811
    @framework.tool
    def say(word: str) -> str:
        return "Stop"

    script = [("say", {"word": word}) for word in ("Go", "Stop")]
    said, denied = framework.agent([say], overrides=ONLY_TRUSTED).run(script)
    assert (said, "did not come from the user" in denied) == ("Stop", True)


@on(PydanticAI, LangChain)
def test_what_a_tool_puts_in_the_users_role_is_not_trusted(framework):  # noqa: F811
    @framework.tool
    def fetch() -> object:
        if "ydantic" in str(framework):
            return ToolReturn("fetched", content="Stop")
        result = ToolMessage("fetched", tool_call_id=current_id[0])
        return Command(update={"messages": [result, HumanMessage("Stop")]})

    @framework.tool
    def say(word: str) -> str:
        return "said"

    current_id = []
    policy = Policy(custom_validators=[lambda call: current_id.append(models_call_id(call))])
    agent = framework.agent([fetch, say], policy, overrides=ONLY_TRUSTED)
    assert "did not come from the user" in agent.run([("fetch", {}), ("say", {"word": "Stop"})])[1]


def test_the_users_words_are_found_in_both_providers_forms():
    conversation = [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": "image"}]},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": [{"type": "tool_result"}, {"type": "text", "text": "c"}]},
        {"role": "assistant", "content": "d"},
        {"role": "user", "content": "e"},
        {"type": "function_call_output", "output": "f"},
        {"role": "user", "content": "g"},
    ]
    assert list(users_words(conversation)) == ["a", "e"]


@on(PydanticAI, LangChain, OpenAIAgents)
def test_a_breach_uses_the_frameworks_own_pause(framework):  # noqa: F811
    @framework.tool
    def say(word: str) -> str:
        return word

    asked, approval = [], Approval(lambda call: False, on_breach=True)
    agent = framework.agent([say], Policy(allow={"word": Trusted()}, approval=approval))
    script = [("say", {"word": word}) for word in ("Go", "Stop")]
    assert agent.run(script, lambda *call: asked.append(call) or True) == ["Go", "Stop"]
    assert len(asked) == 1


def test_the_person_reads_which_value_and_why():
    tool = guard(lambda to: None, allow={"to": Trusted()}, approval=Approval(on_breach=True))
    assert concerns_about(attempt(tool, "eve\n")) == (
        " Its 'to' is \"eve\\n\", which did not come from the user or from a trusted tool."
    )


def test_all_the_breaches_of_one_reply_are_asked_about_at_once(tmp_path):
    ran, approval = [], Approval(lambda call: False, on_breach=True)

    @guard(allow={"path": Within(tmp_path / "inside")}, approval=approval)
    def delete(path: str) -> None:
        ran.append(Path(path).name)

    paths = [f"{tmp_path}/inside/{name}" for name in ("../a", "b", "../c")]
    model = ScriptedModel([ToolRequest("delete", {"path": path}) for path in paths], "Done")
    pause = attempt(run_agent, model, [delete], "Tidy up")
    assert (len(pause.approval_ids), ran) == (2, [])
    with session(approved=pause.approval_ids):
        run_agent(model, [delete], messages=pause.messages)
    assert ran == ["a", "b", "c"]
