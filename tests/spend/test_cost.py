import asyncio
import functools
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pydantic
import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    ConfigurationError,
    LLMCost,
    ModelRequest,
    RateLimiter,
    RateLimitError,
    Retry,
    TokenUsage,
    Usage,
    ValidationError,
    guard,
    session,
)
from tests.spend.conftest import HELLO, done
from tests.support.http import refusing_socket
from tests.support.llm_server import Failure, Reply


async def test_a_call_is_charged_what_its_response_reports(api, server):
    server.script(Reply("Hi", input_tokens=1234, output_tokens=56))
    with session() as run:
        await api.guarded()()
    assert run.usage == Usage(api.price(1234, 56), 0, 1, 1234, 56)
    assert server.requests == [api.keywords()]


def test_the_guarded_method_is_async_exactly_when_the_client_is(api):
    assert inspect.iscoroutinefunction(guard(api.create, cost=LLMCost())) == api.is_async


@pytest.mark.parametrize("stream", [False, True])
async def test_fifty_parallel_calls_stay_inside_a_cost_cap(api, server, stream):
    release = threading.Event()
    server.script(Reply("Hi", input_tokens=1000, output_tokens=1000, hold=release))
    budget = Budget(max_cost=0.10, max_wait=0)
    ask = api.guarded(budget=budget)
    prompt = "input" if api.name == "responses" else "messages"
    keywords = {prompt: [{"role": "user", "content": "x" * 1000}], api.cap: 1000}
    refused = []

    async def one():
        try:
            response = await ask(**keywords, stream=stream)
        except BudgetExceededError as error:
            refused.append(error)
        else:
            await api.drain(response) if stream else None

    with ThreadPoolExecutor(50) as pool:
        in_thread = functools.partial(asyncio.get_running_loop().run_in_executor, pool)
        calls = asyncio.gather(
            *(one() if api.is_async else in_thread(asyncio.run, one()) for _ in range(50))
        )
        while len(refused) + len(server.requests) < 50 and not calls.done():
            await asyncio.sleep(0.005)
        release.set()
        await calls
    served = len(server.requests)
    assert budget.usage.cost == api.price(1000 * served, 1000 * served)
    assert 0.08 < budget.usage.cost <= 0.10
    assert served + len(refused) == 50


@pytest.mark.parametrize("limit", ["max_cost", "max_output_tokens", "max_total_tokens"])
async def test_a_limit_needs_an_output_cap_and_names_its_parameter(chat, responses, server, limit):
    for api, parameter in ((chat, "max_completion_tokens"), (responses, "max_output_tokens")):
        ask = api.guarded(budget=Budget(**{limit: 100_000}))
        with pytest.raises(ConfigurationError, match=f"{parameter}="):
            await ask(**{api.cap: openai.omit})
    assert not server.requests


@pytest.mark.parametrize("cap", [None, 0, -1])
async def test_a_cap_that_servers_read_as_unlimited_is_no_cap(chat, cap):
    with session(budget=Budget(max_cost=1)), pytest.raises(ConfigurationError, match="caps"):
        await chat.guarded()(max_tokens=cap)


async def test_no_cap_is_needed_without_a_cost_or_token_limit(chat):
    with session(budget=Budget(max_requests=1)) as run:
        await chat.guarded()(max_tokens=openai.omit)
        with pytest.raises(BudgetExceededError):
            await chat.guarded()(max_tokens=openai.omit)
    assert run.usage.cost == chat.price(10, 5)


async def test_a_rejected_request_is_counted_but_free(api, server):
    server.script(Failure(429, retry_after=0), "Hi", Failure(400))
    ask = api.guarded(retry=Retry(1, initial_delay=0.001))
    with session() as run:
        await ask()
        with pytest.raises(api.sdk.BadRequestError):
            await ask()
    assert run.usage == Usage(api.price(10, 5), 0, 3, 10, 5)


async def test_a_refused_connection_is_counted_but_free(api):
    with refusing_socket() as holder, session() as run:
        api.connect(base_url=f"http://127.0.0.1:{holder.getsockname()[1]}")
        with pytest.raises(api.sdk.APIConnectionError):
            await api.guarded()()
    assert run.usage == Usage(requests=1)


@pytest.mark.parametrize("status", [408, 500])
async def test_a_failure_after_which_the_model_may_have_run_keeps_the_estimate(
    chat, server, status
):
    server.script(Failure(status))
    with session() as run, pytest.raises(openai.APIStatusError):
        await chat.guarded()()
    assert run.usage.output_tokens == 100
    assert run.usage.cost == chat.price(run.usage.input_tokens, 100)


@pytest.mark.parametrize(
    "reply",
    [
        Reply("Hi", has_usage=False),
        Reply("Hi", input_tokens=0, output_tokens=0),
        Reply("Hi", output_tokens=-5),
        Reply("Hi", extra_usage={"completion_tokens": "many"}),
        Reply("Hi", extra={"usage": {"prompt_tokens": 10}}),
    ],
)
async def test_missing_or_impossible_usage_keeps_the_estimate_and_the_response(chat, server, reply):
    server.script(reply)
    with session() as run:
        assert (await chat.guarded()()).choices[0].message.content == "Hi"
    assert run.usage.output_tokens == 100


