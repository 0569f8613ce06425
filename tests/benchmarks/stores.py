"""Measures the shared stores: `python -m tests.benchmarks.stores`. It starts its own servers."""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from pathlib import Path

import limits
import limits.aio.storage
import limits.aio.strategies

from agentguard import Budget, CircuitBreaker, RateLimiter, configure, guard
from tests.benchmarks.timing import best_of, time_sync
from tests.support import databases
from tests.support.redis import DURABLE, Proxy, RedisServer, cluster

PER_HOUR = 10**7
TASKS = 32
STRATEGIES = ("FixedWindow", "SlidingWindowCounter", "MovingWindow")


def add(a: int, b: int) -> int:
    return a + b


async def async_add(a: int, b: int) -> int:
    return a + b


def limited(function):
    name = f"limited_{function.__name__}"
    return guard(function, name=name, rate_limit=RateLimiter(calls_per_hour=PER_HOUR))


def fully_guarded(function):
    return guard(
        function,
        circuit_breaker=CircuitBreaker(),
        rate_limit=RateLimiter(calls_per_hour=PER_HOUR),
        cost=0.001,
        budget=Budget(max_cost=10**6),
    )


def count_round_trips(server, calls=200):
    with Proxy(server) as proxy:
        configure(store=proxy.url)
        tool = fully_guarded(add)
        tool(1, 2)
        before = proxy.round_trips
        time_sync(tool, calls)()
        print(f"Round trips a call: {(proxy.round_trips - before) / calls:g}")


def time_tasks(runner, function, calls, tasks):
    async def caller():
        for _ in range(calls // tasks):
            await function(1, 2)

    async def one_round():
        began = time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(tasks)))
        return (time.perf_counter() - began) / calls * 1e6

    return lambda: runner.run(one_round())


def compare_with_limits(server, rounds, calls=128):
    configure(store=server.url)
    rate = limits.RateLimitItemPerHour(PER_HOUR)

    def rivals(strategies, storage):
        limiters = {name: getattr(strategies, f"{name}RateLimiter")(storage) for name in STRATEGIES}
        return [lambda a, b, n=name: limiters[n].hit(rate, n) for name in STRATEGIES]

    storage = limits.storage.RedisStorage(server.url)
    blocking = [limited(add), fully_guarded(add), *rivals(limits.strategies, storage)]
    storage = limits.aio.storage.RedisStorage(f"async+{server.url}", implementation="redispy")
    awaited = [
        limited(async_add),
        fully_guarded(async_add),
        *rivals(limits.aio.strategies, storage),
    ]
    print(f"\nµs a call: our limiter, with breaker and budget too; limits' {', '.join(STRATEGIES)}")
    with asyncio.Runner() as runner:
        for label, timers in {
            "sync": [time_sync(function, calls) for function in blocking],
            "1 task": [time_tasks(runner, function, calls, 1) for function in awaited],
            f"{TASKS} tasks": [time_tasks(runner, function, calls, TASKS) for function in awaited],
        }.items():
            times = best_of(rounds, *timers)
            figures = "".join(f"{figure:8.1f}" for figure in times)
            ratios = " and ".join(f"{min(times[2:]) / ours:.2f}" for ours in times[:2])
            print(f"{label:10}{figures}   {ratios} times as fast as the fastest")


def work(url, tasks, seconds, barrier, counts):
    """Call for that long, and report how many calls ended."""
    configure(store=url)
    tool = fully_guarded(async_add if tasks else add)
    calls = 0

    async def caller(ends_at):
        nonlocal calls
        while time.perf_counter() < ends_at:
            await tool(1, 2) if tasks else tool(1, 2)
            calls += 1

    async def callers():
        await tool(1, 2) if tasks else tool(1, 2)
        barrier.wait()
        ends_at = time.perf_counter() + seconds
        await asyncio.gather(*(caller(ends_at) for _ in range(tasks or 1)))

    asyncio.run(callers())
    counts.put(calls)


def throughput(url, processes, tasks, seconds, server):
    """Return calls a second, and the server's microseconds of processor time for each."""
    context = multiprocessing.get_context("fork")
    barrier, counts = context.Barrier(processes + 1), context.Queue()
    arguments = url, tasks, seconds, barrier, counts
    workers = [context.Process(target=work, args=arguments) for _ in range(processes)]
    for worker in workers:
        worker.start()
    barrier.wait(60)
    began, used = time.perf_counter(), processor_time(server)
    calls = sum(counts.get(timeout=60) for _ in workers)
    elapsed, used = time.perf_counter() - began, processor_time(server) - used
    for worker in workers:
        worker.join()
    return calls / elapsed, used / calls * 1e6


def processor_time(server):
    if server is None:
        return 0
    used = server.client.info("cpu")
    return used["used_cpu_sys"] + used["used_cpu_user"]


def measure_throughput(stores, seconds, rounds):
    print("\nBreaker, limiter and budget, calls a second in 1, 2, 4 and 8 processes")
    for name, (url, server) in stores.items():
        for tasks in (0, TASKS):
            best = [
                max(throughput(url, processes, tasks, seconds, server) for _ in range(rounds))
                for processes in (1, 2, 4, 8)
            ]
            figures = "".join(f"{calls:8.0f}" for calls, _ in best)
            cost = f"   Redis uses {best[-1][1]:.0f} µs a call at 8" if server else ""
            print(f"{name:16}{f'{tasks} tasks' if tasks else '1 thread':10}{figures}{cost}")


def measure_cost(stores, rounds, calls=64):
    print("\nBreaker, limiter and budget in one process: µs a call, and calls a second")
    with asyncio.Runner() as runner:
        for name, url in stores.items():
            configure(store=url)
            timers = (
                time_sync(fully_guarded(add), calls),
                time_tasks(runner, fully_guarded(async_add), 4 * calls, TASKS),
            )
            alone, crowd = (f"{cost:8.1f}{1e6 / cost:9.0f}" for cost in best_of(rounds, *timers))
            print(f"{name:16}1 thread{alone}   {TASKS} tasks{crowd}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1, help="of each throughput round")
    parser.add_argument("--rounds", type=int, default=3, help="of each throughput figure")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(folder) as plain,
        RedisServer(folder, *DURABLE) as durable,
        cluster(folder) as nodes,
        databases.postgres(durable=True) as port,
    ):
        count_round_trips(plain)
        compare_with_limits(plain, rounds=30)
        stores = {
            "SQLite": (f"sqlite:///{Path(folder, 'guard.db')}", None),
            "Redis": (plain.url, plain),
            "Redis, durable": (durable.url, durable),
            "Postgres": (f"postgresql://postgres@{databases.HOST}:{port}/postgres", None),
        }
        urls = {name: url for name, (url, _) in stores.items()}
        measure_cost({"Memory": "memory://", **urls, "Redis Cluster": nodes[0].url}, rounds=15)
        if options.rounds:
            measure_throughput(stores, options.seconds, options.rounds)


if __name__ == "__main__":
    main()
