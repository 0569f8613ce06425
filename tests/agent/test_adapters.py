"""The real SDK clients, against a server on loopback."""

import json

import pytest
from pydantic import BaseModel

from agentguard import (
    Budget,
    BudgetExceededError,
    CircuitBreaker,
    ConfigurationError,
    LLMCost,
    ModelRetry,
    Policy,
    guard,
    session,
)
from agentguard.agent import anthropic_model, openai_model, text_model
from tests.support.llm_server import Failure, LLMServer, Reply

# List prices in dollars per million tokens: input, cached input and output.
MODELS = {"openai": ("gpt-4o", 2.5, 1.25, 10), "anthropic": ("claude-haiku-4-5", 1, 0.1, 5)}
ADAPTERS = {"openai": openai_model, "anthropic": anthropic_model}


class Provider:
    def __init__(self, server, api, is_async):
        self.server, self.api, self.is_async = server, api, is_async

    def model(self, name=None, **options):
        client = getattr(self.server, self.api)(is_async=self.is_async, max_retries=2)
        return ADAPTERS[self.api](client, name or MODELS[self.api][0], **options)

    def price(self, fresh=10, cached=0, written=5):
        rates = MODELS[self.api][1:]
        return pytest.approx((fresh * rates[0] + cached * rates[1] + written * rates[2]) / 1e6)


@pytest.fixture
def server():
    with LLMServer() as running:
        yield running


@pytest.fixture(params=list(ADAPTERS))
def provider(request, server, is_async):
    return Provider(server, request.param, is_async)


def find_order(order_id: str):
    """Look up an order."""
    raise ConnectionResetError("the orders database is down")


class Ticket(BaseModel):
    order_id: str | None


def order_exists(call, ticket):
    if ticket.order_id is not None and ticket.order_id not in call.deps:
        raise ModelRetry(f"There is no order {ticket.order_id}; use null")


def test_a_run_meets_three_failures_a_429_and_a_validator_and_is_priced(
    provider, run, clock, events
):
    tokens = {"input_tokens": 1000, "cache_read_tokens": 400, "output_tokens": 50}
    provider.server.script(
        Reply(calls=[("find_order", '{"order_id": "A-100')], **tokens),
        Failure(429, retry_after=7),
        Reply(calls=[("find.orders", {}), ("find_order", {"order_id": "A-10001"})], **tokens),
        Reply('{"order_id": "A-10001"}', **tokens),
        Reply('{"order_id": null}', **tokens),
    )
    result = run(
        provider.model(max_retries=2),
        [find_order],
        "Where is A-10001?",
        output_type=Ticket,
        output_validators=[order_exists],
        deps={"A-1"},
        budget=Budget(max_cost=1),
    )
    assert result.output == Ticket(order_id=None)
    assert [event.data["delay"] for event in events if event.name == "retrying"] == [7]
    last = json.dumps(provider.server.requests[-1]["messages"])
    for feedback in (
        "cut off",
        "Did you mean 'find_order'",
        "ConnectionResetError: the orders database is down",
        "There is no order A-10001; use null",
    ):
        assert feedback in last
    usage = result.usage
    assert (usage.requests, len(provider.server.requests), usage.tool_calls) == (5, 5, 1)
    assert (usage.input_tokens, usage.output_tokens) == (4000, 200)
    assert usage.cost == provider.price(4 * 600, 4 * 400, 4 * 50)


def test_one_attempt_is_one_request(provider, run):
    provider.server.script(Failure(500))
    with pytest.raises(Exception, match="status 500"):
        run(provider.model(), [], "Go")
    assert len(provider.server.requests) == 1


@pytest.mark.parametrize(
    "around",
    [
        lambda model: guard(model, cost=LLMCost(), max_retries=2),
        lambda model: guard(model, max_retries=2),
        lambda model: guard(model, policy=Policy(max_retries=2, budget=Budget(max_cost=1))),
        lambda model: guard(text_model(model), cost=LLMCost(), max_retries=2),
        lambda model: text_model(guard(model, cost=LLMCost(), max_retries=2)),
        lambda model: guard(text_model(model), max_retries=2),
    ],
)
def test_a_guard_around_an_adapter_charges_once(provider, run, clock, around):
    provider.server.script(Failure(429), "Final Answer: Hi")
    usage = run(around(provider.model()), [], "Go", budget=Budget(max_requests=2)).usage
    assert (usage.requests, usage.tool_calls, usage.total_tokens) == (2, 0, 15)
    assert usage.cost == provider.price()


def test_a_policys_budget_around_an_adapter_is_enforced(provider, run):
    with pytest.raises(BudgetExceededError):
        run(guard(provider.model(), policy=Policy(budget=Budget(max_cost=1e-6))), [], "Go")
    assert not provider.server.requests


def test_guard_keywords_in_two_places_are_refused(provider, run):
    with pytest.raises(ConfigurationError, match="one place"):
        run(guard(provider.model(max_retries=1), cost=LLMCost()), [], "Go")


@pytest.mark.parametrize("limit", [1, 2])
def test_a_function_that_makes_a_priced_call_is_not_counted_again(server, run, limit):
    create = guard(server.openai().chat.completions.create, cost=LLMCost())
    server.script(*[""] * (limit - 1), "Hi")

    def model(messages, tools):
        response = create(model="gpt-4o", messages=messages[:2], max_tokens=50)
        return response.choices[0].message.content

    usage = run(model, [], "Go", budget=Budget(max_requests=limit)).usage
    assert (usage.requests, usage.total_tokens) == (limit, 15 * limit)
    with pytest.raises(BudgetExceededError):
        run(model, [], "Go", budget=Budget(max_requests=0))
    assert len(server.requests) == limit


