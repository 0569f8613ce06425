"""A store that is down, hangs, or loses a reply."""

import asyncio
import contextlib
import sqlite3
import threading

import pytest

from agentguard import (
    Approval,
    Budget,
    CircuitBreaker,
    CircuitOpenError,
    CircuitState,
    ConcurrencyLimiter,
    ConcurrencyLimitError,
    Cost,
    RateLimiter,
    RateLimitError,
    StoreUnavailableError,
    ToolTimeoutError,
    guard,
    session,
)
from agentguard._support.ids import unique_id
from agentguard.stores import batcher
from tests.support.kinds import (
    SINGLE_VALUE_KINDS,
    Gate,
    Script,
    attempt,
    in_background,
    together,
    until,
)
from tests.support.redis import Proxy

TIMEOUT = 0.25


@contextlib.contextmanager
def write_locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture(params=["redis down", "redis paused", "sqlite locked"])
def outage(request, use, tmp_path):
    """Connects to a store, and returns a context manager within which it does not answer."""

    def begin(timeout=TIMEOUT):
        if request.param == "sqlite locked":
            store = use(f"sqlite:///{tmp_path}/guard.db", timeout=timeout)
            fault = write_locked(tmp_path / "guard.db")
        else:
            server = request.getfixturevalue("own_redis")
            store = use(server.url, timeout=timeout)
            fault = server.down() if request.param == "redis down" else server.paused()
        answered(lambda: store.peek(Budget.machine, "budget:"))
        return fault

    return begin


def answered(function, *args):
    """Return the function's first outcome that is not a `StoreUnavailableError`."""
    outcomes = []

    def has_answer():
        outcomes.append(attempt(function, *args))
        return not isinstance(outcomes[-1], StoreUnavailableError)

    until(has_answer)
    return outcomes[-1]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"cost": 1, "budget": Budget(max_cost=1)},
        lambda: {"at_most_once": True},
        lambda: {"approval": Approval()},
    ],
    ids=["budget", "at_most_once", "approval"],
)
def test_what_must_be_exact_refuses(outage, options):
    tool = guard((script := Script("ok")).body, name="refund", **options())
    with outage(), pytest.raises(StoreUnavailableError, match="'refund' did not run") as refused:
        tool()
    assert refused.value.tool_name == "refund"
    assert script.calls == 0


def test_a_refused_call_holds_nothing_once_the_store_is_back(outage, single):
    budget, script = Budget(max_cost=1), Script("ok")
    tool = single.guard(script, cost=1, budget=budget)
    once = single.guard(script, name="once", at_most_once=True)
    with outage():
        assert isinstance(attempt(tool if single.is_async else once), StoreUnavailableError)
    assert (answered(once), answered(tool), script.calls) == ("ok", "ok", 2)


def test_breakers_and_limiters_go_on_alone_and_say_so(outage, events):
    breaker = CircuitBreaker(failure_threshold=2, recovery_timeout=3600)
    limited = guard(lambda: "ok", name="limited", rate_limit=RateLimiter(calls_per_hour=2))
    failing = guard(Script(OSError()).body, circuit_breaker=breaker)
    with outage():
        assert [type(attempt(limited)) for _ in range(3)] == [str, str, RateLimitError]
        assert [event.name for event in events].count("store_unavailable") == 1
        until(lambda: isinstance(attempt(failing), CircuitOpenError))
    until(lambda: attempt(limited) == "ok")
    assert [event.name for event in events].count("store_recovered") >= 1


def test_a_breaker_shows_its_own_state_while_the_store_is_down(own_redis, use):
    use(own_redis.url)
    breaker = CircuitBreaker(failure_threshold=1, per="tenant")
    tool = guard(Script(OSError()).body, circuit_breaker=breaker)
    own_redis.kill()
    with session(tenant="acme"):
        attempt(tool)
    assert breaker.state is CircuitState.OPEN
    with pytest.raises(StoreUnavailableError):
        breaker.reset()


def test_slots_taken_before_an_outage_count_during_it(outage):
    gate, limiter = Gate(), ConcurrencyLimiter(1)
    tool = guard(lambda: gate.hold(), concurrency_limit=limiter)
    fault = outage()
    running = in_background(tool)
    gate.wait_for()
    with fault:
        assert isinstance(attempt(tool), ConcurrencyLimitError)
        gate.open()
        assert (running.result(), tool()) == ("done", "done")
    until(lambda: attempt(lambda: limiter.running) == 0)


def test_a_result_outlasts_a_failed_write(outage, single):
    gate, budget = Gate("receipt"), Budget(max_cost=1)
    cost = Cost(estimate=0.25, actual=lambda _: 0.5)
    tool = single.guard(script := Script(gate), at_most_once=True, cost=cost, budget=budget)
    fault = outage()
    first = in_background(answered, tool)
    gate.wait_for()
    with fault:
        gate.open()
        assert first.result() == "receipt"
    assert (answered(tool), script.calls) == ("receipt", 1)
    assert answered(lambda: budget.usage.cost) == 0.5


def test_spend_that_no_limit_bears_on_is_written_later(outage):
    tool = guard(lambda: "ok", cost=0.25, budget=Budget(max_cost=0.25), mode="observe")
    with outage(), session("chat") as run:
        assert [tool(), tool()] == ["ok", "ok"]
    assert answered(lambda: run.usage.cost) == 0.5


@pytest.mark.parametrize("outage", ["redis paused", "sqlite locked"], indirect=True)
async def test_the_event_loop_runs_while_the_store_hangs(outage):
    @guard(cost=1, budget=Budget(max_cost=1))
    async def tool():
        return "ok"

    with outage(timeout=20):
        task = asyncio.create_task(tool())
        for _ in range(5):
            await asyncio.sleep(0.005)
        assert not task.done()
    assert await task == "ok"


