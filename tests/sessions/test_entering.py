"""Entering, nesting and leaving sessions, and what they leave behind."""

import asyncio
import contextvars
import gc
import tracemalloc

import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    ConfigurationError,
    Usage,
    current_session,
    guard,
    session,
)
from agentguard.algorithms.ledger import Ledger
from tests.support.kinds import attempt

paid = guard(lambda: current_session().tenant, name="paid", cost=1)


def test_another_tenants_session_cannot_be_entered_inside_one():
    with session(tenant="a") as outer:
        with pytest.raises(ConfigurationError, match="detached=True"), session(tenant="b"):
            pass
        with session("inner"), pytest.raises(ConfigurationError), session(tenant="b"):
            pass
        with session(tenant="a"):
            assert paid() == "a"
        assert (current_session(), outer.usage.cost) == (outer, 1)


def test_tenants_may_take_turns_inside_a_session_that_has_none():
    with session(budget=Budget(max_cost=5)) as job:
        for tenant in "ab":
            with session(tenant=tenant):
                assert paid() == tenant
    assert job.usage.cost == 2


async def test_a_worker_that_was_started_during_a_request_can_begin_afresh():
    async def worker():
        with session(tenant="b", detached=True) as job:
            return paid(), job.parent, job.deps, job.usage.cost

    with session(tenant="a", deps="a's", budget=Budget(max_cost=0.5)) as request:
        assert await asyncio.create_task(worker()) == ("b", None, None, 1)
    assert request.usage == Usage()


def test_leaving_in_another_context_changes_nothing_there():
    first = session(tenant="a")
    contextvars.copy_context().run(first.__enter__)
    with session(tenant="b") as second:
        first.__exit__(None, None, None)
        assert current_session() is second
    assert current_session() is None


def test_a_context_whose_session_was_left_from_another_is_no_longer_in_it():
    first = session(tenant="a").__enter__()
    contextvars.copy_context().run(first.__exit__, None, None, None)
    assert current_session() is None


def test_leaving_out_of_order_restores_only_what_that_entry_set():
    outer, inner = session("outer").__enter__(), session("inner").__enter__()
    outer.__exit__(None, None, None)
    assert current_session() is inner
    inner.__exit__(None, None, None)
    assert current_session() is None


async def test_tasks_may_be_inside_one_session_object_at_once():
    shared = session(tenant="a", budget=Budget(max_cost=3))

    async def work(pauses):
        async with shared:
            for _ in range(pauses):
                await asyncio.sleep(0)
            outcome = attempt(paid)
        return type(outcome), current_session()

    outcomes = await asyncio.gather(*map(work, [2, 1, 4, 3]))
    assert outcomes == [(str, None), (str, None), (BudgetExceededError, None), (str, None)]


def test_named_sessions_that_have_no_budget_and_spend_nothing_leave_nothing_behind():
    tool = guard(lambda: None)

    def serve(numbers):
        for number in numbers:
            with session(f"request-{number}", tenant="a") as run:
                tool()
        gc.collect()
        return run.usage.tool_calls, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (_, before), (calls, after) = serve(range(100)), serve(range(100, 2100))
    finally:
        tracemalloc.stop()
    assert (calls, (after - before) / 2000 < 10) == (1, True)


def test_no_one_call_sweeps_all_the_sessions_that_have_expired(clock, monkeypatch):
    def serve(name):
        with session(name):
            paid()

    for number in range(500):
        serve(f"old-{number}")
    clock.advance(31 * 86_400)
    looks, keep_until = [], Ledger.keep_until
    monkeypatch.setattr(Ledger, "keep_until", lambda *args: looks.append(1) or keep_until(*args))
    serve("new")
    assert 0 < len(looks) < 10
    for number in range(500):
        serve(f"new-{number}")
    assert session("old-7").usage == Usage()
