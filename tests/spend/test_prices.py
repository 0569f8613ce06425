import sys

import pytest

from agentguard import ConfigurationError, LLMCost, ModelRequest, TokenUsage, Usage, guard, session
from agentguard.agent import anthropic_model
from tests.spend.conftest import HELLO
from tests.support.llm_server import Reply

CACHED = {
    "input_tokens": 10_000,
    "cache_read_tokens": 6_000,
    "cache_write_tokens": 3_000,
    "output_tokens": 500,
}
AN_HOUR = {"cache_creation": {"ephemeral_1h_input_tokens": 2000, "ephemeral_5m_input_tokens": 1000}}


async def millionths(api, prices=None, **changes):
    with session() as run:
        response = await api.guarded(cost=LLMCost(prices))(**changes)
        if changes.get("stream"):
            await api.drain(response)
    return pytest.approx(run.usage.cost * 1e6)


@pytest.mark.parametrize("stream", [False, True])
async def test_cache_tokens_are_charged_at_their_own_rates(api, server, stream):
    server.script(Reply("Hi", **CACHED))
    haiku = 1000 * 1 + 6000 * 0.1 + 3000 * 1.25 + 500 * 5
    gpt = 4000 * 2.5 + 6000 * 1.25 + 500 * 10
    assert await millionths(api, stream=stream) == (haiku if api.name == "messages" else gpt)
    own = {api.model: {"input": 2, "output": 7, "cache_read": 0.5, "cache_write": 3}}
    assert await millionths(api, own, stream=stream) == 1000 * 2 + 6000 * 0.5 + 3000 * 3 + 500 * 7


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cache_kept_for_an_hour_costs_more(messages, server, stream):
    server.script(Reply("Hi", **CACHED, extra_usage=AN_HOUR))
    expected = 1000 + 6000 * 0.1 + 1000 * 1.25 + 2000 * 2 + 500 * 5
    assert await millionths(messages, stream=stream) == expected
    rates = {"input": 1, "output": 5, "cache_read": 0.1, "cache_write": 1.25, "cache_write_1h": 2}
    assert await millionths(messages, {"*": rates}, stream=stream) == expected


async def test_a_long_prompt_is_charged_at_its_tier(responses, server):
    server.script(Reply("Hi", input_tokens=300_000, output_tokens=100))
    assert await millionths(responses, model="gpt-5.4") == 300_000 * 5 + 100 * 22.5


async def test_the_service_tier_that_was_granted_sets_the_price(chat, server):
    server.script(*(Reply("Hi", extra={"service_tier": tier}) for tier in ("priority", "default")))
    assert await millionths(chat, service_tier="priority") == 10 * 4.25 + 5 * 17
    assert await millionths(chat, service_tier="priority") == 10 * 2.5 + 5 * 10


async def test_web_searches_are_charged(messages, responses, server):
    server.script(
        Reply("Hi", extra_usage={"server_tool_use": {"web_search_requests": 3}}),
        Reply(extra={"output": [{"type": "web_search_call"}] * 2}),
    )
    assert await millionths(messages) == 10 * 1 + 5 * 5 + 3 * 10_000
    assert await millionths(responses) == 10 * 2.5 + 5 * 10 + 2 * 10_000


async def test_audio_tokens_are_charged_at_their_own_rates(chat, server):
    details = {
        "prompt_tokens_details": {"audio_tokens": 6},
        "completion_tokens_details": {"audio_tokens": 4},
    }
    server.script(Reply("Hi", extra_usage=details))
    assert await millionths(chat, model="gpt-audio") == 4 * 2.5 + 6 * 32 + 1 * 10 + 4 * 64


async def test_reasoning_that_shows_only_in_the_total_is_charged(chat, server):
    server.script(Reply("Hi", extra_usage={"total_tokens": 115}))
    assert await millionths(chat) == 10 * 2.5 + 105 * 10


async def test_the_model_that_answered_sets_the_price_if_it_has_one(chat, server):
    server.script(*(Reply("Hi", extra={"model": name}) for name in ("gpt-4o-mini", "deployment")))
    assert await millionths(chat) == 10 * 0.15 + 5 * 0.6
    assert await millionths(chat) == 10 * 2.5 + 5 * 10


async def test_an_unknown_price_is_an_error_before_anything_is_sent(api, server):
    with session() as run, pytest.raises(ConfigurationError, match=r"'house-model'.*prices="):
        await api.guarded()(model="house-model")
    assert (server.requests, run.usage) == ([], Usage())


async def test_a_listed_model_with_no_rate_for_tokens_is_not_free(chat):
    with pytest.raises(ConfigurationError, match="no price"):
        await chat.guarded()(model="whisper-1")


async def test_a_free_model_still_counts_tokens(chat):
    with session() as run:
        await chat.guarded(cost=LLMCost({"llama3:8b": 0}))(model="llama3:8b")
    assert run.usage == Usage(0, 0, 1, 10, 5)


@pytest.mark.parametrize(
    ("model", "rate"),
    [("house", 1), ("House-2026-01-02", 1), ("house-mini", 2), ("house-max-2", 3), ("gpt-4o", 4)],
)
async def test_the_most_exact_name_in_prices_wins(chat, model, rate):
    prices = {"*": (4, 0), "house-*": (2, 0), "house-max*": (3, 0), "house": (1, 0)}
    assert await millionths(chat, prices, model=model) == 10 * rate


async def test_own_prices_work_without_genai_prices(chat, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    assert await millionths(chat, {"gpt-4o": (1, 2)}) == 20
    with pytest.raises(ConfigurationError, match="install genai-prices"):
        await millionths(chat, model="gpt-4-turbo")


@pytest.mark.parametrize(
    ("model", "provider", "dollars"),
    [
        ("openai:gpt-4o", None, 2.5),
        ("openai/gpt-4o", None, 2.5),
        ("gpt-4o", "a-gateway", 2.5),
        ("llama-3.3-70b-versatile", "groq", 0.59),
        ("llama-3.3-70b-versatile", "https://api.groq.com/openai/v1/", 0.59),
    ],
)
def test_a_model_is_found_by_its_provider_or_its_prefix(model, provider, dollars):
    cost = LLMCost(
        request=lambda call: ModelRequest(model, "Hello", 1, provider),
        usage=lambda value: TokenUsage(1_000_000, 0),
    )
    with session() as run:
        guard(lambda: "Hi", cost=cost)()
    assert run.usage.cost == dollars


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"prices": [1, 2]}, "prices must be a dict"),
        ({"prices": {"m": 3}}, "pair or 0"),
        ({"prices": {"m": None}}, "pair or 0"),
        ({"prices": {"m": {"input": 1}}}, "needs 'input' and 'output'"),
        ({"prices": {"m": {"input": 1, "ouput": 2}}}, "did you mean 'output'"),
        ({"prices": {"m": (-1, 2)}}, "0 or more"),
        ({"prices": {"m": (1, float("nan"))}}, "finite"),
        ({"price": {}}, "did you mean 'prices'"),
        ({"usage": 3}, "must be a function"),
        ({"unseen_tokens": -1}, "0 or more"),
    ],
)
def test_an_impossible_setting_fails_where_it_is_written(options, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        LLMCost(**options)


def test_an_adapters_usage_keeps_what_its_response_itemised(messages, server):
    server.script(Reply("Hi", extra_usage={"server_tool_use": {"web_search_requests": 3}}))
    model = anthropic_model(messages.client, messages.model)
    with session() as run:
        model(HELLO, [])
    assert run.usage.cost == pytest.approx((10 * 1 + 5 * 5 + 3 * 10_000) / 1e6)
