"""Times the interfaces that `scaling` leaves out: frameworks, the loop, stores and the command.

    python -m tests.benchmarks.interfaces [WORD]

WORD picks a part (frameworks, loop, stores, command), a framework or one of its cases.
"""

import functools
import itertools
import logging
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import agentguard as ag
from agentguard.agent import ModelReply, ToolRequest
from tests.benchmarks import frameworks
from tests.benchmarks.scaling import ENOUGH, add, stack
from tests.benchmarks.timing import best_of, time_async, time_sync
from tests.support.kinds import attempt
from tests.support.redis import RedisServer


def agent_run(steps, tools, size, run):
    """Return a timer of one run, with a model that takes no time."""

    def model(messages, tools):
        step = len(messages) // 2
        call = ToolRequest("tool_0", {"number": step})
        return ModelReply(tool_calls=[call]) if step < steps else "Done"

    async def async_model(messages, tools):
        return model(messages, tools)

    def tool(number: int) -> str:
        return "x" * size

    async def async_tool(number: int) -> str:
        return tool(number)

    is_async, box = run is ag.arun_agent, ag.Toolbox(policy=ag.Policy(**stack()))
    for number in range(tools):
        box.add(async_tool if is_async else tool, name=f"tool_{number}")
    arguments = async_model if is_async else model, box, "Go"
    return (time_async if is_async else time_sync)(run, 1, arguments, {"max_steps": steps})


def loop():
    print("| Run | Tools | Each result, characters | 1 step, µs | 10, µs a step | 100 |")
    for run, tools, size in itertools.product((ag.run_agent, ag.arun_agent), (1, 40), (20, 20_000)):
        lengths = 1, 10, 100
        times = best_of(5, *(agent_run(steps, tools, size, run) for steps in lengths))
        figures = " | ".join(f"{t / steps:,.0f}" for t, steps in zip(times, lengths, strict=True))
        print(f"| `{run.__name__}` | {tools} | {size:,} | {figures} |", flush=True)


def on_threads(call, threads, calls=640):
    def one_round():
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            list(pool.map(lambda _: time_sync(call, calls // threads, ())(), range(threads)))
            return (time.perf_counter() - began) / calls * 1e6

    return one_round


def store_cases():
    """Yield each case's name, a call, and the type of what that must give or raise."""
    numbers = itertools.count()

    def tool(function=add, **options):
        return ag.guard(function, name=f"tool_{next(numbers)}", **options)

    for name, made, outcome in [
        ("Breaker, limiter and budget", tool(**stack()), int),
        ("Concurrency limit", tool(concurrency_limit=ag.ConcurrencyLimiter(64)), int),
        (
            "Queue for 4 slots",
            tool(concurrency_limit=ag.ConcurrencyLimiter(4, max_queued=ENOUGH)),
            int,
        ),
        ("At most once, duplicate", tool(at_most_once=True), int),
        ("Refused: rate", tool(rate_limit=ag.RateLimiter(calls_per_hour=1)), ag.RateLimitError),
        ("Refused: budget", tool(budget=ag.Budget(max_tool_calls=1)), ag.BudgetExceededError),
        (
            "Refused: open circuit",
            tool(lambda a, b: 1 / 0, circuit_breaker=ag.CircuitBreaker(1)),
            ag.CircuitOpenError,
        ),
        ("Refused: needs approval", tool(approval=True), ag.ApprovalRequired),
    ]:
        yield name, functools.partial(attempt, made, 1, 2), outcome
    once = tool(at_most_once=True)
    yield "At most once, first", lambda: once(next(numbers), 2), int


def stores():
    print("| µs a call | Memory, 1 thread | 64 | SQLite, 1 | 64 | Redis, 1 | 64 |")
    table = {}
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        for url in (f"sqlite:///{folder}/guard.db", redis.url, "memory://"):
            ag.configure(store=url)
            for name, call, outcome in store_cases():
                call()
                assert isinstance(call(), outcome)
                times = best_of(3, on_threads(call, 1), on_threads(call, 64))
                table.setdefault(name, []).extend(times)
    for name, times in table.items():
        print(f"| {name} | {' | '.join(f'{t:,.0f}' for t in times[-2:] + times[:-2])} |")


def command():
    print("| Command | ms |")
    with tempfile.TemporaryDirectory() as folder:

        def python(*arguments):
            line = [sys.executable, *arguments]
            subprocess.run(line, cwd=folder, check=True, capture_output=True)

        python(
            "-c",
            "import agentguard as ag; ag.configure(record='t.db', store='sqlite:///s.db');"
            "ag.guard(lambda: 1, name='one', budget=ag.Budget(max_tool_calls=9))()",
        )
        lines = {"python -c pass": ("-c", "pass")} | {
            f"agentguard {words}": ("-m", "agentguard.cli", *words.split())
            for words in (
                "--help",
                "stats t.db",
                "stats t.db --json",
                "report t.db",
                "store list --store sqlite:///s.db",
            )
        }
        times = best_of(5, *(time_sync(python, 1, line) for line in lines.values()))
    for name, microseconds in zip(lines, times, strict=True):
        print(f"| `{name}` | {microseconds / 1000:.0f} |")


def main(word=""):
    logging.disable()
    parts = [part for part in (loop, stores, command) if word in ("", part.__name__)]
    if not (word and parts):
        frameworks.compare(word)
    for part in parts:
        print()
        part()


if __name__ == "__main__":
    main(*sys.argv[1:])
