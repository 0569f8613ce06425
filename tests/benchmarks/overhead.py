"""What the layers add to a trivial tool, beside the peers, in one run.

    python -m tests.benchmarks.overhead --awesome-python PATH

pyresilience must be installed here. awesome-agentguard also imports as `agentguard`, so it needs
an environment of its own; PATH is that environment's interpreter.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path

import pyresilience
from pydantic import validate_call

from agentguard import Budget, Cache, CircuitBreaker, LoopDetector, RateLimiter, guard, session
from tests.benchmarks.timing import best_of, time_async, time_sync

ENOUGH = 10**9

AWESOME = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from timing import time_async, time_sync
from agentguard import guard
from agentguard.core.types import BudgetConfig, CircuitBreakerConfig, RateLimitConfig

def add(a: int, b: int) -> int: return a + b
async def async_add(a: int, b: int) -> int: return a + b

for line in sys.stdin:
    is_async = line.strip() == "async"
    tool = guard(
        validate_input=True, max_retries=3, circuit_breaker=CircuitBreakerConfig(),
        rate_limit=RateLimitConfig(calls_per_second={ENOUGH}, burst={ENOUGH}),
        budget=BudgetConfig(max_cost_per_session={ENOUGH}, cost_per_call=0.01),
    )(async_add if is_async else add)
    print((time_async if is_async else time_sync)(tool, 200)(), flush=True)
"""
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


def their_stack(tool):
    return pyresilience.resilient(
        retry=pyresilience.RetryConfig(max_attempts=4),
        circuit_breaker=pyresilience.CircuitBreakerConfig(),
        rate_limiter=pyresilience.RateLimiterConfig(max_calls=ENOUGH, period=1),
    )(tool)


def ask(process, line):
    def one_round():
        print(line, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return one_round


def time_import(python, folder):
    """Both sides load from compiled bytecode, as they do once installed."""
    command = [python, "-E", "-X", f"pycache_prefix={folder}", "-c", IMPORT]
    return lambda: float(subprocess.check_output(command, cwd=folder)) * 1e6


def cases(awesome):
    """Yield each case's name and goal, our timer and the peer's."""
    timeout = pyresilience.resilient(timeout=pyresilience.TimeoutConfig(seconds=10))
    cache = pyresilience.resilient(cache=pyresilience.CacheConfig(ttl=3600))
    for kind, tool, timer in (("sync", add, time_sync), ("async", async_add, time_async)):
        pairs = {
            "retry + breaker + limiter": (
                2,
                our_stack(tool, validate_input=False),
                their_stack(tool),
            ),
            "the same + validation": (2, our_stack(tool), validate_call(their_stack(tool))),
            "cache hit": (1.5, guard(tool, validate_input=False, cache=Cache(3600)), cache(tool)),
        }
        for name, (goal, ours, theirs) in pairs.items():
            yield f"{name}, {kind}", goal, timer(ours, 2000), timer(theirs, 1000)
        if awesome:
            ours = our_stack(tool, budget=Budget(max_cost=ENOUGH), cost=0.01)
            yield (
                f"the same + validation + budget, {kind}",
                15,
                timer(ours, 2000),
                ask(awesome, kind),
            )
    for kind, goal, tool, timer in (
        ("async", 3, suspending_add, time_async),
        ("sync", 1.2, add, time_sync),
    ):
        ours = guard(tool, validate_input=False, timeout=10)
        yield f"timeout, {kind}", goal, timer(ours, 500), timer(timeout(tool), 500)


def loop_detection(rounds, repeating):
    """Return what watching adds to a call with a small result, in microseconds."""
    numbers = iter(range(ENOUGH))
    tool = guard(lambda order: {"id": next(numbers), "status": "shipped"})
    timer = time_sync(lambda: tool("A-1" if repeating else next(numbers)), 2000, ())

    def inside(detector):
        def one_round():
            with session(loop_detector=detector):
                return timer()

        return one_round

    watched, unwatched = best_of(rounds, inside(LoopDetector()), inside(False))
    return watched - unwatched


def report(name, goal, ours, theirs):
    verdict = "met" if theirs / ours >= goal else "MISSED"
    print(f"{name:42}{ours:10.2f}{theirs:11.2f}{theirs / ours:7.2f}x  {goal}x {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--awesome-python")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    print(f"{'microseconds a call':42}{'ours':>10}{'peer':>11}{'ratio':>8}  goal")
    with tempfile.TemporaryDirectory() as folder:
        awesome = options.awesome_python and subprocess.Popen(
            [options.awesome_python, "-c", AWESOME],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
        )
        for name, goal, *rivals in cases(awesome):
            report(name, goal, *best_of(options.rounds, *rivals))
        if awesome:
            awesome.communicate()
            rivals = [time_import(p, folder) for p in (sys.executable, options.awesome_python)]
            report("import agentguard", 2, *best_of(10, *rivals))
    print(f"a bare tool that suspends once: {best_of(20, time_async(suspending_add, 500))[0]:.2f}")
    for name, repeating in (("a new call", False), ("a repeat with a new result", True)):
        print(f"loop detection adds, to {name}: {loop_detection(options.rounds, repeating):.2f}")


if __name__ == "__main__":
    main()
