"""X1 and X2: threads, event loops, fork, and memory."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass

import pytest

from agentguard import (
    AtMostOnce,
    Budget,
    Cache,
    CircuitBreaker,
    ConcurrencyLimiter,
    Cost,
    LoopDetector,
    OutcomeUnknownError,
    RateLimiter,
    current_call,
    guard,
    session,
)
from agentguard.core.runtime import RUNTIME, Clock
from tests.support.kinds import PATIENCE, Gate, Script, attempt, in_background, together

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def stack(**more):
    return {
        "circuit_breaker": CircuitBreaker(),
        "rate_limit": RateLimiter(calls_per_second=1e9),
        "budget": Budget(max_cost=1e6),
        "cost": 0.01,
        "max_retries": 1,
    } | more


def in_child(check):
    """Return whether `check` holds in a forked child."""
    if (pid := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        os._exit(0 if attempt(check) is True else 1)
    return os.waitpid(pid, 0)[1] == 0


def test_no_lock_is_held_while_user_code_runs(single):
    other = guard(lambda: "free", **stack())

    def from_another_thread(*_):
        assert in_background(other).result(PATIENCE) == "free"
        return 1

    heard = []
    options = stack(
        cost=Cost(from_another_thread, from_another_thread),
        budget=Budget(max_cost=1, per=from_another_thread),
        cache=Cache(60, key=from_another_thread),
        on_event=lambda event: heard.append(from_another_thread()),
    )
    assert single.guard(from_another_thread, **options)() == 1
    assert len(heard) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
class TestFork:
    def test_children_of_a_busy_parent_do_not_deadlock(self):
        tool = guard(lambda: True, **stack(timeout=20, concurrency_limit=ConcurrencyLimiter(4)))
        stop = threading.Event()

        def hammer():
            while not stop.is_set():
                tool()

        threads = [in_background(hammer) for _ in range(4)]
        try:
            assert all(in_child(tool) for _ in range(10))
        finally:
            stop.set()
        assert [thread.result(PATIENCE) for thread in threads] == [None] * 4

    def test_a_child_gets_the_parents_slots_back_but_not_its_keys(self):
        gate = Gate()
        slots = {"concurrency_limit": ConcurrencyLimiter(1), "at_most_once": True}
        tool = guard(lambda x: gate.hold() if x == "held" else True, **slots)
        running = in_background(tool, "held")
        gate.wait_for()
        assert in_child(lambda: tool("other"))
        assert in_child(lambda: isinstance(attempt(tool, "held"), OutcomeUnknownError))
        gate.open()
        assert running.result(PATIENCE) == "done"

    def test_a_child_does_not_repeat_the_parents_call_ids(self):
        tool = guard(lambda: current_call().call_id)
        before = tool()
        assert in_child(lambda: tool()[:16] != before[:16])


def growth(work, times):
    """Return how many more objects are alive after doing the work that often."""

    def count_after_a_round():
        for _ in range(times):
            work()
        gc.collect()
        return len(gc.get_objects())

    warm = count_after_a_round()
    return count_after_a_round() - warm


def test_memory_stays_flat_over_successes_and_failures(caplog):
    caplog.set_level("ERROR", "agentguard")
    limits = stack(max_retries=0, concurrency_limit=ConcurrencyLimiter(1), timeout=20)
    tool = guard(lambda divisor: 1 / divisor, **limits)
    assert growth(lambda: (tool(1), attempt(tool, 0)), 1000) < 100


def test_memory_stays_flat_over_finished_anonymous_sessions():
    per_session = stack(
        budget=Budget(max_cost=1, per="session"),
        rate_limit=RateLimiter(calls_per_hour=10, per="session"),
        at_most_once=AtMostOnce(),
    )
    tool, detector = guard(lambda: [1], **per_session), LoopDetector()

    def one_session():
        with session(budget=Budget(max_cost=1), loop_detector=detector):
            tool()

    assert growth(one_session, 1000) < 100


def test_state_for_keys_that_have_expired_is_swept(clock):
    script = Script("fine")
    limiter = RateLimiter(calls_per_second=1, per=lambda call: call.call_id)
    tool = guard(script.body, rate_limit=limiter)
    assert growth(lambda: (tool(), clock.advance(1)), 3000) < 1000


def test_memory_stays_flat_over_instances_that_take_no_weak_references():
    @dataclass(slots=True)
    class Request:
        items: list

        @guard(cache=Cache(60, max_size=8))
        def total(self):
            return 1

    assert growth(lambda: Request([]).total(), 1000) < 300


def test_memory_stays_flat_over_spent_approvals():
    tool = guard(lambda: 1, approval=True)

    def approve():
        with session(), session(approved=[attempt(tool).approval_id]):
            tool()

    assert growth(approve, 300) < 100


async def test_a_tool_that_schedules_itself_builds_no_lineage():
    lineage = asyncio.get_running_loop().create_future()
    tasks = []

    @guard(timeout=20)
    async def tick(left):
        if left:
            tasks.append(asyncio.create_task(tick(left - 1)))
        else:
            lineage.set_result(list(current_call().outwards()))

    await tick(50)
    assert len(await lineage) <= 3


@pytest.mark.parametrize("scope", [contextlib.nullcontext, lambda: session("named")])
@pytest.mark.parametrize("per", ["all", lambda call: "one key"])
def test_only_one_thread_at_a_time_is_inside_a_decision(monkeypatch, scope, per):
    """Every decision reads the clock first, so a slow clock shows any overlap."""
    inside, overlaps = [], []

    def slow_clock():
        if sys._getframe(1).f_code.co_name == "run":
            inside.append(None)
            time.sleep(0.001)
            overlaps.append(len(inside) > 1)
            inside.pop()
        return 1.0

    monkeypatch.setattr(RUNTIME, "clock", Clock(now=slow_clock, wall=slow_clock))
    limits = {"rate_limit": RateLimiter(calls_per_hour=99, per=per), "budget": Budget(9, per=per)}
    tool = guard(lambda: 1, cost=0.01, **limits)

    def call():
        with scope():
            return tool() + tool()

    assert together(8, call) == [2] * 8
    assert len(overlaps) >= 16 and not any(overlaps)
