import asyncio
import json
from typing import Literal

import pytest
from pydantic import BaseModel

from agentguard import (
    ApprovalRequired,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    ModelRetry,
    TokenUsage,
    UnexpectedModelBehavior,
    arun_agent,
    current_call,
    guard,
    run_agent,
    session,
)
from agentguard.agent import ModelReply, ToolRequest
from agentguard.testing.models import FunctionModel, ScriptedModel
from tests.support.http import StatusError


def add(a: int, b: int = 1) -> int:
    return a + b


def counting_on():
    return FunctionModel(lambda messages, tools: ToolRequest("add", {"a": len(messages)}))


class Ticket(BaseModel):
    order: str | None
    count: int = 1


def roles(messages):
    return [message["role"] for message in messages]


def test_a_run_calls_tools_until_the_model_answers(run):
    calls = [ToolRequest("add", {"a": 1}), ToolRequest("add", '{"a": ')]
    model = ScriptedModel(calls, "It is 2", cost=0.25)
    result = run(model, [add], "Go")
    assert result.output == "It is 2"
    assert roles(result.messages) == ["system", "user", "assistant", "tool", "tool", "assistant"]
    asked, *answers = result.messages[2:5]
    assert [c["id"] for c in asked["tool_calls"]] == [m["tool_call_id"] for m in answers]
    assert [message["is_error"] for message in answers] == [False, True]
    assert (result.usage.requests, result.usage.tool_calls, result.usage.cost) == (2, 1, 0.5)
    assert json.loads(json.dumps(result.messages)) == result.messages


def test_an_async_model_serves_either_kind_of_run(run):
    async def model(messages, tools):
        await asyncio.sleep(0)
        return messages[0]["content"]

    result = run(model, None, "Go")
    assert "answer at once" in result.output
    assert result.usage.requests == 1


def test_a_conversation_goes_on_from_its_messages(run):
    model = ScriptedModel("One", "Two")
    first = run(model, [], "Count", instructions="Be brief.")
    second = run(model, [], "Count", messages=first.messages)
    said = [message["content"] for message in second.messages]
    assert said == ["Be brief.", "Count", "One", "Count", "Two"]
    assert len(first.messages) == 3


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_a_run_makes_at_most_steps_times_one_plus_retries_requests(run, retries, caplog):
    def stall(messages, tools):
        is_last_chance = len(model.requests) % (retries + 1) == 0
        return ToolRequest("add", {"a": len(messages)}) if is_last_chance else ""

    model = FunctionModel(stall)
    with pytest.raises(UnexpectedModelBehavior, match="max_steps=3") as caught:
        run(model, [add], "Go", max_steps=3, max_retries_per_step=retries)
    assert len(model.requests) == 3 * (1 + retries)
    assert roles(caught.value.messages).count("tool") == 3
    assert "run_gave_up" in caplog.text


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        (" \n", "empty"),
        (ModelReply("The answer i", cut_off=True), "cut off"),
        (ModelReply("?", problem="Use the format."), "Use the format."),
    ],
)
def test_an_unusable_reply_is_retried_with_feedback_within_the_allowance(run, reply, feedback):
    model = ScriptedModel(reply, "Done")
    assert run(model, [], "Go").output == "Done"
    assert feedback in model.requests[1][-1]["content"]
    with pytest.raises(UnexpectedModelBehavior, match="max_retries_per_step=1"):
        run(ScriptedModel(reply, reply), [], "Go")


@pytest.mark.parametrize(
    ("output_type", "text", "output"),
    [
        (Ticket, '{"order": "A", "count": "2"}', Ticket(order="A", count=2)),
        (Ticket, "```json\n{'order': None}\n```", Ticket(order=None)),
        (Ticket, 'Here it is: {"order": "A"}. Bye!', Ticket(order="A")),
        (list[Ticket], '[{"order": "A"}]', [Ticket(order="A")]),
        (Literal["yes", "no"], "Yes", "yes"),
        (Literal["1", "2"], "1", "1"),
        (int, "42", 42),
        (int | None, "null", None),
        (bool, "False", False),
    ],
)
def test_the_answer_is_read_as_the_output_type(run, output_type, text, output):
    assert run(ScriptedModel(text), [], "Go", output_type=output_type).output == output


def test_an_answer_of_the_wrong_shape_is_sent_back_with_its_problems(run):
    model = ScriptedModel("No idea", '{"count": "x"}', '{"order": "A"}')
    result = run(model, [], "Go", output_type=Ticket, max_retries_per_step=2)
    assert result.output == Ticket(order="A")
    assert '"required": ["order"]' in model.requests[0][0]["content"]
    assert "not one complete JSON value" in model.requests[1][-1]["content"]
    assert all(f"'{name}'" in model.requests[2][-1]["content"] for name in ("order", "count"))


def test_validators_of_both_kinds_see_deps_and_retry_and_share_the_allowance(run):
    seen = []

    def note(call, text):
        seen.append((call.deps, call.retry))

    async def known(call, text):
        await asyncio.sleep(0)
        if text not in call.deps:
            raise ModelRetry(f"There is no order {text}")

    options = {"output_validators": [note, known], "deps": ["A"]}
    model = ScriptedModel("B", "A")
    assert run(model, [], "Go", **options).output == "A"
    assert seen == [(["A"], 0), (["A"], 1)]
    assert "There is no order B" in model.requests[1][-1]["content"]
    with pytest.raises(UnexpectedModelBehavior) as caught:
        run(ScriptedModel("", "B"), [], "Go", **options)
    assert "order B" not in caught.value.message


