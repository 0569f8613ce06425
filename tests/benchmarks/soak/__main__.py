"""Soaks a support agent on four workers and a store, kills workers, and checks the guarantees.

    python -m tests.benchmarks.soak [--seconds N] [--store STORE] [--without GUARD]

It needs Linux and the store's server, and exits with 1 if a check fails.
"""

import argparse
import collections
import contextlib
import math
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.benchmarks.soak import checks, terms
from tests.benchmarks.soak.world import World
from tests.support import databases
from tests.support.llm_server import LLMServer
from tests.support.redis import DURABLE, RedisServer, Replicated

KILL_EVERY = 4
WARM_UP = 30


def vitals_of(worker):
    lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    status = {name: values for name, *values in map(str.split, lines)}
    return int(status["VmRSS:"][0]) / 1024, int(status["Threads:"][0])


class Fleet(contextlib.ExitStack):
    """Four workers. One is never killed, so that its memory and threads can be watched."""

    def __init__(self, arguments):
        super().__init__()
        self.kills = 0
        self._command = [sys.executable, "-m", "tests.benchmarks.soak.worker", *arguments]
        self._lock = threading.Lock()
        self._next_kill = 0
        self._workers = [self._start() for _ in range(4)]

    def kill_if_due(self, process_id):
        """Called at the worst moment: a refund has been paid, and its answer not yet sent."""
        with self._lock:
            for worker in self._workers[1:]:
                if worker.pid == process_id and time.monotonic() > self._next_kill:
                    worker.kill()
                    self._workers.remove(worker)
                    self._workers.append(self._start())
                    self._next_kill = time.monotonic() + KILL_EVERY
                    self.kills += 1

    def watch(self, seconds):
        """Return the first worker's megabytes and threads over time, once it is warm."""
        vitals, began = [], time.monotonic()
        try:
            while (elapsed := time.monotonic() - began) < seconds:
                with self._lock:
                    if any(worker.poll() is not None for worker in self._workers):
                        sys.exit("A worker ended by itself.")
                if elapsed > WARM_UP:
                    vitals.append(vitals_of(self._workers[0]))
                time.sleep(0.25)
        finally:
            with self._lock:
                self._next_kill = math.inf
        return vitals

    def _start(self):
        worker = self.enter_context(subprocess.Popen(self._command))
        self.callback(worker.kill)
        return worker


@contextlib.contextmanager
def store_of(kind, folder, seconds):
    """Give the workers' URL. Sentinel is told to fail over a third of the way through."""
    if kind == "postgres":
        with databases.postgres(durable=True) as port:
            yield f"postgresql://postgres@{databases.HOST}:{port}/postgres"
    elif kind == "redis":
        with RedisServer(folder, *DURABLE) as redis:
            yield redis.url
    else:
        with Replicated(folder) as servers:
            timer = threading.Timer(seconds / 3, servers.fail_over)
            timer.daemon = True
            timer.start()
            yield f"sentinel:{servers.sentinel.port}"
            if not servers.has_failed_over():
                sys.exit("Sentinel did not fail over.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--store", choices=("redis", "postgres", "sentinel"), default="redis")
    parser.add_argument("--without", choices=terms.GUARDS, help="to see its check fail")
    options = parser.parse_args()
    if options.seconds < 20:
        parser.error("--seconds must be at least 20, for every check to have something to judge")
    with (
        tempfile.TemporaryDirectory() as folder,
        store_of(options.store, folder, options.seconds) as url,
        World() as world,
        LLMServer(world.complete) as model,
        Fleet([url, world.url, model.url, options.without or ""]) as fleet,
    ):
        world.on_refund = fleet.kill_if_due
        vitals = fleet.watch(options.seconds)
    print(f"{fleet.kills} workers killed, {len(model.requests)} model requests")
    print("tickets:", dict(collections.Counter(world.outcomes)))
    print("shop:", dict(collections.Counter(seen.fault or "ok" for seen in world.requests)))
    verdicts = checks.verdicts(world, has_failover=options.store == "sentinel")
    if options.seconds >= 2 * WARM_UP:
        verdicts |= checks.flatness(vitals)
    else:
        print(f"Memory and threads are judged only in a run of {2 * WARM_UP} seconds or more.")
    for name, (has_held, finding) in verdicts.items():
        print(f"{'ok' if has_held else 'FAILED':8}{name:28}{finding}")
    return not all(has_held for has_held, _ in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
