"""L2."""

import asyncio

import pytest

from agentguard import ConcurrencyLimiter, ConcurrencyLimitError, ToolTimeoutError, guard
from agentguard.core.waiting import LINES
from tests.support.kinds import KINDS, Gate, Script, attempt, in_background, together, until


def test_sync_and_async_callers_share_one_limit(kind):
    gate, limiter = Gate(), ConcurrencyLimiter(4)
    holders = [in_background(k.guard(Script(gate), concurrency_limit=limiter)) for k in KINDS]
    gate.wait_for(4)
    tool = kind.guard(Script("ran"), concurrency_limit=limiter)
    error = attempt(tool)
    assert (type(error), error.max_running, error.max_queued) == (ConcurrencyLimitError, 4, 0)
    gate.open()
    assert [holder.result() for holder in holders] == ["done"] * 4
    assert (tool(), limiter.running) == ("ran", 0)


def test_a_crowd_of_threads_and_loops_all_get_their_turn_within_the_limit(kind):
    limiter = ConcurrencyLimiter(3, max_queued=40)
    tool = kind.guard(lambda: limiter.running, concurrency_limit=limiter)
    seen = [n for counts in together(40, lambda: [tool() for _ in range(3)]) for n in counts]
    assert (len(seen), max(seen) <= 3) == (120, True)


async def test_the_queue_is_bounded_first_come_and_a_cancelled_waiter_leaves_it():
    served, go = [], asyncio.Event()

    @guard(concurrency_limit=ConcurrencyLimiter(1, max_queued=3))
    async def tool(number):
        await go.wait()
        served.append(number)

    tasks = [asyncio.create_task(tool(number)) for number in range(4)]
    await asyncio.sleep(0)
    with pytest.raises(ConcurrencyLimitError):
        await tool("one too many")
    tasks[1].cancel()
    await asyncio.sleep(0)
    go.set()
    await tool("last")
    assert served == [0, 2, 3, "last"]


def test_a_waiter_gives_up_at_its_deadline_without_having_run(kind):
    gate, limiter, script = Gate(), ConcurrencyLimiter(1, max_queued=1), Script("ran")
    holder = in_background(guard(gate.hold, concurrency_limit=limiter))
    gate.wait_for()
    error = attempt(kind.guard(script, concurrency_limit=limiter, deadline=0.02, max_retries=2))
    gate.open()
    assert (type(error), error.started, error.timeout) == (ToolTimeoutError, False, 0.02)
    assert (script.calls, holder.result()) == (0, "done")


def test_a_waiter_whose_loop_has_closed_does_not_block_the_queue():
    gate, limiter = Gate(), ConcurrencyLimiter(1, max_queued=2)
    holder = in_background(guard(gate.hold, concurrency_limit=limiter))
    gate.wait_for()
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    stranded = loop.create_task(guard(gate.hold_async, concurrency_limit=limiter)())
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    gate.open()
    holder.result()
    assert guard(lambda: "ran", concurrency_limit=limiter, deadline=20)() == "ran"
    assert not stranded.done()


async def test_a_newcomer_does_not_take_a_freed_slot_from_a_waiter():
    served = []

    @guard(concurrency_limit=ConcurrencyLimiter(1, max_queued=2))
    async def tool(name):
        await asyncio.sleep(0)
        served.append(name)

    waiter = asyncio.create_task(tool("waiter"))
    await tool("first")
    await tool("newcomer")
    await waiter
    assert served == ["first", "waiter", "newcomer"]


def test_reset_frees_the_slots_and_wakes_the_queue():
    gate, limiter = Gate(), ConcurrencyLimiter(1, max_queued=1)
    stuck = in_background(guard(gate.hold, concurrency_limit=limiter))
    gate.wait_for()
    waiter = in_background(guard(lambda: "ran", concurrency_limit=limiter))
    until(lambda: LINES)
    limiter.reset()
    assert waiter.result() == "ran"
    gate.open()
    assert (stuck.result(), limiter.running) == ("done", 0)