@pytest.mark.parametrize(
    ("limit", "requests"),
    [({"max_requests": 2}, 2), ({"max_tool_calls": 2}, 3), ({"max_output_tokens": 20}, 2)],
)
def test_a_limit_ends_the_run(run, limit, requests):
    def step(messages, tools):
        call = ToolRequest("add", {"a": len(messages)})
        return ModelReply(tool_calls=[call], usage=TokenUsage(100, 10))

    model = FunctionModel(step)
    with session(budget=Budget(**limit)) as outer, pytest.raises(BudgetExceededError) as caught:
        run(model, [add], "Go")
    assert f"max_{caught.value.resource}" in limit
    assert len(model.requests) == outer.usage.requests == requests
    assert outer.usage.total_tokens == 110 * requests
    assert roles(caught.value.messages)[-1] == "tool"


def test_a_run_can_have_a_budget_of_its_own(run):
    model = counting_on()
    with pytest.raises(BudgetExceededError):
        run(model, [add], "Go", budget=Budget(max_requests=3))
    assert len(model.requests) == 3


def test_a_tools_own_spent_budget_is_only_an_observation(run):
    model = ScriptedModel(ToolRequest("add", {"a": 1}), "Sorry")
    assert run(model, [guard(add, budget=Budget(max_tool_calls=0))], "Go").output == "Sorry"


def test_an_inner_runs_spent_budget_does_not_end_the_outer_run(run):
    def research():
        return run_agent(counting_on(), [add], "Go", budget=Budget(max_requests=1))

    model = ScriptedModel(ToolRequest("research"), "Sorry")
    result = run(model, [research], "Go", budget=Budget(max_requests=9))
    assert (result.output, result.usage.requests) == ("Sorry", 3)


async def test_runs_join_the_session_around_them_and_each_knows_its_own_usage():
    sent = []

    @guard(at_most_once=True)
    def email():
        sent.append((current_call().session.owner.id, current_call().deps))

    with session("chat", deps="db") as outer:
        models = [ScriptedModel(ToolRequest("email"), "Sent") for _ in range(3)]
        results = await asyncio.gather(*(arun_agent(model, [email], "Go") for model in models))
    assert sent == [("chat", "db")]
    assert [result.usage.requests for result in results] == [2, 2, 2]
    assert outer.usage.requests == 6


class Paused:
    def __init__(self, run):
        self.done = []

        @guard(approval=True)
        def refund(order: str):
            self.done.append(order)

        def email():
            self.done.append("email")

        calls = [ToolRequest("email"), ToolRequest("refund", {"order": "A"})]
        self.model, self.tools = ScriptedModel(calls, "Done"), [refund, email]
        with pytest.raises(ApprovalRequired) as caught:
            run(self.model, self.tools, "Refund A")
        self.error = caught.value


@pytest.mark.parametrize("prompt", [None, "Refund A"])
def test_a_paused_run_resumes_from_json_without_repeating_finished_calls(run, prompt):
    paused = Paused(run)
    assert paused.done == ["email"]
    messages = json.loads(json.dumps(paused.error.messages))
    with session(approved=paused.error.approval_ids):
        result = run(paused.model, paused.tools, prompt, messages=messages)
    assert (result.output, paused.done) == ("Done", ["email", "A"])
    assert roles(result.messages) == ["system", "user", "assistant", "tool", "tool", "assistant"]


def test_a_denied_call_is_reported_to_the_model(run):
    paused = Paused(run)
    paused.error.deny(paused.error.approval_id)
    run(paused.model, paused.tools, messages=paused.error.messages)
    assert "denied" in paused.model.requests[1][-1]["content"]
    assert paused.done == ["email"]


def test_a_failed_model_call_keeps_the_messages_so_that_the_run_can_resume(run):
    model = ScriptedModel(ToolRequest("add", {"a": 1}), StatusError(503), "Done")
    with pytest.raises(StatusError) as caught:
        run(model, [add], "Go")
    result = run(model, [add], messages=caught.value.messages)
    assert (result.output, result.usage.tool_calls) == ("Done", 0)


def test_each_attempt_of_a_guarded_model_and_its_fallback_counts_once(run, clock):
    first, second = ScriptedModel(StatusError(429), StatusError(500)), ScriptedModel("Done")
    result = run(guard(first, max_retries=1, fallback=second, cost=0.5), [], "Go")
    usage = result.usage
    assert (result.output, usage.requests, usage.tool_calls, usage.cost) == ("Done", 3, 0, 1)


def test_a_model_that_uses_tokens_is_not_free_under_a_cost_limit(run):
    def model(messages, tools):
        return ModelReply("Hi", usage=TokenUsage(5, 5))

    with pytest.raises(ConfigurationError, match="no price"):
        run(model, [], "Go", budget=Budget(max_cost=1))
    assert run(guard(model, cost=0), [], "Go", budget=Budget(max_cost=1)).usage.total_tokens == 10


@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 0},
        {"max_step": 3},
        {"max_retries_per_step": -1},
        {"output_type": asyncio.Lock},
        {"output_validators": [lambda value: None]},
        {"messages": ["Hello"]},
        {"prompt": ""},
        {"model": lambda prompt: "Hi"},
        {"model": lambda messages, tools: 42},
    ],
)
def test_mistakes_in_setting_up_are_reported(run, options):
    with pytest.raises(ConfigurationError):
        run(**{"model": ScriptedModel("Hi"), "tools": [], "prompt": "Go", **options})
