"""What the layers add to a trivial tool, beside the peers, in one run.

Run it as `python -m tests.benchmarks.overhead`, with the `benchmark` extra.
"""

import argparse
import asyncio
import functools
import subprocess
import sys
import tempfile

import grit
import nopanic
import pyresilience
from pydantic import validate_call

from agentguard import (
    Budget,
    Cache,
    CircuitBreaker,
    ConcurrencyLimiter,
    Cost,
    LoopDetector,
    RateLimiter,
    guard,
    session,
)
from tests.benchmarks.timing import best_of, time_async, time_sync

ENOUGH = 10**9
IMPORT = "import time; t = time.perf_counter(); import agentguard; print(time.perf_counter() - t)"


def add(a: int, b: int) -> int:
    return a + b


async def async_add(a: int, b: int) -> int:
    return a + b


async def suspending_add(a: int, b: int) -> int:
    await asyncio.sleep(0)
    return a + b


def our_stack(tool, **more):
    limiter = RateLimiter(calls_per_second=ENOUGH)
    return guard(tool, max_retries=3, circuit_breaker=CircuitBreaker(), rate_limit=limiter, **more)


def their_stacks(tool):
    """Return retry, breaker and limiter under pydantic's validation, by peer."""
    stacks = {
        "grit": grit.retry(4)(grit.breaker()(grit.limiter(ENOUGH)(tool))),
        "nopanic": nopanic.retry(4)(nopanic.circuit_breaker()(nopanic.rate_limit(ENOUGH)(tool))),
        "pyresilience": pyresilience.resilient(
            retry=pyresilience.RetryConfig(max_attempts=4),
            circuit_breaker=pyresilience.CircuitBreakerConfig(),
            rate_limiter=pyresilience.RateLimiterConfig(max_calls=ENOUGH, period=1),
        )(tool),
    }
    return {peer: validate_call(stack) for peer, stack in stacks.items()}


def in_session(timer, **settings):
    def one_round():
        with session(**settings):
            return timer()

    return one_round


def refused(tool):
    """Return a function of the tool's kind that passes it a word for a number."""

    def call(a, b):
        try:
            tool("many", b)
        except Exception:
            return

    async def async_call(a, b):
        try:
            await tool("many", b)
        except Exception:
            return

    return async_call if asyncio.iscoroutinefunction(tool) else call


def comparisons(tool, timer):
    """Yield each case's name and goal, our timer and the peers'."""
    each = functools.partial(timer, calls=1000)
    stacks, budget = their_stacks(tool), Budget(max_cost=ENOUGH)
    peers = {peer: each(stack) for peer, stack in stacks.items()}
    yield "retry, breaker, limiter and validation", 1.3, each(our_stack(tool)), peers

    priced = our_stack(tool, cost=0.01)
    yield "the same in a session with a budget", 1, in_session(each(priced), budget=budget), peers

    by_name = functools.partial(each, args=(), kwargs={"a": 1, "b": 2})
    peers = {peer: by_name(stack) for peer, stack in stacks.items()}
    yield "the same, called by name", 1, in_session(by_name(priced), budget=budget), peers

    ours = in_session(each(guard(tool, validate_input=False, cache=Cache(3600))))
    theirs = pyresilience.resilient(cache=pyresilience.CacheConfig(ttl=3600))(tool)
    yield "a cache hit in a session", 1.5, ours, {"pyresilience": each(theirs)}

    ours, theirs = (timer(refused(wrap(tool)), 300) for wrap in (guard, validate_call))
    yield "a refused argument", 0.25, ours, {"pydantic": theirs}

    slow, goal = (add, 1.1) if tool is add else (suspending_add, 3.3)
    ours = timer(guard(slow, validate_input=False, timeout=10), 300)
    theirs = pyresilience.resilient(timeout=pyresilience.TimeoutConfig(seconds=10))(slow)
    yield "a timeout", goal, ours, {"pyresilience": timer(theirs, 300)}


def unmatched():
    """Yield the name and the timer of each case for which no peer does the same work."""
    priced = guard(add, cost=0.01)

    def one_request(a, b):
        with session(budget=Budget(max_cost=1)):
            priced(a, b)

    yield "opening a session with a budget, and one call", time_sync(one_request, 300)
    for name, options in {
        "a concurrency limit": {"concurrency_limit": ConcurrencyLimiter(4)},
        "a breaker that goes by a failure rate": {
            "circuit_breaker": CircuitBreaker(failure_rate=0.5)
        },
        "a price that is settled afterwards": {"cost": Cost(0.02, lambda _: 0.01)},
    }.items():
        yield f"{name}, in a session", in_session(time_sync(guard(add, **options), 300))
    yield "a bare tool that suspends once", time_async(suspending_add, 300)


def loop_detection(rounds, repeating):
    """Return what watching adds to a call with a small result, in microseconds."""
    numbers = iter(range(ENOUGH))
    tool = guard(lambda order: {"count": next(numbers), "status": "shipped"})
    timer = time_sync(lambda: tool("A-1" if repeating else next(numbers)), 1000, ())
    rivals = (in_session(timer, loop_detector=detector) for detector in (LoopDetector(), False))
    watched, unwatched = best_of(rounds, *rivals)
    return watched - unwatched


def import_time():
    """Return the milliseconds that it takes from compiled bytecode, as once it is installed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-E", "-X", f"pycache_prefix={folder}", "-c", IMPORT]
        return min(float(subprocess.check_output(command, cwd=folder)) for _ in range(10)) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    print(f"{'microseconds a call':50}{'ours':>7}{'peer':>7}{'ratio':>8}  goal")
    for kind, tool, timer in (("sync", add, time_sync), ("async", async_add, time_async)):
        for name, goal, our_timer, peers in comparisons(tool, timer):
            ours, *others = best_of(rounds, our_timer, *peers.values())
            theirs, peer = min(zip(others, peers, strict=True))
            verdict = "met" if theirs / ours >= goal else "MISSED"
            figures = f"{ours:7.2f}{theirs:7.2f}{theirs / ours:7.2f}x"
            print(f"{f'{name}, {kind}':50}{figures}  {goal}x {verdict} ({peer})")
    for name, timer in unmatched():
        print(f"{name:50}{best_of(rounds, timer)[0]:7.2f}")
    for name, repeating in (("a new call", False), ("a repeat with a new result", True)):
        print(f"{f'loop detection adds, to {name}':50}{loop_detection(rounds, repeating):7.2f}")
    print(f"import agentguard: {import_time():.0f} ms")


if __name__ == "__main__":
    main()
