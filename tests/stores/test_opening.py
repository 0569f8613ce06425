"""URLs, clients, and what is found behind them."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import redis
import redis.asyncio

from agentguard import (
    Budget,
    CircuitBreaker,
    CircuitOpenError,
    ConfigurationError,
    OutcomeUnknownError,
    RateLimiter,
    StoreUnavailableError,
    configure,
    guard,
    session,
)
from agentguard._support.ids import unique_id
from agentguard.algorithms.ledger import Allowance, Ledger
from agentguard.stores.opening import default_store, open_store
from agentguard.stores.transport import state_from, text_of
from tests.support.kinds import Script, attempt
from tests.support.redis import HOST, RedisServer

PASSWORD = "hunter2"


def spender(**options):
    return guard(lambda: "ok", name="spend", cost=1, budget=Budget(max_cost=2, **options))


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def test_a_tool_that_was_decorated_first_moves_to_the_store(url, use):
    tool = spender()
    tool()
    assert use(url).keys("budget:") == []
    assert [attempt(tool) for _ in range(3)].count("ok") == 2


def test_the_same_target_is_the_same_store_and_opening_touches_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = open_store("sqlite:///guard.db")
    assert open_store(f" SQLite:///{tmp_path}/./guard.db\n") is store
    assert open_store("sqlite:///other.db") is not store
    assert list(tmp_path.iterdir()) == []


def test_opening_redis_makes_no_connection(own_redis):
    before = own_redis.client.info()["total_connections_received"]
    assert open_store(own_redis.url) is open_store(own_redis.url.replace("redis", "valkey") + "/")
    assert open_store(own_redis.client) is open_store(own_redis.client)
    assert own_redis.client.info()["total_connections_received"] == before


def test_no_store_is_imported_until_it_is_chosen():
    program = "import sys, agentguard; agentguard.guard(len); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"sqlite3", "redis", "agentguard.stores.shared"} & set(modules)


def test_a_missing_redis_package_is_named(monkeypatch, redis_server):
    for name in ("transport", "connections"):
        monkeypatch.delitem(sys.modules, f"agentguard.stores.redis.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "redis.connection", None)
    with pytest.raises(ConfigurationError, match="pip install redis"):
        configure(store=f"{redis_server.url}?prefix={unique_id()}")


@pytest.mark.parametrize(
    "make_client",
    [
        lambda port: redis.Redis(HOST, port, db=3, decode_responses=True, socket_timeout=None),
        lambda port: redis.Redis.from_url(f"redis://{HOST}:{port}/3?protocol=3"),
        lambda port: redis.asyncio.Redis(host=HOST, port=port, db=3),
    ],
    ids=["sync", "from_url", "async"],
)
def test_a_users_own_client_serves_as_the_store(own_redis, use, single, make_client):
    use(make_client(own_redis.port))
    tool = single.guard(Script("ok"), cost=1, budget=Budget(max_cost=2))
    assert [attempt(tool) for _ in range(3)].count("ok") == 2
    assert list(own_redis.client.info("keyspace")) == ["db3"]


def test_a_sentinels_client_finds_the_primary(own_redis, tmp_path, use):
    settings = tmp_path / "sentinel.conf"
    settings.write_text(f"sentinel monitor main {HOST} {own_redis.port} 1\n")
    with RedisServer(tmp_path, str(settings), "--sentinel") as sentinel:
        # A connection that failed to ask would go to this port, rather than to the default one.
        sentinels = redis.Sentinel(
            [(HOST, sentinel.port)], host=HOST, port=sentinel.port, sentinel_kwargs={}
        )
        store = use(sentinels.master_for("main"))
        assert spender()() == "ok"
        assert store.keys("budget:") == ["budget:/spend:"]
    assert own_redis.client.exists("agentguard:budget:/spend:")


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        ("guard.db", "must be a URL"),
        (f"mysql://me:{PASSWORD}@{HOST}/db", "must be a URL"),
        (f"postgres://me:{PASSWORD}@{HOST}/db?sslmod=require", "its form is"),
        (f"postgres://me:{PASSWORD}/x@{HOST}/db", "%2F"),
        (42, "a client"),
        ("sqlite://guard.db", "names a file"),
        ("sqlite:///:memory:", "names a file"),
        ("sqlite:///guard.db?timout=1", "did you mean 'timeout'"),
        ("sqlite:///guard.db?timeout=soon", "number of seconds"),
        ("sqlite:///guard.db?lease=0", "above 0"),
        ("sqlite:///guard.db?lease=nan", "finite"),
        (f"redis://:{PASSWORD}/x@{HOST}", "%2F"),
        (f"redis://:{PASSWORD}?x@{HOST}", "%3F"),
        (f"redis://:{PASSWORD}#x@{HOST}", "%23"),
        (f"redis://me:{PASSWORD}", "its form is"),
        (f"redis://:{PASSWORD}@{HOST}/first", "its form is"),
        (f"redis://:{PASSWORD}@{HOST}?leese=1", "leese"),
        (f"redis://{HOST}?prefix=", "not empty"),
    ],
)
def test_a_target_that_cannot_be_right_is_refused_without_its_password(target, problem):
    with pytest.raises(ConfigurationError, match=problem) as refused:
        configure(store=target)
    assert PASSWORD not in "".join(traceback.format_exception(refused.value))


@pytest.mark.usefixtures("_redis_is_installed")
def test_a_password_logs_in_and_no_message_shows_one(tmp_path, use, events, caplog):
    tool = spender()
    with RedisServer(tmp_path, "--requirepass", f"{PASSWORD}/@") as server:
        use(server.url.replace("//", f"//:{PASSWORD}%2F%40@"))
        assert tool() == "ok"
        store = use(server.url.replace("//", f"//:{PASSWORD}@"))
        error = attempt(tool)
    assert isinstance(error, StoreUnavailableError)
    assert f"{HOST}:{server.port}" in error.message
    assert PASSWORD not in repr([traceback.format_exception(error), events, caplog.text, store])


def test_redis_keys_are_prefixed_and_only_a_lifetime_budget_never_expires(own_redis, use):
    use(own_redis.url, prefix="app[1]")
    tool = guard(
        Script(OSError()).body,
        cost=1,
        budget=[Budget(max_cost=5, name="ever"), Budget(max_cost=5, period=86_400_000)],
        rate_limit=RateLimiter(calls_per_hour=1),
        circuit_breaker=CircuitBreaker(),
        at_most_once=True,
    )
    with session("chat"):
        attempt(tool)
    keys = own_redis.client.keys()
    assert len(keys) == len(default_store().keys("")) + 3 == 9
    assert all(key.startswith(b"app[1]:") for key in keys)
    listed = own_redis.client.zrange("app[1]:~expiries", 0, -1)
    lasting = {key for key in keys if own_redis.client.ttl(key) < 0 and key not in listed}
    assert lasting == {b"app[1]:budget:ever:", b"app[1]:~history", b"app[1]:~expiries"}


@pytest.mark.parametrize(
    ("value", "problem"),
    [(b"\x02\x80", "format 2.*upgrade"), (b"hello", "something other"), (None, "something other")],
)
def test_a_newer_or_foreign_redis_value_is_refused_and_kept(redis_server, use, value, problem):
    use(redis_server.url, prefix=(prefix := unique_id()))
    client, key = redis_server.client, f"{prefix}:budget:/spend:"
    client.rpush(key, "item") if value is None else client.set(key, value)
    before = client.dump(key)
    with pytest.raises(ConfigurationError, match=problem):
        spender()()
    assert client.dump(key) == before
    assert spender(name="another")() == "ok"


@pytest.fixture
def saved(tmp_path):
    """A copy of a file that format 1 wrote, at the fake clock's first moment."""
    return Path(shutil.copy(Path(__file__).parent / "data" / "format-1.db", tmp_path))


