"""Real processes on one store, some of them killed."""

import collections
import multiprocessing
import subprocess
import sys
import time

import pytest

from agentguard import AtMostOnce, Budget, ConcurrencyLimiter, guard
from tests.stores.conftest import with_options
from tests.stores.fleet import Fleet, make_tool
from tests.support.kinds import PATIENCE, Gate, attempt, in_background, until

PROCESSES, THREADS = 8, 16
CROWD = PROCESSES * THREADS


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.stop()


def kill_mid_call(fleet, url, *tools):
    """Start a worker for each tool, and kill them all inside the tools' bodies."""
    victims = fleet.start(with_options(url, lease=0.3), len(tools))
    for victim, tool in zip(victims, tools, strict=True):
        fleet.flag(tool, "hold").touch()
        fleet.order([victim], tool)
    for victim, tool in zip(victims, tools, strict=True):
        until(lambda victim=victim, tool=tool: victim.pid in fleet.runs(tool))
        victim.kill()
        victim.join()
        fleet.flag(tool, "hold").unlink()


def fail_once(fleet, url, use, tool):
    use(url)
    fleet.flag(tool, "fail").touch()
    assert isinstance(attempt(make_tool(tool, fleet.folder / tool)), OSError)
    fleet.flag(tool, "fail").unlink()


def assert_one_probe(fleet, workers):
    before = len(fleet.runs("probe"))
    fleet.flag("probe", "hold").touch()
    fleet.order(workers, "probe", THREADS)
    until(lambda: len(fleet.runs("probe")) > before)
    prober = [worker for worker in workers if worker.pid == fleet.runs("probe")[-1]]
    others = [worker for worker in workers if worker not in prober]
    assert set(fleet.outcomes(others)) == {"CircuitOpenError"}
    assert len(fleet.runs("probe")) == before + 1
    fleet.flag("probe", "hold").unlink()
    assert "ok" in fleet.outcomes(prober)


def test_limits_hold_for_the_whole_fleet(fleet, url, use):
    workers = fleet.start(with_options(url), PROCESSES)
    spent = collections.Counter(fleet.run(workers, "spend", THREADS, 3))
    assert spent == {"ok": 100, "BudgetExceededError": 3 * CROWD - 100}
    assert fleet.run(workers, "refund", THREADS) == ["ok"] * CROWD
    assert fleet.run(workers, "rate", THREADS).count("ok") == 40
    assert [len(fleet.runs(tool)) for tool in ("spend", "refund", "rate")] == [100, 1, 40]

    fail_once(fleet, url, use, "probe")
    assert_one_probe(fleet, workers)
    fail_once(fleet, url, use, "trip")
    assert fleet.run(fleet.start(with_options(url), 1), "trip") == ["CircuitOpenError"]

    approval_id = attempt(make_tool("approve", fleet.folder / "approve")).approval_id
    assert fleet.run(workers, "approve", THREADS, approved=[approval_id]).count("ok") == 1


def test_a_killed_worker_loses_its_leases_and_nothing_is_repeated(fleet, url, use):
    fail_once(fleet, url, use, "probe")
    kill_mid_call(fleet, url, "spend", "refund", "probe", "slot")
    workers = fleet.start(with_options(url), PROCESSES)
    assert fleet.run(workers, "refund", THREADS) == ["OutcomeUnknownError"] * CROWD
    assert fleet.run(workers, "spend", THREADS).count("ok") == 99
    until(lambda: fleet.run(workers[:1], "slot") == ["ok"])
    assert_one_probe(fleet, workers)
    assert [len(fleet.runs(tool)) for tool in ("spend", "refund")] == [100, 1]


@pytest.mark.parametrize("fault", ["paused", "down"])
def test_nothing_is_overspent_or_repeated_while_redis_is_away(fleet, own_redis, fault):
    workers = fleet.start(with_options(own_redis.url, timeout=0.3, lease=600), PROCESSES)
    fleet.flag("refund", "hold").touch()
    fleet.order(workers[:2], "refund", THREADS)
    until(lambda: fleet.runs("refund"))
    fleet.order(workers[2:3], "spend", THREADS, 2)
    until(lambda: fleet.runs("spend"))
    with getattr(own_redis, fault)():
        fleet.flag("refund", "hold").unlink()
        fleet.order(workers[3:], "spend", THREADS, 2)
        time.sleep(0.6)
    assert set(fleet.outcomes(workers[:2])) == {"ok"}
    assert set(fleet.outcomes(workers[2:])) == {"ok", "BudgetExceededError"}
    assert len(fleet.runs("spend")) <= 100
    # What the refused calls had reserved comes back, so the whole dollar can be spent.
    until(lambda: fleet.run(workers, "spend") and len(fleet.runs("spend")) >= 100)
    assert "ok" not in fleet.run(workers, "spend", THREADS)
    assert [len(fleet.runs(tool)) for tool in ("spend", "refund")] == [100, 1]


def test_a_long_call_keeps_its_slot_and_its_key(url, use):
    store = use(url, lease=0.6)
    gate, limiter = Gate(), ConcurrencyLimiter(1)
    call = in_background(guard(lambda: gate.hold(), concurrency_limit=limiter, at_most_once=True))
    gate.wait_for()
    (slot,), (key,) = store.keys("slots:"), store.keys("once:")
    taken_at = store.peek(limiter.machine, slot)[1]
    until(lambda: max(store.peek(limiter.machine, slot)[0].leases.values()) > taken_at + 1.3)
    until(lambda: store.peek(AtMostOnce.machine, key)[0].lease_ends > taken_at + 1.3)
    gate.open()
    assert call.result() == "done"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_share_the_limit_with_their_busy_parent(shared):
    context = multiprocessing.get_context("fork")
    runs, budget = context.Value("i", 0), Budget(max_cost=1)

    @guard(cost=0.005, budget=budget)
    def tool():
        with runs.get_lock():
            runs.value += 1

    def spend():
        return [attempt(tool) for _ in range(50)]

    tool()
    busy = in_background(spend)
    children = [context.Process(target=spend) for _ in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join(PATIENCE)
    busy.result()
    assert [child.exitcode for child in children] == [0] * 4
    assert (runs.value, budget.usage.cost) == (200, 1)


EXITS_AT_ONCE = """
import asyncio, sys
from agentguard import ConcurrencyLimiter, configure, guard

@guard(concurrency_limit=ConcurrencyLimiter(1, name="slot"))
async def tool():
    asyncio.current_task().cancel()

async def main():
    await asyncio.wait([asyncio.create_task(tool())])

configure(store=sys.argv[1])
asyncio.run(main())
"""


def test_a_release_is_sent_before_the_process_exits(url, shared):
    subprocess.run([sys.executable, "-c", EXITS_AT_ONCE, with_options(url, lease=600)], check=True)
    assert ConcurrencyLimiter(1, name="slot").running == 0
