import asyncio
from datetime import timedelta

import pytest

from agentguard import Budget, Cache, CircuitBreaker, ConfigurationError, RateLimiter, Retry, guard
from agentguard.testing import FakeClock, inject_faults
from tests.support.kinds import attempt


@pytest.mark.parametrize(
    "layer",
    [
        {"rate_limit": RateLimiter(calls_per_hour=1)},
        {"budget": Budget(max_tool_calls=1, period=3600)},
        {"cache": Cache(3600)},
    ],
    ids=lambda layer: next(iter(layer)),
)
def test_moves_buckets_periods_and_caches(clock, layer):
    tool = guard(iter(range(9)).__next__, **layer)
    tool()
    clock.advance(timedelta(minutes=59))
    assert attempt(tool) != 1
    clock.advance(60)
    assert tool() == 1


def test_moves_breakers(clock):
    breaker = CircuitBreaker(1, 3600)
    tool = guard(lambda: 1, circuit_breaker=breaker)
    with inject_faults(tool, OSError):
        attempt(tool)
    clock.advance(3600)
    assert breaker.state == "half_open"


async def test_tasks_that_back_off_side_by_side_share_the_time(clock):
    tool = guard(asyncio.sleep, retry=Retry(1, initial_delay=1000, max_delay=9000))
    with inject_faults(tool, *[OSError] * 5):
        await asyncio.gather(*(tool(0) for _ in range(5)))
    assert len(clock.sleeps) == 5
    assert clock.elapsed < sum(clock.sleeps) / 2


def test_never_goes_back():
    with pytest.raises(ConfigurationError):
        FakeClock().advance(-1)
