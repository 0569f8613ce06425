"""A store that is emptied, rolled back, replaced, or may evict."""

import contextlib
import shutil
import sqlite3

import pytest

from agentguard import (
    Approval,
    AtMostOnce,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    RateLimiter,
    StoreUnavailableError,
    guard,
    session,
)
from agentguard.cli import main
from tests.stores.conftest import new_url
from tests.support import optional
from tests.support.kinds import Script, attempt, until


class Sqlite:
    def __init__(self, request):
        self.url = new_url(request, "sqlite")
        self._path = request.getfixturevalue("tmp_path") / "guard.db"
        self._copy = self._path.with_name("copy.db")

    def back_up(self):
        with (
            contextlib.closing(sqlite3.connect(self._path)) as source,
            contextlib.closing(sqlite3.connect(self._copy)) as copy,
        ):
            source.backup(copy)

    def empty(self):
        for path in self._path.parent.glob("guard.db*"):
            path.unlink()

    def restore(self):
        shutil.copy(self._copy, self._path)


class Redis:
    def __init__(self, request):
        server = request.getfixturevalue("own_redis")
        self.url, self._client = server.url, server.client

    def back_up(self):
        self._copy = {key: self._client.dump(key) for key in self._client.scan_iter()}

    def empty(self):
        self._client.flushall()

    def restore(self):
        for key, value in self._copy.items():
            self._client.restore(key, 0, value)


class Postgres:
    def __init__(self, request):
        self.url = new_url(request, "postgres")
        server, prefix = self.url.split("?prefix=")
        self._ours = f"FROM agentguard_states WHERE starts_with(key, '{prefix}:')"
        self._database = optional.module("psycopg").connect(server, autocommit=True)
        request.addfinalizer(self._database.close)

    def back_up(self):
        self._database.execute(f"CREATE TEMP TABLE copy AS SELECT * {self._ours}")

    def empty(self):
        self._database.execute(f"DELETE {self._ours}")

    def restore(self):
        self._database.execute("INSERT INTO agentguard_states SELECT * FROM copy")


@pytest.fixture(params=[Sqlite, Redis, Postgres])
def server(request):
    return request.param(request)


def spender():
    return guard(lambda: "ok", name="spend", cost=1, budget=Budget(max_cost=3))


@pytest.mark.parametrize("is_restored", [False, True], ids=["emptied", "rolled back"])
def test_all_workers_refuse_after_a_loss_until_it_is_accepted(server, use, is_restored):
    spend, limited = spender(), guard(lambda: "ok", rate_limit=RateLimiter(calls_per_hour=9))
    once = guard(Script("ok").body, name="once", at_most_once=True)
    approved = guard(Script("ok").body, name="approved", approval=Approval())
    use(server.url)
    spend()
    server.back_up()
    spend()
    server.empty()
    if is_restored:
        server.restore()
    for tool in (spend, once, approved):
        with pytest.raises(StoreUnavailableError, match="agentguard store accept-loss"):
            tool()
    with session("no budget"):
        assert limited() == "ok"
    use(server.url, lease=14)  # A worker that has never seen it whole.
    with pytest.raises(StoreUnavailableError, match="lost data"):
        spend()
    with pytest.raises(SystemExit, match="0"):
        main(["store", "accept-loss", "--store", server.url])
    use(server.url)
    assert [attempt(spend) for _ in range(4)].count("ok") == 3 - is_restored


def test_a_loss_of_limits_alone_goes_unremarked(server, use):
    use(server.url)
    guard(lambda: "ok", rate_limit=RateLimiter(calls_per_hour=9))()
    server.empty()
    assert spender()() == "ok"


def test_a_second_loss_needs_a_second_acceptance(server, use):
    store, spend = use(server.url), spender()
    for _ in range(2):
        assert spend() == "ok"
        server.empty()
        assert isinstance(attempt(spend), StoreUnavailableError)
        store.accept_loss()


def test_spend_and_keys_outlast_eviction_and_are_still_cleared_away(own_redis, use):
    client, script = own_redis.client, Script("ok")
    client.config_set("appendonly", "no", "maxmemory-policy", "volatile-lru", "maxmemory", "3mb")
    use(own_redis.url)
    budget = Budget(max_cost=1, period=86_400_000)
    tool = guard(lambda order: script.body(), at_most_once=True, cost=1, budget=budget)
    tool(1)
    for page in range(600):
        client.set(f"page:{page}", b"x" * 10_000, ex=600)
    assert client.info()["evicted_keys"]
    assert (tool(1), type(attempt(tool, 2)), script.calls) == ("ok", BudgetExceededError, 1)
    guard(lambda: "ok", name="brief", at_most_once=AtMostOnce(ttl=0.01))()
    until(lambda: tool(1) and not client.keys("*brief*"))


def test_a_policy_that_evicts_anything_is_named_and_stops_only_what_is_exact(own_redis, use):
    own_redis.client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "100mb")
    use(own_redis.url)
    spend = spender()
    assert guard(lambda: "ok", rate_limit=RateLimiter(calls_per_hour=9))() == "ok"
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="maxmemory-policy allkeys-lru"):
            spend()
    own_redis.client.config_set("maxmemory-policy", "noeviction")
    assert spend() == "ok"
