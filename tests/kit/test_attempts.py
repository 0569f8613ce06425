"""A user's layer may run the tool more than once, and each run is an attempt of its own."""

import asyncio
import contextlib
import dataclasses

import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimiter,
    Cost,
    RateLimiter,
    RateLimitError,
    Usage,
    current_call,
    guard,
    session,
    tool_of,
)
from tests.support.kinds import Script

anywhere = pytest.mark.parametrize("per_attempt", [False, True], ids=["per call", "per attempt"])


class TryAgain:
    def __init__(self, per_attempt):
        self.per_attempt = per_attempt

    def wrap(self, inner, tool):
        async def run(call):
            for _ in range(2):
                with contextlib.suppress(ConnectionError):
                    return await inner(call)
            return await inner(call)

        return run


class Race(TryAgain):
    def wrap(self, inner, tool):
        async def run(call):
            return await asyncio.gather(*(inner(call) for _ in range(3)), return_exceptions=True)

        return run


def flaky():
    return Script(ConnectionError(), ConnectionError(), 0.25)


@anywhere
@pytest.mark.parametrize(("cost", "total"), [(1, 3), (Cost(1, lambda value: value), 2.25)])
def test_each_run_of_a_users_retry_is_billed(kind, per_attempt, cost, total):
    with session() as run:
        assert kind.guard(flaky(), layers=[TryAgain(per_attempt)], cost=cost)() == 0.25
    assert run.usage == Usage(cost=total, tool_calls=3)


@anywhere
@pytest.mark.parametrize(
    ("gate", "refusal"),
    [
        (lambda: {"budget": Budget(max_cost=2)}, BudgetExceededError),
        (lambda: {"rate_limit": RateLimiter(calls_per_hour=1, burst=2)}, RateLimitError),
        (lambda: {"circuit_breaker": CircuitBreaker(failure_threshold=2)}, CircuitOpenError),
    ],
)
def test_each_run_must_pass_the_gates(single, per_attempt, gate, refusal):
    script = flaky()
    with pytest.raises(refusal):
        single.guard(script, layers=[TryAgain(per_attempt)], cost=1, **gate())()
    assert script.calls == 2


@anywhere
def test_a_run_gives_back_its_slot_before_the_next_takes_one(single, per_attempt):
    limiter = ConcurrencyLimiter(1)
    tool = single.guard(flaky(), layers=[TryAgain(per_attempt)], concurrency_limit=limiter)
    assert (tool(), limiter.running) == (0.25, 0)


@anywhere
async def test_concurrent_runs_each_have_their_own_number_slot_and_bill(per_attempt):
    limiter, seen = ConcurrencyLimiter(2), []

    @guard(layers=[Race(per_attempt)], cost=Cost(1, lambda value: value), concurrency_limit=limiter)
    async def tool():
        for _ in range(3):
            await asyncio.sleep(0)
        seen.append(number := current_call().retry)
        return [0.5, 0.25][number]

    with session() as run:
        first, second, third = await tool()
    assert (first, second, third.code, seen) == (0.5, 0.25, "concurrency_limited", [0, 1])
    assert (run.usage, limiter.running) == (Usage(cost=0.75, tool_calls=2), 0)


@anywhere
def test_an_answer_that_a_layer_gives_in_place_of_the_tool_is_free(single, per_attempt):
    class Canned(TryAgain):
        def wrap(self, inner, tool):
            async def run(call):
                return "canned"

            return run

    with session() as run:
        assert single.guard(Script("ran"), layers=[Canned(per_attempt)], cost=1)() == "canned"
    assert run.usage == Usage()


def test_a_tool_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        tool_of(guard(lambda: None)).idempotent = True
