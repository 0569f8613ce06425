"""Times each feature through each interface, and at two sizes, to show what grows too fast.

    python -m tests.benchmarks.scaling [WORD]

WORD picks the cases whose name holds it. The stores, the frameworks and the command have
benchmarks of their own.
"""

import asyncio
import collections
import contextlib
import itertools
import json
import logging
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel

import agentguard as ag
from tests.benchmarks.timing import best_of, time_async, time_sync
from tests.support.kinds import KINDS, attempt

ENOUGH = 10**9


class Row(BaseModel):
    id: int
    price: float


def add(a: int, b: int) -> int:
    return a + b


def stack():
    return {
        "max_retries": 2,
        "circuit_breaker": ag.CircuitBreaker(),
        "rate_limit": ag.RateLimiter(calls_per_second=ENOUGH),
        "budget": ag.Budget(max_cost=ENOUGH),
        "cost": 0.01,
    }


def to_the_end(kind, tool):
    """Return a timer for a tool of any kind. A stream has one item."""

    async def drain(*args):
        async for _ in tool(*args):
            pass

    if kind.is_async:
        return time_async(drain if kind.is_stream else tool, 500)
    return time_sync((lambda *args: list(tool(*args))) if kind.is_stream else tool, 500)


def inside(timer, *args, **kwargs):
    def one_round():
        with ag.session(*args, **kwargs):
            return timer()

    return one_round


def refused(tool, args=(1, 2)):
    attempt(tool, *args)
    return time_sync(lambda *args: attempt(tool, *args), 200, args)


