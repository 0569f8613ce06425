"""Redis and Postgres as people run them, and the programs that they are reached from."""

import asyncio
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis

from agentguard import (
    Approval,
    Budget,
    CircuitBreaker,
    CircuitOpenError,
    ConfigurationError,
    RateLimiter,
    StoreUnavailableError,
    guard,
    session,
)
from agentguard._support.ids import unique_id
from agentguard.algorithms.ledger import Ledger
from agentguard.stores.base import Step
from tests.stores.conftest import new_url
from tests.stores.test_outages import answered
from tests.support import databases, optional
from tests.support.kinds import Script, attempt, in_background, together, until
from tests.support.redis import HOST, Replicated, client_of_sentinel


def spender(limit=2, **options):
    return guard(lambda: "ok", name="spend", cost=1, budget=Budget(max_cost=limit, **options))


@pytest.mark.usefixtures("_redis_is_installed")
def test_nothing_runs_twice_across_a_sentinel_failover(tmp_path, use):
    paid = []
    refund = guard(lambda order: paid.append(order), at_most_once=True)
    with Replicated(tmp_path) as servers:
        use(client_of_sentinel(servers.sentinel.port))
        answered(refund, 0)
        servers.fail_over()
        until(lambda: attempt(refund, len(paid)) is None and servers.has_failed_over())
        answered(refund, len(paid))
        servers.old.kill()
        before = list(paid)
        for order in before:
            answered(refund, order)
    assert paid == before


@pytest.mark.usefixtures("_redis_is_installed")
def test_a_write_waits_for_the_replica_and_does_without_one_that_hangs(tmp_path, use):
    with Replicated(tmp_path) as servers:
        use(servers.old.url, timeout=1)
        tool = spender(9)
        with servers.new.paused():
            assert [answered(tool) for _ in range(5)] == ["ok"] * 5
        assert 1 <= servers.old.client.info("commandstats")["cmdstat_wait"]["calls"] < 5


@pytest.mark.parametrize("seed", range(2))
def test_a_prefix_lives_on_one_shard_whichever_node_is_named(cluster, use, seed):
    tool, prefix = spender(), unique_id()
    use(cluster[seed].url, prefix=prefix)
    tool()
    assert use(cluster[1 - seed].url, prefix=prefix).keys("") == ["budget:/spend:"]
    assert [attempt(tool) for _ in range(2)].count("ok") == 1
    assert sorted(bool(node.client.keys(f"{{{prefix}}}:*")) for node in cluster) == [False, True]


def test_a_cluster_client_serves_as_the_store(cluster, use):
    with redis.RedisCluster(HOST, cluster[0].port) as client:
        use(client)
        tool = spender()
        assert [attempt(tool) for _ in range(3)].count("ok") == 2


@pytest.mark.parametrize("denied", ["-@scripting", "-evalsha", "-zadd", "-info", "-set"])
def test_a_denied_command_is_named_with_rules_that_suffice(own_redis, use, denied):
    set_user = lambda *rules: own_redis.client.execute_command("ACL", "SETUSER", "app", *rules)  # noqa: E731
    set_user("on", ">secret", "~*", "+@all", denied)
    store, tool = use(own_redis.url.replace("//", "//app:secret@")), spender(period=86_400_000)
    with pytest.raises(ConfigurationError, match="ACL") as refused:
        tool()
    set_user("resetkeys", "-@all", *re.findall("`(.*)`", str(refused.value))[0].split())
    assert [attempt(tool) for _ in range(3)].count("ok") == 2
    assert len(store.keys("budget:")) == 1


async def test_a_crowd_of_large_results_goes_in_several_batches(shared, monkeypatch):
    sizes, send = [], shared.transport.send

    def counted(number, requests):
        sizes.append(len(receipts := send(number, requests)))
        return receipts

    @guard(at_most_once=True)
    async def report(number: int) -> str:
        return "x" * 600_000

    monkeypatch.setattr(shared.transport, "send", counted)
    await asyncio.gather(*map(report, range(6)))
    sizes.clear()
    assert set(map(len, await asyncio.gather(*map(report, range(6))))) == {600_000}
    assert max(sizes) <= 2


class SoftTimeLimit(Exception):
    pass


@pytest.mark.parametrize("error", [SoftTimeLimit, TimeoutError])
def test_a_signal_handlers_exception_reaches_the_program(own_redis, use, error):
    def handler(*_):
        raise error

    use(own_redis.url)
    (tool := spender(9))()
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        with own_redis.paused(), pytest.raises(error):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            tool()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert tool() == "ok"


GEVENT = """
import sys, time, gevent
from gevent import monkey
if sys.argv[2] == "first":
    monkey.patch_all()
from agentguard import *
configure(store=sys.argv[1])
budget = Budget(max_cost=99)
@guard(cost=1, budget=budget, deadline=60, concurrency_limit=ConcurrencyLimiter(3, 20))
def tool():
    time.sleep(0.001)
if sys.argv[2] == "later":
    monkey.patch_all()
gevent.joinall([gevent.spawn(tool) for _ in range(20)], raise_error=True)
print(budget.usage.cost)
"""


