"""Worker processes that share a store, and call its tools from many threads when told to.

Each run of a tool's body adds a line to the file named after the tool. It fails if TOOL.fail
exists, and lasts for as long as TOOL.hold does.
"""

import contextlib
import logging
import multiprocessing
import os
import time
from pathlib import Path

from agentguard import (
    Approval,
    Budget,
    CircuitBreaker,
    ConcurrencyLimiter,
    RateLimiter,
    StoreUnavailableError,
    guard,
    session,
)
from tests.support.kinds import PATIENCE, attempt, together

OPTIONS = {
    "spend": lambda: {"cost": 0.01, "budget": Budget(max_cost=1)},
    "refund": lambda: {"at_most_once": True},
    "probe": lambda: {"circuit_breaker": CircuitBreaker(1, 0), "timeout": 100},
    "trip": lambda: {"circuit_breaker": CircuitBreaker(1, 3600)},
    "slot": lambda: {"concurrency_limit": ConcurrencyLimiter(1)},
    "rate": lambda: {"rate_limit": RateLimiter(calls_per_hour=1, burst=40)},
    "approve": lambda: {"approval": Approval()},
}


def make_tool(name, log):
    def body(order: int = 7) -> str:
        if Path(f"{log}.fail").exists():
            raise OSError("down")
        with open(log, "a") as runs:
            runs.write(f"{os.getpid()}\n")
        while Path(f"{log}.hold").exists():
            time.sleep(0.01)
        return "ok"

    return guard(body, name=name, **OPTIONS[name]())


class Fleet:
    """Starts workers on one store, and reads what their tools did."""

    def __init__(self, folder):
        self.folder = folder
        self.workers = []
        # Forks of a process that has only imported these start far sooner than new interpreters.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(
            [__name__, "pydantic.type_adapter", "redis", "structlog"]
        )

    def start(self, url, count):
        started = []
        for _ in range(count):
            ours, theirs = self._context.Pipe()
            worker = self._context.Process(target=serve, args=(url, self.folder, theirs))
            worker.start()
            theirs.close()
            worker.pipe = ours
            started.append(worker)
        self.workers += started
        self.outcomes(started)
        return started

    def order(self, workers, tool, threads=1, calls=1, approved=()):
        for worker in workers:
            worker.pipe.send((tool, threads, calls, approved))

    def outcomes(self, workers):
        return [outcome for worker in workers for outcome in worker.pipe.recv()]

    def run(self, workers, *order, **options):
        self.order(workers, *order, **options)
        return self.outcomes(workers)

    def flag(self, tool, flag):
        return self.folder / f"{tool}.{flag}"

    def runs(self, tool):
        """Return the process id of each run of the tool's body."""
        log = self.folder / tool
        return list(map(int, log.read_text().split())) if log.exists() else []

    def stop(self):
        for worker in self.workers:
            worker.kill()
            worker.join(PATIENCE)
            worker.pipe.close()


def serve(url, folder, pipe):
    os.environ["AGENTGUARD_STORE"] = url
    logging.disable()
    tools = {name: make_tool(name, folder / name) for name in OPTIONS}

    def call(name, approved):
        with session(approved=approved) if approved else contextlib.nullcontext():
            while isinstance(outcome := attempt(tools[name]), StoreUnavailableError):
                time.sleep(0.05)
        return outcome if outcome == "ok" else type(outcome).__name__

    def obey(name, threads, calls, approved):
        outcomes = together(threads, lambda: [call(name, approved) for _ in range(calls)])
        return [outcome for some in outcomes for outcome in some]

    pipe.send([])
    while True:
        pipe.send(obey(*pipe.recv()))
