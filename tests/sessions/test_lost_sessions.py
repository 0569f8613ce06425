"""A call that may have lost its session does not run."""

import asyncio
import contextlib
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from agentguard import (
    Approval,
    AtMostOnce,
    Budget,
    Cache,
    ConfigurationError,
    configure,
    current_session,
    guard,
    session,
)
from tests.support.kinds import PATIENCE, Script, attempt, in_background


def elsewhere(function, *args):
    """Call it on a new thread, which has no session."""
    return in_background(function, *args).result(PATIENCE)


def is_lost(outcome):
    return isinstance(outcome, ConfigurationError) and "lost its session" in str(outcome)


MATTERS = {
    "a cost limit": ({"cost": 1}, lambda: session(budget=Budget(max_cost=5))),
    "a limit for each call": ({"cost": 1}, lambda: session(budget=Budget(max_cost_per_call=5))),
    "a limit on calls": ({}, lambda: session(budget=Budget(max_tool_calls=5))),
    "a cache": ({"cache": Cache(60)}, session),
    "a cache, with a tenant": ({"cache": Cache(60)}, lambda: session(tenant="a")),
    "keys": ({"at_most_once": True}, lambda: session("chat")),
    "business keys": ({"at_most_once": AtMostOnce(key=lambda _: 1)}, lambda: session(tenant="a")),
    "approvals": ({"approval": True}, lambda: session("chat")),
}
DOES_NOT_MATTER = {
    "no limit": ({"cost": 1}, lambda: session("chat", tenant="a")),
    "a free tool": ({}, lambda: session(budget=Budget(max_cost=5))),
    "a limit on models": ({"cost": 1}, lambda: session(budget=Budget(max_total_tokens=5))),
    "a cache for all": ({"cache": Cache(60, per="all")}, lambda: session(tenant="a")),
    "business keys, no tenant": ({"at_most_once": AtMostOnce(key=lambda _: 1)}, session),
    "an approver": ({"approval": Approval(approver=lambda _: True)}, session),
}


@pytest.mark.parametrize("case", MATTERS)
def test_a_call_is_refused_while_a_session_that_would_matter_is_open(single, case):
    options, open_session = MATTERS[case]
    script = Script("ran")
    tool = single.guard(script, **options)
    with open_session():
        assert is_lost(elsewhere(tool))
    assert script.calls == 0
    assert not is_lost(elsewhere(tool))


@pytest.mark.parametrize("case", DOES_NOT_MATTER)
def test_a_call_that_no_open_session_would_affect_runs(single, case):
    options, open_session = DOES_NOT_MATTER[case]
    with open_session():
        assert elsewhere(single.guard(Script("ran"), **options)) == "ran"


def test_the_message_gives_the_fix_and_does_not_name_the_other_caller(kind):
    tool = kind.guard(Script("ran"), cost=1)
    with session("chat-77", tenant="acme", budget=Budget(max_cost=5)):
        message = str(elsewhere(tool))
    assert "run.bind(work)" in message and "GuardSessionMiddleware" in message
    assert "acme" not in message and "chat-77" not in message


def test_an_inner_session_with_no_limit_does_not_hide_the_outer_ones():
    tool = guard(lambda: "ran", cost=1)
    with session(budget=Budget(max_cost=5)), session():
        assert is_lost(elsewhere(tool))


def test_a_transparent_session_does_not_make_up_for_a_lost_one():
    tool = guard(lambda: "ran", cost=1)

    def resume():
        with session(approved=["some-id"]):
            return tool()

    with session(budget=Budget(max_cost=5)):
        assert is_lost(elsewhere(resume))


def test_a_raw_thread_runs_in_the_session_only_if_it_is_bound():
    tool, outcomes = guard(lambda: current_session().tenant, cost=1), []

    def work():
        outcomes.append(attempt(tool))

    with session(tenant="a", budget=Budget(max_cost=5)) as run:
        for target in (work, run.bind(work)):
            thread = threading.Thread(target=target)
            thread.start()
            thread.join()
    assert (is_lost(outcomes[0]), outcomes[1], run.usage.cost) == (True, "a", 1)