@pytest.mark.parametrize("patched", ["first", "later"])
def test_greenlets_share_a_store(url, patched):
    optional.module("gevent")
    command = [sys.executable, "-W", "ignore", "-c", GEVENT, url, patched]
    assert subprocess.check_output(command, text=True, timeout=60) == "20.0\n"


def test_a_breaker_that_is_held_open_stays_so_in_an_outage(own_redis, use):
    tool = guard(lambda: "ok", circuit_breaker=(breaker := CircuitBreaker()))
    use(own_redis.url, lease=14)
    breaker.open()
    use(own_redis.url)
    attempt(tool)
    with own_redis.down():
        assert isinstance(attempt(tool), CircuitOpenError)


def test_the_released_versions_limits_and_approvals_are_intact(tmp_path, use, clock):
    saved = shutil.copy(Path(__file__).parent / "data" / "format-1-limits.db", tmp_path)
    use(f"sqlite:///{saved}")
    search = guard(lambda: "ok", name="search", rate_limit=RateLimiter(calls_per_minute=5))
    assert [attempt(search) for _ in range(5)].count("ok") == 2
    with session(
        "chat",
        approved=["a73404550175367104a1d349450a6e3a3711f8179b628d18b453f718f8c7518fae6d5db8"],
    ):
        assert guard(lambda: "ok", name="wire", approval=Approval())() == "ok"


@pytest.fixture
def database(postgres_url):
    with optional.module("psycopg").connect(postgres_url, autocommit=True) as connection:
        yield connection


def test_one_tenants_lock_holds_up_only_that_tenant(request, use, database):
    use(url := new_url(request, "postgres"), timeout=0.5)
    budget = Budget(max_cost=9, per="tenant")
    tool = guard(lambda: "ok", cost=1, budget=budget, circuit_breaker=CircuitBreaker())

    def as_tenant(tenant):
        with session(tenant=tenant):
            return tool()

    answered(as_tenant, "slow")
    with database.transaction():
        database.execute("SELECT FROM agentguard_states WHERE key LIKE '%=slow' FOR UPDATE")
        assert isinstance(attempt(as_tenant, "slow"), StoreUnavailableError)
        use(url)
        assert as_tenant("quick") == "ok"


def test_a_commit_whose_reply_was_lost_is_found_again(request, use):
    store = use(new_url(request, "postgres"))
    spender()()
    cell = store.cell(Ledger, "budget:/spend:", Budget(max_cost=2).rules)
    charge = store.transport.prepare([Step(cell, Ledger.charge, (((0, 5),), True))], "admit")
    receipts = store.transport.send(100, [charge])
    store.transport.connect()
    assert store.transport.recall(100, [charge]) == receipts
    assert store.transport.recall(101, [charge]) is None


def test_connections_that_are_cut_leave_the_count_exact(request, use, database):
    use(new_url(request, "postgres"))
    tool = guard((script := Script("ok")).body, cost=1, budget=(budget := Budget(max_cost=999)))
    calls = in_background(together, 3, lambda: [attempt(tool) for _ in range(60)])
    while not calls.done():
        database.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = 'agentguard' AND state != 'idle'"
        )
        time.sleep(0.02)
    assert script.calls
    until(lambda: attempt(lambda: budget.usage.cost) == script.calls)


@pytest.mark.parametrize(
    "tenant", ["o'neil\\", "a\0b", "%s é😀", "".join(map(str, range(3000)))], ids=len
)
def test_any_id_is_a_key(shared, tenant):
    tool = spender(1, per="tenant")
    with session(tenant=tenant):
        assert [attempt(tool) for _ in range(2)].count("ok") == 1
    (key,) = shared.keys("budget:")
    assert shared.peek(Ledger, key)[0].used[0] == 10**12


def test_a_postgres_user_without_rights_is_told_what_to_grant(postgres_url, use, database):
    database.execute("CREATE ROLE guest LOGIN")
    use(postgres_url.replace("postgres@", "guest@"))
    with pytest.raises(ConfigurationError, match="GRANT"):
        spender()()


def test_workers_share_one_server_connection_of_a_pooler(postgres_url, use):
    with databases.pooler(postgres_url) as url:
        stores = [use(url, prefix="pooled", lease=lease) for lease in (11, 12, 13)]
        budgets = [Budget(max_cost=20, name="pooled", store=store) for store in stores]
        tools = [guard(lambda: "ok", cost=1, budget=budget) for budget in budgets]
        runs = [in_background(lambda t=t: [attempt(t) for _ in range(10)]) for t in tools]
        assert sum(run.result().count("ok") for run in runs) == 20
