import asyncio
import contextlib

import pytest

from agentguard import (
    Budget,
    Cache,
    CircuitBreaker,
    CircuitState,
    ConcurrencyLimiter,
    ConcurrencyLimitError,
    ConfigurationError,
    LLMCost,
    RateLimiter,
    RateLimitError,
    Retry,
    ToolTimeoutError,
    Usage,
    guard,
    session,
)
from tests.spend.conftest import done
from tests.support.llm_server import Failure, Reply


def contents(events):
    ids = {"id": True, "item_id": True}
    nested = dict.fromkeys(("message", "item"), ids) | {"response": ids | {"output": True}}
    return [(type(event), event.model_dump(exclude=ids | nested)) for event in events]


async def test_a_stream_gives_the_sdks_own_events_and_is_settled_at_its_end(api):
    bare = await done(api.create(**api.keywords(stream=True)))
    with session() as run:
        stream = await api.guarded(timeout=30)(stream=True)
    assert isinstance(stream, type(bare))
    assert stream.response.status_code == 200
    assert run.usage.output_tokens == 100
    assert contents(await api.drain(stream)) == contents(await api.drain(bare))
    assert run.usage == Usage(api.price(10, 5), 0, 1, 10, 5)
    assert stream.response.is_closed
    assert await api.drain(stream) == []


async def test_a_caller_who_asks_for_the_usage_chunk_gets_it(chat):
    with session() as run:
        stream = await chat.guarded()(stream=True, stream_options={"include_usage": True})
        assert list(stream)[-1].usage.total_tokens == 15
    assert run.usage.cost == chat.price(10, 5)


async def test_a_caller_who_declines_usage_keeps_the_estimate(chat, server):
    with session() as run:
        list(await chat.guarded()(stream=True, stream_options={"include_usage": False}))
    assert server.requests[0]["stream_options"] == {"include_usage": False}
    assert run.usage.output_tokens == 100


async def test_a_fallback_gets_the_callers_own_arguments(chat, server):
    server.script(Failure(500))
    given = await chat.guarded(fallback=lambda **keywords: keywords)(stream=True)
    assert not given["stream_options"]


async def test_a_stream_with_no_usage_keeps_the_estimate(api, server):
    server.script(Reply("Hi", has_usage=False))
    with session() as run:
        await api.drain(await api.guarded()(stream=True))
    assert run.usage.output_tokens == 100


@pytest.mark.parametrize("ending", ["drained", "closed", "with", "dropped", "never read"])
async def test_a_stream_holds_its_slot_until_it_ends(api, ending):
    ask = api.guarded(concurrency_limit=ConcurrencyLimiter(1))
    with session() as run:
        stream = await ask(stream=True)
    if ending != "never read":
        await api.next(stream)
    with pytest.raises(ConcurrencyLimitError):
        await ask()
    if ending == "drained":
        await api.drain(stream)
    elif ending == "closed":
        await done(stream.close())
    elif ending == "with":
        async with contextlib.AsyncExitStack() as stack:
            enter = stack.enter_async_context if api.is_async else stack.enter_context
            assert await done(enter(stream)) is stream
    else:
        del stream
    await ask()
    assert run.usage.output_tokens == (5 if ending == "drained" else 100)


async def test_a_caller_who_stops_at_the_last_event_is_charged_truly(responses, messages):
    for api, last in ((responses, "response.completed"), (messages, "message_stop")):
        with session() as run:
            stream = await api.guarded()(stream=True)
            next(event for event in stream if event.type == last)
        assert run.usage.cost == api.price(10, 5)


@pytest.mark.parametrize("mishap", ["error", "hang up"])
async def test_a_failure_mid_stream_counts_and_is_not_retried(api, server, mishap):
    server.script(Reply("Hello", mishap=mishap))
    breaker = CircuitBreaker(failure_threshold=1)
    with session() as run:
        stream = await api.guarded(circuit_breaker=breaker, max_retries=2)(stream=True)
    assert breaker.state is CircuitState.CLOSED
    with pytest.raises(api.sdk.APIError):
        await api.drain(stream)
    assert breaker.state is CircuitState.OPEN
    assert (run.usage.requests, run.usage.output_tokens) == (1, 100)


