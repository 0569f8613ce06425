"""L1."""

import asyncio

import pytest

from agentguard import ConfigurationError, RateLimiter, RateLimitError, guard, session
from tests.benchmarks import adaptive
from tests.support.kinds import Script, attempt, in_background, together


def admitted(tool, tries=100):
    return sum(not isinstance(attempt(tool), RateLimitError) for _ in range(tries))


@pytest.mark.parametrize("rate", [{"calls_per_second": 3}, {"calls_per_hour": 7, "burst": 1}])
def test_after_sleeping_for_retry_after_a_lone_caller_succeeds(kind, clock, rate):
    tool = kind.guard(Script("ran"), rate_limit=RateLimiter(**rate))
    for _ in range(5):
        admitted(tool, 3)
        wait = attempt(tool).retry_after
        clock.advance(wait - 0.002)
        assert isinstance(attempt(tool), RateLimitError)
        clock.advance(0.002)
        assert tool() == "ran"


@pytest.mark.parametrize(
    ("settings", "at_once"),
    [
        ({"calls_per_minute": 30}, 30),
        ({"calls_per_minute": 30, "burst": 5}, 5),
        ({"calls_per_second": 0.1}, 1),
        ({"calls_per_second": 2, "calls_per_minute": 30, "burst": 10}, 10),
        ({"calls_per_second": 50, "calls_per_hour": 4}, 4),
    ],
)
def test_a_bucket_holds_its_periods_count_or_the_burst(clock, settings, at_once):
    limiter = RateLimiter(**settings)
    tool = guard(lambda: 1, rate_limit=limiter)
    assert admitted(tool) == at_once
    clock.advance(10**6)
    assert admitted(tool) == at_once
    limiter.reset()
    assert admitted(tool) == at_once


def test_a_call_that_one_rate_refuses_takes_nothing_from_the_others(clock):
    tool = guard(lambda: 1, rate_limit=RateLimiter(calls_per_second=1, calls_per_hour=3))
    assert [(admitted(tool), clock.advance(1))[0] for _ in range(5)] == [1, 1, 1, 0, 0]


def test_threads_and_event_loops_together_get_no_more_than_the_burst(clock):
    limiter = RateLimiter(calls_per_minute=100)
    script = Script("ran")
    plain = guard(script.body, rate_limit=limiter)

    @guard(rate_limit=limiter)
    async def coroutine():
        return script.body()

    together(32, lambda: [(attempt(plain), attempt(asyncio.run, coroutine())) for _ in range(5)])
    assert script.calls == 100


def test_waits_up_to_max_wait_and_refuses_at_once_beyond_it(kind, clock):
    patient = kind.guard(Script(1), rate_limit=RateLimiter(calls_per_second=0.5, max_wait=2))
    assert (admitted(patient, 4), clock.elapsed) == (4, 6)
    hasty = kind.guard(Script(1), rate_limit=RateLimiter(calls_per_second=0.5, max_wait=1.9))
    assert (admitted(hasty, 4), clock.elapsed) == (1, 6)


def test_does_not_wait_past_the_deadline(kind, clock):
    tool = kind.guard(
        Script(1), rate_limit=RateLimiter(calls_per_minute=1, max_wait=99), deadline=30
    )
    tool()
    assert (attempt(tool).retry_after, clock.sleeps) == (60, [])


async def test_waiters_are_served_in_order_and_a_cancelled_one_gives_its_place_back(clock):
    served = []

    @guard(rate_limit=RateLimiter(calls_per_minute=1, max_wait=3600))
    async def tool(number):
        served.append((number, clock.elapsed))

    tasks = [asyncio.create_task(tool(number)) for number in range(5)]
    await asyncio.sleep(0)
    tasks[2].cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert served == [(0, 0), (1, 60), (3, 120), (4, 180)]


