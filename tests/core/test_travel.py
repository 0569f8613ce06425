"""Guarded functions go to other processes by cloudpickle, and need asyncio only to wait."""

import asyncio
import inspect
import pickle
import subprocess
import sys

import cloudpickle
import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    Cache,
    CircuitBreaker,
    ConcurrencyLimiter,
    ConfigurationError,
    RateLimiter,
    Retry,
    configure,
    guard,
    session,
)
from tests.support import optional
from tests.support.kinds import attempt, call

WORKER = """
import pickle, sys
from tests.support.kinds import attempt, call

sent = sys.stdin.buffer.read()
outcomes = [attempt(call, pickle.loads(sent), argument) for argument in ("1", "x", 2, 3)]
print(*(getattr(outcome, "code", outcome) for outcome in outcomes))
"""


def in_a_worker(tool):
    """Each of the worker's calls unpickles the tool anew, as a pool does for each task."""
    sent = cloudpickle.dumps(tool)
    done = subprocess.run([sys.executable, "-c", WORKER], input=sent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().split()


def stacked(kind, **options):
    def double(number: int) -> int:
        return 2 * number

    return guard(
        kind.make(double),
        retry=Retry(2, on=ConnectionError),
        circuit_breaker=CircuitBreaker(),
        rate_limit=RateLimiter(calls_per_second=1000),
        concurrency_limit=ConcurrencyLimiter(2),
        timeout=30,
        cost=1,
        budget=Budget(max_cost=2),
        verify_response=True,
        **options,
    )


def test_a_worker_has_every_layer_and_its_own_state_in_memory(kind):
    tool = stacked(kind)
    call(tool, 1)
    assert in_a_worker(tool) == ["2", "validation_failed", "4", "budget_exceeded"]


@pytest.mark.parametrize("options", [{"cache": Cache(60)}, {"at_most_once": True}])
def test_layers_that_keep_results_travel_too(single, options):
    assert in_a_worker(stacked(single, **options))[::2] == ["2", "4"]


def test_a_shared_store_goes_along(single, tmp_path):
    configure(store=f"sqlite:///{tmp_path}/guard.db?timeout=20")
    tool = stacked(single)
    call(tool, 1)
    assert in_a_worker(tool) == ["2", "validation_failed", "budget_exceeded", "budget_exceeded"]


def test_a_copy_in_the_same_process_shares_the_originals_state(kind):
    tool = stacked(kind)
    copy = pickle.loads(cloudpickle.dumps(tool))
    assert inspect.signature(copy) == inspect.signature(tool)
    assert (call(tool, 1), call(copy, 2)) == (2, 4)
    assert isinstance(attempt(call, copy, 3), BudgetExceededError)


@pytest.mark.parametrize(
    "options",
    [{"timeout": 5}, {"max_retries": 1}, {"store": "redis"}],
    ids=lambda options: next(iter(options)),
)
def test_under_trio_the_error_says_that_asyncio_is_needed(options, redis_server):
    trio = optional.module("trio")
    if "store" in options:
        options = {"budget": Budget(max_tool_calls=5, store=f"{redis_server.url}?timeout=20")}

    @guard(**options)
    async def tool():
        raise ConnectionError

    with pytest.raises(ConfigurationError, match="trio"):
        trio.run(tool)
    with session(), pytest.raises(ConnectionError):
        asyncio.run(tool())
