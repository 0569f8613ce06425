"""Runs on the real SDK clients that must not be refused, or charged, for nothing."""

import anthropic

from agentguard import Budget, run_agent
from agentguard.agent import anthropic_model, openai_model, text_model
from agentguard.testing import HTTPFault, ScriptedModel, inject_faults
from tests.support.llm_server import LLMServer, Reply


def fetch(type: str, id: str = "") -> str:
    return "found"


def test_arguments_that_look_like_media_are_priced_as_text():
    with LLMServer(Reply(calls=[("fetch", {"type": "document", "id": "42"})]), "done") as server:
        model = anthropic_model(server.anthropic(), "claude-haiku-4-5")
        assert run_agent(model, [fetch], "x", budget=Budget(max_cost=0.1)).output == "done"


def test_a_large_output_cap_is_sent():
    with LLMServer("done") as server:
        client = server.anthropic().with_options(timeout=anthropic.DEFAULT_TIMEOUT)
        model = anthropic_model(client, "claude-haiku-4-5", max_output_tokens=32_000)
        assert run_agent(model, [], "x").output == "done"


def test_faults_can_be_injected_beneath_an_adapters_retries(clock):
    with LLMServer("done") as server:
        model = openai_model(server.openai(), "gpt-4o", max_retries=1)
        with inject_faults(model, HTTPFault(429)):
            assert run_agent(model, [], "x").usage.requests == 2
    assert len(server.requests) == 1


def test_prose_around_an_action_does_not_hide_it():
    script = ScriptedModel(
        "Thought: before my Final Answer: look.\n"
        'Action: fetch\nAction Input: {"type": "a"}\n\nI wait.',
        "Final Answer: done",
    )
    result = run_agent(text_model(script), [fetch], "x")
    assert (result.output, result.usage.tool_calls) == ("done", 1)
