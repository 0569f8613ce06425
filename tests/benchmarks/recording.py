"""What recording adds to a call, whether processes lose any, and how fast a large trace is read.

    python -m tests.benchmarks.recording --awesome-python PATH

awesome-agentguard also imports as `agentguard`; PATH is the interpreter of its own environment.
"""

import argparse
import contextlib
import logging
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agentguard import Budget, Recorder, configure, guard, session
from agentguard.observability.trace import open_trace
from agentguard.testing import FakeClock
from tests.benchmarks.timing import best_of, time_sync

CALLS = 5000
AWESOME = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
from timing import time_sync
from agentguard import guard

@guard
def add(a: int, b: int) -> int: return a + b

for _ in sys.stdin:
    print(time_sync(add, {CALLS})(), flush=True)
"""


@guard
def add(a: int, b: int) -> int:
    return a + b


def recording(recorder, *, with_writing):
    def one_round():
        configure(record=recorder)
        began = time.perf_counter()
        time_sync(add, CALLS)()
        if with_writing:
            recorder.flush()
        elapsed = time.perf_counter() - began
        configure(record=None)
        return elapsed / CALLS * 1e6

    return one_round


def overhead(folder, awesome_python, rounds):
    plain = Recorder(folder / "plain.db")
    full = Recorder(folder / "full.db", arguments=True, results=True)
    rivals = {
        "bare @guard": time_sync(add, CALLS),
        "recorded, in the caller": recording(plain, with_writing=False),
        "recorded, with all writing": recording(plain, with_writing=True),
        "with arguments and results, in the caller": recording(full, with_writing=False),
        "with arguments and results, with all writing": recording(full, with_writing=True),
    }
    with contextlib.ExitStack() as stack:
        if awesome_python:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            peer = subprocess.Popen([awesome_python, "-c", AWESOME], cwd=folder, **pipes)
            stack.enter_context(peer)

            def ask_peer():
                print(file=peer.stdin, flush=True)
                return float(peer.stdout.readline())

            rivals["awesome-agentguard's bare @guard"] = ask_peer
        for name, microseconds in zip(rivals, best_of(rounds, *rivals.values()), strict=True):
            print(f"{name:48}{microseconds:7.2f} µs a call")


def work(path, calls):
    configure(record=path)
    for number in range(calls):
        add(number, 1)


def sharing(path):
    workers = [multiprocessing.Process(target=work, args=(path, 25_000)) for _ in range(4)]
    began = time.perf_counter()
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    elapsed = time.perf_counter() - began
    with open_trace(path) as trace:
        (kept,) = trace.select("count(DISTINCT call_id)").fetchone()
    print(f"4 processes made 100,000 calls in {elapsed:.1f} s; the file has {kept:,}")


def fill(path, calls):
    """Record 40 tools over a week, in sessions of 20 calls of which 1,000 are open at a time."""
    draw = random.Random(0)

    def body():
        clock.advance(draw.expovariate(1 / 0.6))
        if draw.random() < 0.03:
            raise ConnectionError("connection reset")

    tools = [guard(body, name=f"tool_{n}", cost=n / 10_000, max_retries=n % 2) for n in range(40)]
    configure(record=path)
    budget = Budget(max_cost=0.05)
    with FakeClock() as clock:
        for number in range(calls // 4):
            name = f"chat-{number // 5000}-{number % 1000}"
            with session(name, tenant=f"tenant-{number % 50}", budget=budget):
                for tool in draw.choices(tools, k=4):
                    with contextlib.suppress(Exception):
                        tool()
    configure(record=None)


def reading(path):
    page = path.with_suffix(".html")
    with open_trace(path) as trace:
        (calls,) = trace.select("count(*)").fetchone()
    print(f"{calls:,} calls take {path.stat().st_size / 1e6:.0f} MB")

    def timer(name, *more):
        def one_round():
            began = time.perf_counter()
            command = [sys.executable, "-m", "agentguard.cli", name, path, *more]
            subprocess.run(command, check=True, capture_output=True)
            return time.perf_counter() - began

        return one_round

    for command in (["stats"], ["sessions"], ["show", "chat-0-7"], ["report", "-o", page]):
        print(f"agentguard {command[0]:10}{best_of(3, timer(*command))[0]:6.2f} s")
    print(f"the page takes {page.stat().st_size / 1e3:.0f} kB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--awesome-python")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--calls", type=int, default=1_000_000, help="in the large trace")
    parser.add_argument("--trace", type=Path, help="keep the large trace here, or use it again")
    options = parser.parse_args()
    logging.disable()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        overhead(folder, options.awesome_python, options.rounds)
        sharing(folder / "shared.db")
        large = options.trace or folder / "large.db"
        if not large.exists():
            fill(large, options.calls)
        reading(large)


if __name__ == "__main__":
    main()
