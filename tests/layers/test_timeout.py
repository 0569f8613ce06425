"""T1-T3."""

import asyncio
import contextlib
import contextvars
import subprocess
import sys
import threading

import pytest

from agentguard import (
    Budget,
    CircuitBreaker,
    ConcurrencyLimiter,
    ConcurrencyLimitError,
    Cost,
    ToolTimeoutError,
    current_call,
    guard,
)
from agentguard.core import threads
from tests.support.kinds import PATIENCE, Gate, Script, attempt, in_background, together, until


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_the_caller_returns_while_the_tool_still_hangs_from_any_thread(kind, gate, limit):
    breaker = CircuitBreaker(failure_threshold=1)
    tool = kind.guard(Script(gate), circuit_breaker=breaker, **{limit: 0.2})
    error = in_background(tool).result(PATIENCE)
    assert (type(error), error.timeout, error.tool_name) == (ToolTimeoutError, 0.2, "tool")
    assert limit in error.message
    assert breaker.state == "open" or not error.started


def test_context_variables_reach_the_tool(kind):
    variable = contextvars.ContextVar("variable")
    variable.set("seen")
    assert kind.guard(lambda: variable.get(), timeout=20)() == "seen"


def test_an_abandoned_thread_runs_to_its_end_and_keeps_its_slot_until_then(gate):
    limiter, budget, steps = ConcurrencyLimiter(1), Budget(max_cost=9), []
    cost = Cost(1, actual=lambda value: 4)

    @guard(timeout=0.02, concurrency_limit=limiter, budget=budget, cost=cost)
    def transfer():
        steps.append("debit")
        gate.hold()
        steps.append(("credit", current_call().time_left))

    assert isinstance(attempt(transfer), ToolTimeoutError)
    assert isinstance(attempt(transfer), ConcurrencyLimitError)
    gate.open()
    until(lambda: not limiter.running)
    assert (steps, budget.usage.cost) == (["debit", ("credit", 0)], 4)


def test_healthy_calls_never_queue_behind_hung_or_busy_ones(gate):
    hung = guard(gate.hold, timeout=0.02)
    assert {type(error) for error in together(40, hung)} == {ToolTimeoutError}
    everyone = threading.Barrier(40)
    assert sorted(together(40, guard(everyone.wait, timeout=PATIENCE))) == list(range(40))


def test_abandoned_threads_are_capped_for_each_tool(gate):
    hung = guard(gate.hold, timeout=0.02)
    together(threads.MAX_ABANDONED, hung)
    error = attempt(hung)
    assert (type(error), error.max_running) == (ConcurrencyLimitError, 64)
    assert guard(lambda: "other", timeout=20)() == "other"
    gate.open()
    until(lambda: attempt(hung) == "done")


def test_idle_workers_retire_and_abandoned_ones_let_the_process_exit():
    program = """
import threading, time, agentguard
from agentguard.core import threads
threads.IDLE_SECONDS = 0.01
agentguard.guard(lambda: 1, timeout=20)()
while threading.active_count() > 1:
    time.sleep(0.01)
try:
    agentguard.guard(threading.Event().wait, timeout=0.01)()
except agentguard.TimeoutError:
    print("left")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout.strip()) == (0, b"left")


async def test_an_async_tool_is_cancelled_and_the_task_is_left_clean():
    steps = []

    @guard(timeout=0.01)
    async def slow():
        try:
            await asyncio.sleep(PATIENCE)
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")

    with pytest.raises(ToolTimeoutError):
        await slow()
    assert (steps, asyncio.current_task().cancelling()) == (["cleaned up"], 0)


@pytest.mark.parametrize("as_it_times_out", [False, True])
async def test_an_outer_cancellation_stays_a_cancellation(as_it_times_out):
    @guard(timeout=0.01 if as_it_times_out else 20, max_retries=2, idempotent=True)
    async def slow():
        if as_it_times_out:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(PATIENCE)
        task.cancel()
        await asyncio.sleep(PATIENCE)

    task = asyncio.create_task(slow())
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_tool_that_answers_its_cancellation_keeps_its_result():
    @guard(timeout=0.01)
    async def best_effort():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(PATIENCE)
        return "partial"

    assert (await best_effort(), asyncio.current_task().cancelling()) == ("partial", 0)


async def test_calls_that_share_a_timer_each_get_their_own_time(gate):
    patient, hasty = (guard(gate.hold_async, timeout=seconds) for seconds in (PATIENCE, 0.01))
    waiting = [asyncio.create_task(patient()) for _ in range(20)]
    await asyncio.sleep(0)
    for _ in range(3):
        with pytest.raises(ToolTimeoutError):
            await hasty()
    gate.open()
    assert await asyncio.gather(*waiting) == ["done"] * 20


def test_an_inner_guards_time_left_respects_the_outer_deadline(kind, clock):
    inner = guard(lambda: current_call().time_left, timeout=1000)

    def outer():
        clock.advance(400)
        return inner()

    assert 50 < kind.guard(outer, deadline=500)() <= 100
    assert guard(lambda: current_call().time_left)() is None


async def test_a_task_that_outlives_the_call_is_not_bound_by_its_limits(clock):
    @guard
    async def later():
        return current_call().time_left

    @guard(timeout=20, deadline=20)
    async def start():
        return asyncio.create_task(later())

    assert await (await start()) is None
