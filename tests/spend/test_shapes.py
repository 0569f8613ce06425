"""What is made of providers' own fields, and of shapes that are nobody's."""

import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    ConfigurationError,
    LLMCost,
    ModelRequest,
    guard,
    run_agent,
    session,
)
from agentguard.agent import openai_model
from tests.spend.conftest import HELLO
from tests.spend.test_prompts import reserved

USED = {"prompt_tokens": 1000, "completion_tokens": 0}


def millionths(response, **keywords):
    with session() as run:
        create = guard(lambda **keywords: response, cost=LLMCost())
        create(**{"model": "gpt-4o", "messages": HELLO, "max_tokens": 100, **keywords})
    return pytest.approx(run.usage.cost * 1e6)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cost": 0.004}, 4000),
        ({"cost": 0, "is_byok": False}, 0),
        ({"cost": 0}, 2500),
        ({"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}, 21e3),
        ({"cost": {"total_cost": 0.006}}, 6000),
        ({"cost_in_usd_ticks": 70_000}, 7),
        ({"prompt_cache_hit_tokens": 1000}, 1250),
    ],
)
def test_a_servers_own_fields_set_the_charge(fields, expected):
    assert millionths({"usage": USED | fields}) == expected


def test_the_name_of_a_family_does_not_change_the_price():
    assert millionths({"usage": USED, "model": "gpt-4o"}, model="gpt-4o-mini") == 150


def test_an_advisors_turn_is_charged_at_its_own_price():
    own = {"input_tokens": 100, "output_tokens": 0}
    usage = own | {"iterations": [own, own | {"model": "claude-opus-4-6"}]}
    assert millionths({"usage": usage}, model="claude-haiku-4-5") == 100 + 500


@pytest.mark.parametrize(
    ("model", "expected"), [("gemini-2.5-flash", 35_000 + 3), ("gemini-3-flash-preview", 28_005)]
)
def test_geminis_searches_are_charged_by_prompt_or_by_query(model, expected):
    response = {
        "modelVersion": model,
        "usageMetadata": {"promptTokenCount": 10},
        "candidates": [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}],
    }
    assert millionths(response, model=model) == expected


def test_the_dearest_fallback_model_and_searches_are_reserved():
    cheap = {"model": "openai/gpt-4o-mini"}
    assert reserved(**cheap, extra_body={"models": ["gpt-4o"]}).cost >= reserved().cost
    assert reserved(**cheap, extra_body={"plugins": [{"id": "web"}]}).cost > 0.2
    search = {"model": "gemini-2.5-flash", "config": {"tools": [{"google_search": {}}]}}
    assert reserved(LLMCost(unseen_tokens=0), **search).cost > 0.35


def test_a_cache_write_is_reserved_for_claude_only_if_it_is_asked_for(messages):
    def needs(**keywords):
        with pytest.raises(BudgetExceededError) as refusal:
            guard(messages.create, cost=LLMCost(), budget=Budget(max_cost_per_call=0))(
                **messages.keywords(system="x" * 100_000, **keywords)
            )
        return refusal.value.spent

    assert 0.1 < needs() < 0.102
    assert needs(cache_control={"type": "ephemeral"}) > 0.125


@pytest.mark.parametrize("answer", ["Hi", {"text": "Hi"}, {"usage": {"words": 3}}])
def test_an_answer_that_cannot_be_read_is_an_error_that_keeps_it(answer):
    with session() as run, pytest.raises(ConfigurationError, match=r"request=.*usage=") as error:
        guard(lambda: answer, cost=LLMCost(request=lambda _: ModelRequest("gpt-4o", "", 9)))()
    assert error.value.response is answer
    assert run.usage.output_tokens == 9


def test_a_stream_that_cannot_be_read_is_an_error_after_its_last_item():
    @guard(cost=LLMCost())
    def words(**keywords):
        yield from "ab"

    stream = words(model="gpt-4o")
    assert [next(stream), next(stream)] == ["a", "b"]
    with pytest.raises(ConfigurationError, match="usage="):
        next(stream)


def test_a_known_shape_with_no_usage_is_charged_its_reservation_with_an_event():
    events = []
    with session() as run:
        guard(lambda model: {"choices": []}, cost=LLMCost(), on_event=events.append)("gpt-4o")
    assert [e.data["cost"] for e in events if e.name == "usage_missing"] == [run.usage.cost]


@pytest.mark.parametrize("limit", ["max_cost", "max_cost_per_call", "max_total_tokens"])
def test_only_our_own_cap_is_lowered_to_what_the_budget_can_pay(chat, server, limit):
    amount = 500 if limit == "max_total_tokens" else 0.005
    result = run_agent(
        openai_model(chat.client, "gpt-4o"), [], "Hi", budget=Budget(**{limit: amount})
    )
    assert 100 < server.requests[0]["max_completion_tokens"] < 500
    assert result.usage.cost == chat.price(10, 5)
    own = openai_model(chat.client, "gpt-4o", max_output_tokens=4096)
    with pytest.raises(BudgetExceededError):
        run_agent(own, [], "Hi", budget=Budget(**{limit: amount}))