def test_a_breaker_and_a_fallback_move_the_run_to_another_provider(server, run):
    def answer(request):
        if request["model"] == "gpt-4o":
            return Failure(429)
        is_first = len(request["messages"]) == 1
        return Reply(calls=[("find_order", {"order_id": "A"})]) if is_first else "Sorry"

    server.script(answer)
    spare = Provider(server, "anthropic", False)
    model = openai_model(
        server.openai(), "gpt-4o", circuit_breaker=CircuitBreaker(1), fallback=spare.model()
    )
    result = run(model, [find_order], "Go")
    assert [request["model"][:3] for request in server.requests] == ["gpt", "cla", "cla"]
    assert (result.usage.requests, result.usage.cost) == (3, spare.price(20, 0, 10))


def test_a_model_with_no_known_price_works_but_never_under_a_cost_limit(provider, run, caplog):
    model = provider.model("home-made:7b")
    usage = run(model, [], "Go", budget=Budget(max_total_tokens=50_000)).usage
    assert (usage.requests, usage.total_tokens, usage.cost) == (1, 15, 0)
    assert "model_not_priced" in caplog.text
    with session(budget=Budget(max_cost=1)):
        with pytest.raises(ConfigurationError, match="no price"):
            run(model, [], "Go")
        assert len(provider.server.requests) == 1
        priced = provider.model("home-made:7b", cost=LLMCost({"home-made:7b": (1, 2)}))
        assert run(priced, [], "Go").usage.cost == pytest.approx(20e-6)


def test_the_output_cap_goes_by_the_name_that_the_server_knows(server, run):
    run(openai_model(server.openai(), "gpt-4o"), [], "Go")
    run(openai_model(server.openai(), "llama3.2", parameters={"seed": 1}), [], "Go")
    run(anthropic_model(server.anthropic(), "claude-haiku-4-5", max_output_tokens=99), [], "Go")
    first, second, third = server.requests
    assert (first["max_completion_tokens"], second["max_tokens"]) == (4096, 4096)
    assert (second["seed"], third["max_tokens"], "tools" in first) == (1, 99, False)


def history_of(server, model, run):
    server.script("", Reply(calls=[("a.b", "{oops", "x:1"), ("find_order", "{}", "x:2")]), "Bye")
    run(model, [find_order], "Go")
    return server.requests[-1]


def test_openai_gets_a_history_that_strict_servers_accept(server, run):
    messages = history_of(server, openai_model(server.openai(), "gpt-4o"), run)["messages"]
    assert {key for m in messages for key in m} == {"role", "content", "tool_calls", "tool_call_id"}
    assert all(m["content"] or m["tool_calls"] for m in messages)
    assert messages[-3]["tool_calls"][0]["function"] == {"name": "a_b", "arguments": "{}"}


def test_anthropic_gets_alternating_turns_with_error_flags(server, run):
    request = history_of(server, anthropic_model(server.anthropic(), "claude-haiku-4-5"), run)
    assert [turn["role"] for turn in request["messages"]] == ["user", "assistant", "user"]
    asked, answered = (turn["content"] for turn in request["messages"][1:])
    assert asked[0] == {"type": "tool_use", "id": "x_1", "name": "a_b", "input": {}}
    assert [(b["tool_use_id"], b["is_error"]) for b in answered] == [("x_1", True), ("x_2", True)]
    assert request["tools"][0]["input_schema"]["required"] == ["order_id"]
    assert "answer at once" in request["system"]


def test_anthropic_gets_its_thinking_back(server, run):
    content = [
        {"type": "thinking", "thinking": "Look it up", "signature": "s"},
        {"type": "tool_use", "id": "t1", "name": "find_order", "input": {"order_id": "A"}},
    ]
    server.script(Reply(extra={"content": content, "stop_reason": "tool_use"}), "Bye")
    run(anthropic_model(server.anthropic(), "claude-haiku-4-5"), [find_order], "Go")
    assert server.requests[1]["messages"][1]["content"] == content


def test_a_compatible_server_gets_its_reasoning_back(server, run):
    function = {"name": "find_order", "arguments": "{}"}
    call = {"id": "t1", "type": "function", "function": function, "extra_content": {"sig": "s"}}
    said = {"role": "assistant", "content": None, "reasoning_content": "Hm", "tool_calls": [call]}
    server.script(Reply(extra={"choices": [{"index": 0, "message": said}]}), "Bye")
    run(openai_model(server.openai(), "gpt-4o"), [find_order], "Go")
    assert server.requests[1]["messages"][2] == said


def test_what_only_the_sdks_response_shows_is_priced(server, run):
    hour = {"cache_creation": {"ephemeral_1h_input_tokens": 1000, "ephemeral_5m_input_tokens": 0}}
    server.script(Reply("Hi", input_tokens=1000, cache_write_tokens=1000, extra_usage=hour))
    usage = run(anthropic_model(server.anthropic(), "claude-haiku-4-5"), [], "Go").usage
    assert usage.cost == pytest.approx((1000 * 2 + 5 * 5) / 1e6)


def test_mistakes_in_setting_up_are_reported(server):
    for mistake in (
        lambda: openai_model(server.anthropic(), "gpt-4o"),
        lambda: openai_model(server.openai(), "gpt-4o", temperature=0),
        lambda: openai_model(server.openai(), "gpt-4o", parameters={"stream": True}),
        lambda: anthropic_model(server.anthropic(), "claude-haiku-4-5", max_output_tokens=0),
    ):
        with pytest.raises(ConfigurationError):
            mistake()