def test_a_pools_thread_keeps_nothing_of_the_session_that_it_served():
    tool = guard(lambda: current_session().tenant, cost=1)
    with ThreadPoolExecutor(1) as pool:
        for tenant in "ab":
            with session(tenant=tenant, budget=Budget(max_cost=5)) as run:
                assert pool.submit(run.bind(tool)).result() == tenant
                assert is_lost(pool.submit(attempt, tool).result())
        assert pool.submit(current_session).result() is None


def test_bound_work_that_outlives_its_block_is_still_charged_and_still_counts_as_open():
    tool = guard(lambda: "ran", cost=1)
    with session(budget=Budget(max_cost=5)) as run:
        work = run.bind(lambda: (tool(), elsewhere(tool)))
    ran, lost = elsewhere(work)
    assert (ran, is_lost(lost), run.usage.cost) == ("ran", True, 1)


async def test_to_thread_carries_the_session_and_run_in_executor_does_not():
    tool = guard(lambda: "ran", cost=1)
    async with session(budget=Budget(max_cost=5)) as run:
        assert await asyncio.to_thread(tool) == "ran"
        assert is_lost(await asyncio.get_running_loop().run_in_executor(None, attempt, tool))
    assert run.usage.cost == 1


async def test_another_tasks_session_on_this_loop_is_not_a_lost_one():
    tool, entered, finish = guard(lambda: "ran", cost=1), asyncio.Event(), asyncio.Event()

    async def request():
        async with session(budget=Budget(max_cost=5)) as run:
            entered.set()
            await finish.wait()
        return run.usage.cost

    task = asyncio.create_task(request())
    await entered.wait()
    assert tool() == "ran"
    finish.set()
    assert await task == 0


async def test_a_session_that_a_finished_task_left_open_is_a_lost_one():
    tool, stack = guard(lambda: "ran", cost=1), contextlib.ExitStack()

    async def open_it():
        stack.enter_context(session(budget=Budget(max_cost=5)))

    await asyncio.create_task(open_it())
    await asyncio.sleep(0)
    with stack:
        assert is_lost(attempt(tool))
    assert tool() == "ran"


async def test_a_task_for_each_item_is_charged_even_after_the_block_has_ended():
    @guard(cost=1)
    async def tool():
        return current_session().tenant

    async with session(tenant="a", budget=Budget(max_cost=3)) as run:
        tasks = [asyncio.create_task(tool()) for _ in range(5)]
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert (outcomes.count("a"), run.usage.cost) == (3, 3)


@guard(cost=1)
def paid_for_by():
    return getattr(current_session(), "tenant", None)


def in_own_session(tenant):
    with session(tenant=tenant):
        return paid_for_by()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_does_not_serve_as_the_tenant_that_it_was_forked_under():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with session(tenant="a", budget=Budget(max_cost=5)):
            assert is_lost(pool.submit(paid_for_by).exception())
        assert is_lost(pool.submit(paid_for_by).exception())
        assert pool.submit(in_own_session, "b").result() == "b"


def test_a_session_cannot_be_sent_to_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")
    with session(tenant="a") as run, pytest.raises(ConfigurationError, match="in the worker"):
        cloudpickle.dumps(run.bind(paid_for_by))


def test_a_program_can_require_a_session_for_every_call(kind):
    script = Script("ran")
    tool = kind.guard(script)
    configure(require_session=True)
    with pytest.raises(ConfigurationError, match="require_session=True"):
        tool()
    with session():
        assert (tool(), script.calls) == ("ran", 1)


def test_a_program_can_mix_calls_with_and_without_sessions():
    tool = guard(lambda: "ran", cost=1)
    configure(require_session=False)
    with session(budget=Budget(max_cost=5)):
        assert elsewhere(tool) == "ran"
        configure(require_session=None)
        assert is_lost(elsewhere(tool))


def test_require_session_is_a_flag():
    with pytest.raises(ConfigurationError, match="require_session"):
        configure(require_session="yes")