async def test_a_failed_response_event_is_passed_on_counted_and_charged(responses, server):
    server.script(Reply("Hello", mishap="failed"))
    breaker = CircuitBreaker(failure_threshold=1)
    with session() as run:
        events = list(await responses.guarded(circuit_breaker=breaker)(stream=True))
    assert events[-1].type == "response.failed"
    assert breaker.state is CircuitState.OPEN
    assert run.usage.cost == responses.price(10, 5)


async def test_a_stream_that_is_refused_at_first_is_retried(api, server):
    server.script(Failure(429, retry_after=0), "Hi")
    with session() as run:
        await api.drain(await api.guarded(retry=Retry(1, initial_delay=0.001))(stream=True))
    assert run.usage == Usage(api.price(10, 5), 0, 2, 10, 5)


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
async def test_a_stalled_stream_times_out_and_frees_what_it_held(chat, is_async, server, limit):
    chat.is_async = is_async
    chat.connect()
    await chat.drain(await chat.guarded()(stream=True))  # Whatever loads lazily is now loaded.
    server.script(Reply("Hello", mishap="hang"))
    breaker = CircuitBreaker(failure_threshold=1)
    stream = await chat.guarded(circuit_breaker=breaker, **{limit: 1})(stream=True)
    with pytest.raises(ToolTimeoutError, match=limit):
        await chat.drain(stream)
    assert breaker.state is CircuitState.OPEN
    assert stream.response.is_closed


async def test_cancelling_the_reader_frees_the_slot_and_is_no_failure(chat, server):
    chat.is_async = True
    chat.connect()
    server.script(Reply("Hello", mishap="hang"), "Hi")
    ask = chat.guarded(concurrency_limit=ConcurrencyLimiter(1), circuit_breaker=CircuitBreaker(1))
    stream = await ask(stream=True)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(chat.drain(stream), 0.05)
    assert (await ask()).choices[0].message.content == "Hi"


async def test_an_open_stream_holds_its_tokens_of_a_rate(api, clock):
    ask = api.guarded(rate_limit=RateLimiter(tokens_per_minute=400))
    stream = await ask(stream=True)
    with pytest.raises(RateLimitError):
        await ask()
    await api.drain(stream)
    await ask()


@pytest.mark.parametrize(
    "option", [{"at_most_once": True}, {"output_validators": [lambda call, value: True]}]
)
async def test_an_option_that_needs_the_whole_response_refuses_a_stream(chat, server, option):
    with pytest.raises(ConfigurationError, match=next(iter(option))):
        await chat.guarded(**option)(stream=True)
    assert not server.requests


def test_helpers_that_send_their_request_later_are_refused(api):
    resource = api.create.__self__
    for helper in (resource.stream, resource.with_streaming_response.create):
        with pytest.raises(ConfigurationError, match="stream=True"):
            guard(helper, cost=LLMCost())


def test_a_generator_around_a_stream_helper_is_settled_from_its_events(chat, responses, messages):
    for api in (chat, responses, messages):

        @guard(cost=LLMCost())
        def events(helper, **keywords):
            with helper(**keywords) as stream:
                yield from stream

        asking = {"stream_options": {"include_usage": True}} if api is chat else {}
        with session() as run:
            list(events(api.create.__self__.stream, **api.keywords(**asking)))
        assert run.usage.cost == api.price(10, 5)


async def test_streams_settle_in_a_shared_store(api, tmp_path):
    budget = Budget(max_cost=1, name="models", store=f"sqlite:///{tmp_path}/guard.db")
    ask = api.guarded(budget=budget)
    await api.drain(await ask(stream=True))
    assert budget.usage.cost == api.price(10, 5)
    await api.next(await ask(stream=True))
    assert (budget.usage.requests, budget.usage.output_tokens) == (2, 105)


async def test_a_cache_never_serves_a_stream_twice(chat, server):
    ask = chat.guarded(cache=Cache(60))
    first, second = [list(await ask(stream=True)) for _ in range(2)]
    assert len(first) == len(second) == 4
    assert len(server.requests) == 2