def test_a_file_of_format_1_is_read(saved, use, clock):
    use(f"sqlite:///{saved}")
    script = Script("again")
    refund = guard(script.body, name="refund", at_most_once=True)
    search = guard(script.body, name="search", circuit_breaker=CircuitBreaker())
    assert Budget(max_cost=1, name="team").usage.cost == 0.25
    assert refund(1) == {"refunded": 1}
    assert isinstance(attempt(refund, 2), OutcomeUnknownError)
    assert isinstance(attempt(search), CircuitOpenError)
    assert script.calls == 0


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 2"), "format 2.*upgrade"),
        (lambda path: path.write_text("name,amount\n" * 50), "not an agentguard store"),
        (lambda path: path.unlink() or sql(path, "CREATE TABLE t (a)"), "not an agentguard store"),
    ],
    ids=["newer", "text", "another program's"],
)
def test_a_newer_or_foreign_file_is_refused_and_left_untouched(saved, use, single, spoil, problem):
    spoil(saved)
    before = saved.read_bytes()
    use(f"sqlite:///{saved}")
    with pytest.raises(ConfigurationError, match=problem):
        single.guard(Script("ok"), rate_limit=RateLimiter(calls_per_hour=1))()
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_file_that_is_upgraded_while_in_use_is_refused(saved, use):
    use(f"sqlite:///{saved}")
    (tool := spender())()
    sql(saved, "PRAGMA user_version = 2")
    with pytest.raises(ConfigurationError, match="format 2"):
        tool()


def test_a_missing_folder_is_named(tmp_path, use):
    use(f"sqlite:///{tmp_path}/absent/guard.db")
    with pytest.raises(StoreUnavailableError, match="folder does not exist"):
        spender()()


def test_expired_rows_are_cleared_away_and_spend_is_not(tmp_path, use, clock):
    use(f"sqlite:///{tmp_path}/guard.db")
    spender()()
    tool = guard(lambda x: x, at_most_once=True)
    for order in range(60):
        tool(order)
        clock.advance(86_400 / 4)
    keys = [key for (key,) in sql(tmp_path / "guard.db", "SELECT key FROM states")]
    assert len(keys) == 5
    assert "budget:/spend:" in keys


def test_a_reset_without_the_real_rules_keeps_a_budgets_period(shared):
    tool = spender(period=86_400_000)
    tool()
    (key,) = shared.keys("budget:")
    ends = shared.peek(Ledger, key)[0].ends
    shared.cell(Ledger, key, Allowance()).apply(Ledger.reset)
    tool()
    state, _ = shared.peek(Ledger, key)
    assert (state.used[0], state.ends) == (10**12, ends)


def test_a_budget_is_written_with_the_fields_that_the_first_release_reads():
    ledger = Ledger(credit=7, held=[[1, 2]], bounds=((0, 9),))
    text = text_of(ledger)
    assert json.loads(text).keys() == {"used", "alerted", "since", "ends"}
    assert state_from(Ledger, text) == ledger