@pytest.mark.parametrize("outage", ["redis paused", "sqlite locked"], indirect=True)
def test_a_deadline_cuts_the_wait_for_the_store_short(outage, single):
    budget = Budget(max_cost=1)
    tool = single.guard(Script("ok"), cost=1, budget=budget, deadline=0.05)
    with outage(timeout=3600), pytest.raises(ToolTimeoutError):
        tool()
    until(lambda: budget.usage.cost == 0)


def test_a_restart_between_calls_goes_unnoticed(own_redis, use):
    use(own_redis.url)
    tool = guard(lambda: "ok", cost=1, budget=(budget := Budget(max_cost=5)))
    tool()
    with own_redis.down():
        pass
    tool()
    own_redis.client.script_flush()
    tool()
    assert budget.usage.cost == 3


@pytest.mark.parametrize("setting", [("maxmemory", 1), ("min-replicas-to-write", 1)], ids=str)
def test_a_server_that_takes_no_writes_is_an_outage(own_redis, use, setting):
    use(own_redis.url)
    tool = guard(lambda: "ok", cost=1, budget=(budget := Budget(max_cost=5)))
    own_redis.client.config_set(*setting)
    assert isinstance(attempt(tool), StoreUnavailableError)
    own_redis.client.config_set(setting[0], 0)
    assert (answered(tool), budget.usage.cost) == ("ok", 1)


@pytest.fixture
def proxy(redis_server, use):
    with Proxy(redis_server) as running:
        use(running.url, prefix=unique_id())
        yield running


def priced_once(single, budget):
    cost = Cost(estimate=0.25, actual=lambda _: 0.5)
    return single.guard(Script("first", "second"), at_most_once=True, cost=cost, budget=budget)


@pytest.mark.parametrize("operation", ["bid", "charge", "correct", "end"])
def test_a_command_whose_reply_was_lost_is_applied_once(proxy, single, operation):
    tool = priced_once(single, budget := Budget(max_cost=5))
    proxy.lose_reply_to(f'"{operation}",')
    assert (tool(), tool(), budget.usage.cost) == ("first", "first", 0.5)
    assert proxy.has_struck


@pytest.mark.parametrize("operation", ["charge", "correct"])
def test_a_command_that_arrives_after_it_was_sent_again_is_ignored(proxy, single, operation):
    tool = priced_once(single, budget := Budget(max_cost=5))
    proxy.hold_back(f'"{operation}",')
    assert tool() == "first"
    proxy.let_through()
    assert budget.usage.cost == 0.5


def test_breaker_limiter_and_budget_take_one_round_trip(proxy, single):
    tool = single.guard(
        Script("ok"),
        circuit_breaker=CircuitBreaker(),
        rate_limit=RateLimiter(calls_per_hour=100),
        cost=0.01,
        budget=Budget(max_cost=1),
    )
    tool()
    before = proxy.round_trips
    with session("chat", budget=Budget(max_cost=1)):
        tool()
    assert proxy.round_trips - before == 1


@pytest.mark.parametrize("outage", ["redis paused", "sqlite locked"], indirect=True)
def test_only_the_first_call_waits_out_the_timeout(outage):
    """If each of these calls waited for the timeout, the test would run out of time."""
    tool = guard(lambda: "ok", rate_limit=RateLimiter(calls_per_hour=5000))
    with outage():
        assert [tool() for _ in range(2000)] == ["ok"] * 2000


def test_threads_and_loops_keep_exact_count_while_connections_are_cut(proxy):
    budget, runs = Budget(max_cost=10_000, name="both"), []
    limiter = ConcurrencyLimiter(1000, name="both")
    cost = Cost(estimate=2, actual=lambda _: 1)
    options = {"cost": cost, "budget": budget, "concurrency_limit": limiter}

    def body(order):
        runs.append(order)
        if order % 7 == 0:
            proxy.lose_reply_to(('"charge",', '"correct",', '"release",')[order % 3])

    blocking, awaited = (guard(kind.make(body), **options) for kind in SINGLE_VALUE_KINDS)

    async def tasks():
        for wave in range(0, 60, 6):
            await asyncio.gather(*map(awaited, range(wave, wave + 6)), return_exceptions=True)

    loops = [in_background(asyncio.run, tasks()) for _ in range(2)]
    together(3, lambda: [attempt(blocking, order) for order in range(60)])
    assert [loop.result() for loop in loops] == [None, None]
    assert runs
    until(lambda: attempt(lambda: (budget.usage.cost, limiter.running)) == (len(runs), 0))


async def test_a_loop_that_blocks_holds_no_other_caller_up(shared):
    budget = Budget(max_cost=5, name="both")
    blocking, awaited = (
        guard(kind.make(lambda: "ok"), cost=1, budget=budget) for kind in SINGLE_VALUE_KINDS
    )
    await awaited()
    task = asyncio.create_task(awaited())
    await asyncio.sleep(0)
    assert (blocking(), await task, budget.usage.cost) == ("ok", "ok", 3)


def test_the_stores_thread_retires_when_idle_and_comes_back(url, use, monkeypatch):
    monkeypatch.setattr(batcher, "_RETIRE_AFTER", 0.01)
    use(url)
    tool = guard(lambda: "ok", cost=1, budget=Budget(max_cost=2), deadline=10)
    others = set(threading.enumerate())
    for _ in range(2):
        assert tool() == "ok"
        until(lambda: set(threading.enumerate()) <= others)