def on_threads(tool, threads):
    def one_round():
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            list(pool.map(lambda _: time_sync(tool, 32_000 // threads)(), range(threads)))
            return (time.perf_counter() - began) / 32_000 * 1e6

    return one_round


def small_cases():
    """Yield each case's name and timer."""
    for kind in KINDS:
        yield f"stack, {kind}", to_the_end(kind, ag.guard(kind.make(add), **stack()))

    class Calculator:
        @ag.guard(**stack())
        def add(self, a: int, b: int) -> int:
            return a + b

    tool, numbers = ag.guard(add, **stack()), itertools.count()
    box = ag.Toolbox([tool])
    yield "stack, method", time_sync(Calculator().add, 500)
    yield "stack, by keyword", time_sync(tool, 500, (), {"a": 1, "b": 2})
    yield "stack, with a repair", time_sync(tool, 500, ("1", 2))
    yield "stack, in a session", inside(time_sync(tool, 500), budget=ag.Budget(ENOUGH))
    yield "stack, in a named session", inside(time_sync(tool, 500), "a", budget=ag.Budget(ENOUGH))
    yield "stack, in a new session", time_sync(inside(lambda: tool(1, 2)), 200, ())
    yield "stack, bound to a new session", time_sync(lambda: ag.session().bind(tool)(1, 2), 200, ())
    yield "stack, Toolbox.call", time_sync(box.call, 200, ("add", '{"a": 1, "b": 2}'))
    yield "stack, Toolbox.acall", time_async(box.acall, 100, ("add", '{"a": 1, "b": 2}'))
    yield "stack, 64 threads", on_threads(tool, 64)
    for name, options in {
        "Cost": {"cost": ag.Cost(1, lambda value: 0.5), "budget": ag.Budget(ENOUGH)},
        "limiter per key": {"rate_limit": ag.RateLimiter(calls_per_second=ENOUGH, per=lambda c: 1)},
        "concurrency limit": {"concurrency_limit": ag.ConcurrencyLimiter(4)},
        "verify_response": {"verify_response": True},
        "validate_output": {"validate_output": True},
        "approver": {"approval": ag.Approval(approver=lambda call: True)},
        "at_most_once, duplicate": {"at_most_once": True},
        "listener": {"on_event": lambda event: None},
    }.items():
        yield name, time_sync(ag.guard(add, **options), 200)
    for name, options in {"at_most_once": True, "cache": ag.Cache(60)}.items():
        first_time = ag.guard(add, **{name: options})
        yield f"{name}, first", time_sync(lambda f=first_time: f(next(numbers), 1), 200, ())
    yield "cache hit in a session", inside(time_sync(ag.guard(add, cache=ag.Cache(60)), 500))
    yield "refused: bad argument", refused(tool, ("x", 2))
    yield "refused: rate", refused(ag.guard(add, rate_limit=ag.RateLimiter(calls_per_hour=1)))
    yield "refused: budget", refused(ag.guard(add, budget=ag.Budget(max_tool_calls=0)))
    broken = ag.guard(lambda a, b: 1 / 0, circuit_breaker=ag.CircuitBreaker(1))
    yield "refused: open circuit", refused(broken)
    yield "failed", refused(ag.guard(lambda a, b: 1 / 0))
    yield "failed, one retry", refused(ag.guard(lambda a, b: 1 / 0, retry=ag.Retry(1, 0)))


def taking(hint, value, **options):
    def tool(x): ...

    tool.__annotations__ = {"x": hint}
    return lambda: attempt(ag.guard(tool, **options), value)


def returning(value, times=1, **options):
    def work():
        tool = ag.guard(lambda: value, **options)
        with ag.session(loop_detector=ag.LoopDetector()):
            for _ in range(times):
                tool()

    return work


def rows(count):
    return [{"id": n, "price": n / 4, "note": "x" * 60} for n in range(count)]


def live_sessions(count):
    tool, tenant = ag.guard(add, cost=0.01), str(time.monotonic())

    def work():
        alive = [ag.session(n, tenant=tenant, budget=ag.Budget(1)) for n in range(count)]
        for session in alive:
            with session:
                tool(1, 2)

    return work


def waiting_tasks(count, seconds=0, **options):
    async def tool():
        await asyncio.sleep(seconds)

    async def crowd():
        guarded = ag.guard(tool, **options)
        await asyncio.gather(*(guarded() for _ in range(count)), return_exceptions=True)

    return lambda: asyncio.run(crowd())


def decorated_tools(count):
    def work():
        policy = ag.Policy(**stack() | {"budget": ag.Budget(ENOUGH, name=str(time.monotonic()))})
        for tool in [ag.guard(add, name=f"add_{n}", policy=policy) for n in range(count)]:
            tool(1, 2)

    return work


def through_toolbox(hint, value):
    def tool(x):
        return x

    tool.__annotations__ = {"x": hint}
    box, text = ag.Toolbox([tool]), json.dumps({"x": value})
    return lambda: box.call("tool", text)


def stream_of(count):
    return lambda: collections.deque(ag.guard(lambda: (yield from range(count)), **stack())(), 0)


LARGE = {
    "text argument, characters": (10**6, lambda n: taking(str, "x" * n)),
    "text argument as a key, characters": (
        10**6,
        lambda n: taking(str, "x" * n, at_most_once=True),
    ),
    "list of ints": (10**5, lambda n: taking(list[int], list(range(n)))),
    "list of ints, as text": (10**5, lambda n: taking(list[int], str(list(range(n))))),
    "list of ints, each repaired": (10**5, lambda n: taking(list[int], list(map(str, range(n))))),
    "list of ints, each refused": (10**5, lambda n: taking(list[int], ["x"] * n)),
    "list of models, as dicts": (10**5, lambda n: taking(list[Row], rows(n))),
    "list of models": (10**5, lambda n: taking(list[Row], [Row(**row) for row in rows(n)])),
    "list of dicts as a cache key": (10**5, lambda n: taking(list, rows(n), cache=ag.Cache(9))),
    "Toolbox, list of ints": (10**5, lambda n: through_toolbox(list[int], list(range(n)))),
    "Toolbox, list of models": (9000, lambda n: through_toolbox(list[Row], rows(n))),
    "10 MB result, rows: watched": (10**5, lambda n: returning(rows(n), 3)),
    "10 MB result, rows: verified": (10**5, lambda n: returning(rows(n), verify_response=True)),
    "10 MB result, rows: miss and hit": (10**5, lambda n: returning(rows(n), 2, cache=ag.Cache(9))),
    "stream, items": (10**5, stream_of),
    "live sessions": (10**5, live_sessions),
    "tasks queued for a slot": (
        10**4,
        lambda n: waiting_tasks(n, concurrency_limit=ag.ConcurrencyLimiter(8, n), deadline=99),
    ),
    "tasks queued for a token": (
        10**4,
        lambda n: waiting_tasks(
            n, rate_limit=ag.RateLimiter(calls_per_second=1e6, burst=9, max_wait=99)
        ),
    ),
    "tasks waiting for a duplicate": (10**4, lambda n: waiting_tasks(n, at_most_once=True)),
    "tasks timing out": (10**4, lambda n: waiting_tasks(n, 99, timeout=0.001)),
    "decorated tools": (10**3, decorated_tools),
}


def milliseconds(make, size):
    work = make(size)
    return best_of(3, time_sync(work, 1, ()))[0] / 1000


def megabytes(make, size):
    work = make(size)
    tracemalloc.start()
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6


def main(word=""):
    logging.disable()
    print(f"{'small inputs':36}{'us a call':>10}")
    for name, timer in small_cases():
        if word in name:
            print(f"{name:36}{best_of(15, timer)[0]:10.1f}")
    print(f"\n{'large inputs':36}{'size':>10}{'ms':>9}{'x tenth':>9}{'peak MB':>9}{'x tenth':>9}")
    for name, (size, make) in LARGE.items():
        if word in name:
            line = f"{name:36}{size:10,}"
            for measure in (milliseconds, megabytes):
                tenth, whole = measure(make, size // 10), measure(make, size)
                line += f"{whole:9.1f}{whole / tenth:9.1f}"
            print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