async def test_a_caller_whose_turn_would_come_too_late_is_refused_on_arrival(clock):
    @guard(rate_limit=RateLimiter(calls_per_minute=1, max_wait=130))
    async def tool():
        return "ran"

    *served, refused = await asyncio.gather(*(tool() for _ in range(4)), return_exceptions=True)
    assert (served, refused.retry_after) == (["ran"] * 3, 180)


def test_every_attempt_takes_a_token(kind, clock):
    script = Script(OSError())
    error = attempt(kind.guard(script, rate_limit=RateLimiter(calls_per_hour=5), max_retries=19))
    assert (script.calls, type(error), type(error.__cause__)) == (5, RateLimitError, OSError)


async def test_each_scope_has_its_own_bucket(clock):
    async def by_argument(call):
        return call.arguments["user"]

    async def body(user): ...

    for per in ("session", "tenant", by_argument):
        tool = guard(body, rate_limit=RateLimiter(calls_per_hour=1, per=per))
        for user in ("a", "b"):
            with session(user, tenant=user):
                await tool(user)
                with pytest.raises(RateLimitError):
                    await tool(user)


async def test_a_newcomer_does_not_overtake_a_waiter_whose_token_has_come(clock):
    served = []

    @guard(rate_limit=RateLimiter(calls_per_minute=1, max_wait=3600))
    async def tool(name):
        served.append(name)

    await tool("first")
    waiter = asyncio.create_task(tool("waiter"))
    await asyncio.sleep(0)
    clock.advance(60)
    await tool("newcomer")
    await waiter
    assert served == ["first", "waiter", "newcomer"]


@pytest.mark.parametrize(("unit", "period"), [("minute", 60), ("hour", 3600), ("day", 86_400)])
def test_a_spent_call_comes_back_one_period_later(clock, unit, period):
    tool = guard(lambda: 1, rate_limit=RateLimiter(**{f"calls_per_{unit}": 60}))
    assert admitted(tool, 10) == 10
    clock.advance(period / 2)
    assert (admitted(tool), attempt(tool).retry_after) == (50, period / 2)
    clock.advance(period / 2)
    assert admitted(tool) == 10


def test_burst_refills_only_the_shortest_period_evenly(clock):
    tool = guard(lambda: 1, rate_limit=RateLimiter(calls_per_minute=60, calls_per_hour=7, burst=5))
    assert [(admitted(tool), clock.advance(s))[0] for s in (1, 600, 600, 0)] == [5, 1, 1, 0]


def test_an_adaptive_limiter_slows_only_on_throttling_and_climbs_back_to_its_ceiling(clock):
    limiter = RateLimiter(calls_per_second=20, adaptive=True)
    tool = guard(lambda: 1, rate_limit=limiter)
    attempt(guard(Script(ConnectionRefusedError()).body, rate_limit=limiter))
    assert admitted(tool, 5) == 5
    attempt(guard(Script(adaptive.Throttled(0)).body, rate_limit=limiter))
    assert admitted(tool) == 0
    clock.advance(600)
    assert admitted(tool) == 20


def test_adaptive_callers_find_a_limit_that_changes():
    used, throttled = adaptive.measure(adaptive.ours, "token bucket", 60, 45, 0, seed=3)
    assert used >= 0.9
    assert throttled <= 0.02


def test_a_call_that_has_lost_a_limited_session_is_refused():
    tool = guard(lambda: 1)
    with session(rate_limit=RateLimiter(calls_per_hour=1)):
        assert isinstance(in_background(attempt, tool).result(), ConfigurationError)


def test_a_limiter_of_both_the_tool_and_the_session_counts_a_call_once():
    limiter = RateLimiter(calls_per_hour=4, per="all")
    with session(rate_limit=limiter), session(rate_limit=limiter):
        assert admitted(guard(lambda: 1, rate_limit=limiter)) == 4


def test_a_sessions_limit_holds_for_a_tool_that_only_observes():
    with session(rate_limit=RateLimiter(calls_per_hour=2)):
        assert admitted(guard(lambda: 1, mode="observe")) == 2