async def test_a_response_that_a_validator_rejects_is_charged_truly(chat):
    with session() as run, pytest.raises(ValidationError):
        await chat.guarded(output_validators=[lambda call, value: False])()
    assert run.usage.cost == chat.price(10, 5)


async def test_a_timed_out_call_is_settled_when_its_response_arrives(chat, server):
    release, ended = threading.Event(), threading.Event()
    server.script(Reply("Hi", hold=release))
    ask = chat.guarded(
        timeout=0.01, on_event=lambda event: event.name == "abandoned_call_ended" and ended.set()
    )
    with session() as run, pytest.raises(TimeoutError):
        await ask()
    assert run.usage.output_tokens == 100
    release.set()
    assert ended.wait(30)
    assert run.usage.cost == chat.price(10, 5)


async def test_a_token_rate_holds_the_reservation_and_gives_back_what_was_unused(api, clock):
    ask = api.guarded(rate_limit=RateLimiter(tokens_per_minute=1000))
    for _ in range(10):
        await ask(**{api.cap: 700})  # Each uses 15.
    with pytest.raises(RateLimitError) as refusal:
        await ask(**{api.cap: 800})
    clock.advance(refusal.value.retry_after)
    await ask(**{api.cap: 800})
    with pytest.raises(RateLimitError, match="bucket holds 1000"):
        await ask(**{api.cap: 1001})


async def test_messages_given_as_an_iterator_reach_every_attempt(chat, server):
    server.script(Failure(429, retry_after=0), "Hi")
    await chat.guarded(retry=Retry(1, initial_delay=0.001))(messages=iter(HELLO))
    assert [request["messages"] for request in server.requests] == [HELLO, HELLO]


async def test_a_raw_response_is_settled_and_still_parses(api):
    raw = api.create.__self__.with_raw_response.create
    with session() as run:
        response = await done(guard(raw, cost=LLMCost())(**api.keywords()))
    assert (await done(response.parse())).model == api.model
    assert run.usage.cost == api.price(10, 5)


def test_a_reply_that_parse_finds_cut_off_is_charged_truly(chat, server):
    class Ticket(pydantic.BaseModel):
        title: str

    server.script(Reply('{"title": "x', cut_off=True))
    parse = guard(chat.client.chat.completions.parse, cost=LLMCost())
    with session() as run, pytest.raises(openai.LengthFinishReasonError):
        parse(**chat.keywords(response_format=Ticket))
    assert run.usage.cost == chat.price(10, 5)


def test_a_partial_or_a_wrapper_with_the_sdks_names_needs_no_description(chat):
    def ask(question, model="gpt-4o", max_tokens=20):
        return chat.create(model=model, messages=HELLO, max_tokens=max_tokens).model_dump()

    preset = functools.partial(chat.create, model="gpt-4o", max_tokens=20)
    with session(budget=Budget(max_cost=1)) as run:
        guard(ask, cost=LLMCost())("Hello")
        guard(preset, cost=LLMCost())(messages=HELLO)
    assert run.usage.cost == chat.price(20, 10)


def test_a_call_with_no_model_says_how_to_describe_it():
    with pytest.raises(ConfigurationError, match=r"request=\.\.\."):
        guard(lambda question: "Hi", cost=LLMCost())("Hello")


def describe(call):
    return ModelRequest("gpt-4o", call.args, 50)


def test_a_call_of_another_shape_is_priced_through_request_and_usage(chat):
    cost = LLMCost(request=describe, usage=lambda pair: pair and TokenUsage(*pair))
    ask = guard(lambda pair: pair, cost=cost)
    with session() as run:
        ask((30, 7))
        assert run.usage.cost == chat.price(30, 7)
        ask(None)
    assert run.usage.output_tokens == 7 + 50


async def test_an_adapter_describes_itself(chat):
    class Adapter:
        async def model_request(self, call):
            return describe(call)

        async def __call__(self, question):
            return SimpleNamespace(usage=TokenUsage(30, 7))

    with session() as run:
        await guard(Adapter(), cost=LLMCost())("Hello")
    assert run.usage.cost == chat.price(30, 7)


@pytest.mark.parametrize(
    "usage",
    [
        lambda value: (1, 2),
        lambda value: TokenUsage(-1, 2),
        lambda value: TokenUsage(float("nan"), 2),
        lambda value: TokenUsage(1, 2, cache_read_tokens=2),
        lambda value: 1 / 0,
    ],
)
def test_a_faulty_usage_function_is_an_error_and_keeps_the_estimate(usage):
    with session() as run, pytest.raises(ConfigurationError):
        guard(lambda: "Hi", cost=LLMCost(request=describe, usage=usage))()
    assert run.usage.output_tokens == 50


@pytest.mark.parametrize(
    "request_of",
    [
        lambda call: "gpt-4o",
        lambda call: ModelRequest("", "Hello", 5),
        lambda call: ModelRequest("gpt-4o", "Hello", -5),
    ],
)
def test_a_faulty_request_function_is_an_error_and_free(request_of):
    with session() as run, pytest.raises(ConfigurationError):
        guard(lambda: "Hi", cost=LLMCost(request=request_of))()
    assert run.usage == Usage()
