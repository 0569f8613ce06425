"""Reserved is not spent: who waits for a reservation, for how long, and who does not."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentguard import Budget, BudgetExceededError, Cost, ToolTimeoutError, guard, session
from agentguard.core.waiting import LINES
from tests.stores.conftest import store, use  # noqa: F401

PRICE = Cost(0.6, actual=lambda value: 0.01)
FOREVER = 1e6


@pytest.fixture
async def holding():
    """Starts a call that holds $0.60 until the test ends."""
    release, tasks = asyncio.Event(), []

    async def start(budget=None):
        started = asyncio.Event()

        @guard(cost=PRICE, budget=budget)
        async def hold():
            started.set()
            await release.wait()

        tasks.append(asyncio.create_task(hold()))
        await started.wait()

    yield start
    release.set()
    await asyncio.gather(*tasks)


async def pause():
    await asyncio.sleep(0)


async def test_calls_that_fit_take_turns_and_all_run(store):  # noqa: F811
    budget, seen = Budget(max_cost=1, name="turns"), []

    @guard(cost=PRICE, budget=budget)
    async def work():
        seen.append(budget.usage.cost)
        await pause()

    await asyncio.gather(*(work() for _ in range(10)))
    assert max(seen) <= 1
    assert (budget.usage.cost, LINES) == (0.1, {})


def test_threads_that_wait_are_refused_only_once_it_is_really_spent():
    budget = Budget(max_cost=0.7)
    work = guard(lambda: threading.Event().wait(0.002), cost=PRICE, budget=budget)
    with ThreadPoolExecutor(8) as pool:
        errors = [f.exception() for f in [pool.submit(work) for _ in range(20)]]
    assert [error.is_spent for error in errors if error] == [True] * 9
    assert budget.usage.cost == 0.11


async def test_a_refusal_tells_reserved_from_spent_and_ends_no_run(store, holding):  # noqa: F811
    with session("one", budget=Budget(max_cost=1, max_wait=0.01)):
        guard(lambda: 1, cost=0.1)()
        await holding()
        with pytest.raises(BudgetExceededError, match=r"reserved \$0.6") as refusal:
            await guard(pause, cost=PRICE)()
        error = refusal.value
        assert (error.spent, error.reserved, error.ends_the_run) == (0.1, 0.6, False)
        assert "Try again" in error.feedback
        with pytest.raises(BudgetExceededError) as refusal:
            await guard(pause, cost=0.95)()
        assert refusal.value.ends_the_run


async def test_every_waiter_keeps_its_deadline(holding):
    budget = Budget(max_cost=1, max_wait=FOREVER)
    await holding(budget)
    first = asyncio.create_task(guard(pause, cost=PRICE, budget=budget)())
    await pause()
    with pytest.raises(ToolTimeoutError):
        await guard(pause, cost=PRICE, budget=budget, deadline=0.01)()
    first.cancel()
    await asyncio.wait([first])
    assert (budget.usage.cost, LINES) == (0.6, {})


async def test_a_credit_lets_a_waiter_in(holding):
    budget = Budget(max_cost=1, max_wait=FOREVER)
    await holding(budget)
    waiter = asyncio.create_task(guard(pause, cost=PRICE, budget=budget)())
    await pause()
    budget.credit(0.2)
    await waiter
    assert budget.usage.cost == 0.61


def test_a_call_does_not_wait_for_its_caller_or_for_its_threads_stream():
    budget = Budget(max_cost=1, max_wait=FOREVER)
    inner = guard(lambda: 1, cost=PRICE, budget=budget)

    @guard(cost=PRICE, budget=budget)
    def items():
        yield 1

    stream = items()
    next(stream)
    with pytest.raises(BudgetExceededError):
        inner()
    list(stream)
    with pytest.raises(BudgetExceededError):
        guard(lambda: inner(), cost=PRICE, budget=budget, timeout=FOREVER)()


async def test_a_sync_call_does_not_block_the_loop_that_it_would_wait_for(holding):
    budget = Budget(max_cost=1, max_wait=FOREVER)
    await holding(budget)
    with pytest.raises(BudgetExceededError):
        guard(lambda: 1, cost=PRICE, budget=budget)()


async def test_two_calls_do_not_wait_for_each_others_callers():
    budget, both = Budget(max_cost=1.3, max_wait=FOREVER), asyncio.Barrier(2)
    inner = guard(pause, cost=PRICE, budget=budget)

    @guard(cost=PRICE, budget=budget)
    async def outer():
        await both.wait()
        try:
            await inner()
        except BudgetExceededError:
            return "refused"
        return "ran"

    assert sorted(await asyncio.gather(outer(), outer())) == ["ran", "refused"]


async def test_a_reservation_that_is_never_settled_comes_to_count_as_spent(clock, holding):
    budget = Budget(max_cost=1, max_wait=FOREVER)
    await holding(budget)
    clock.advance(1200)
    with pytest.raises(BudgetExceededError) as refusal:
        await guard(pause, cost=PRICE, budget=budget)()
    assert (refusal.value.spent, refusal.value.reserved) == (0.6, 0)
