"""Calendar periods, `of()`, credits and charges, in every store."""

import json
import random
import sqlite3
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from agentguard import (
    AtMostOnce,
    Budget,
    BudgetExceededError,
    CircuitBreaker,
    ConcurrencyLimiter,
    ConfigurationError,
    Cost,
    RateLimiter,
    RateLimitError,
    guard,
    session,
)
from agentguard.algorithms.calendars import UNITS, Calendar
from agentguard.algorithms.ledger import Allowance, Ledger, entries_of
from agentguard.algorithms.steps import ADMIT, APPLY, CHECK
from agentguard.core.runtime import RUNTIME, Clock
from agentguard.stores.postgres import transport as postgres
from agentguard.stores.redis import script
from tests.stores.conftest import store, url, use  # noqa: F401
from tests.stores.test_scripts import AMOUNTS, allowance, world  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def set_time(request, monkeypatch):
    """Sets our clock and the server's. The years are far ahead, so that Redis expires nothing."""
    timed = script.source().replace('redis.call("TIME")', '{ redis.call("GET", "now"), "0" }')
    monkeypatch.setattr(script, "source", lambda: timed)
    now = [0.0]
    monkeypatch.setattr(RUNTIME, "clock", Clock(wall=lambda: now[0]))

    def set_time(text, plus=0):
        now[0] = datetime.fromisoformat(text).timestamp() + plus
        monkeypatch.setattr(postgres, "_CLOCK", f"{now[0]}::float8")
        if request.node.callspec.params["store"] == "redis":
            request.getfixturevalue("redis_server").client.set("now", int(now[0]))

    return set_time


@pytest.mark.parametrize("store", ["memory", "sqlite", "redis", "postgres"], indirect=True)
@pytest.mark.parametrize(
    ("period", "zone", "start", "end"),
    [
        ("month", "UTC", "2096-02-01T00:00Z", "2096-03-01T00:00Z"),
        ("month", "Asia/Kolkata", "2090-12-01T00:00+05:30", "2091-01-01T00:00+05:30"),
        ("month", "Europe/Paris", "2090-03-01T00:00+01:00", "2090-04-01T00:00+02:00"),
        ("week", "UTC", "2090-01-02T00:00Z", "2090-01-09T00:00Z"),
        ("day", "America/New_York", "2090-03-12T00:00-05:00", "2090-03-13T00:00-04:00"),
        ("day", "America/New_York", "2090-11-05T00:00-04:00", "2090-11-06T00:00-05:00"),
        ("day", "America/Havana", "2090-03-11T00:00-05:00", "2090-03-12T01:00-04:00"),
        ("day", "America/Havana", "2090-11-05T00:00-04:00", "2090-11-06T00:00-05:00"),
        ("day", timezone(timedelta(hours=14)), "2090-01-31T00:00+14:00", "2090-02-01T00:00+14:00"),
    ],
)
def test_spend_and_credit_last_exactly_a_calendar_period(set_time, store, period, zone, start, end):
    budget = Budget(max_cost=1, period=period, timezone=zone, name="plan")
    tool = guard(lambda: 1, cost=1, budget=budget)
    set_time(start, -1)
    tool()
    set_time(start)
    tool()
    budget.credit(0.5)
    set_time(end, -1)
    assert budget.remaining.cost == 0.5
    with pytest.raises(BudgetExceededError):
        tool()
    set_time(end)
    assert (budget.usage.cost, budget.remaining.cost) == (0, 1)
    tool()


def test_a_tenants_share_is_read_and_changed_from_anywhere(store):
    def plan():
        return Budget(max_cost=2, max_tool_calls=9, period="month", per="tenant", name="plan")

    tool, acme = guard(lambda: 1, cost=1, budget=plan()), plan().of(tenant="acme")
    acme.credit(1.5)
    left = acme.remaining
    assert (left.cost, left.tool_calls, left.total_tokens) == (3.5, 9, None)
    with session(tenant="acme"):
        tool(), tool(), tool()
        with pytest.raises(BudgetExceededError, match=r"\$3 of \$3.5"):
            tool()
    with session(tenant="other"):
        tool()
        acme.charge(5)
        assert (acme.usage.cost, acme.remaining.cost) == (8, 0)
        acme.reset()
        assert (acme.remaining.cost, plan().remaining.cost) == (2, 1)


@pytest.mark.parametrize("name", [None, "named"])
@pytest.mark.parametrize("on_the_tool", [False, True])
@pytest.mark.parametrize(
    ("per", "share"),
    [
        ("all", {}),
        ("tenant", {"tenant": "a:b"}),
        ("session", {"tenant": "a:b", "session": "one"}),
        ("tool", {"tool": "work"}),
        (lambda call: call.args[0], {"key": 7}),
    ],
)
def test_of_finds_the_share_that_calls_are_charged_to(store, per, share, on_the_tool, name):
    budget = Budget(max_cost=1, per=per, name=name)
    work = guard(lambda n: n, name="work", cost=1, budget=budget if on_the_tool else None)
    with session("one", tenant="a:b", budget=None if on_the_tool else budget):
        work(7)
        budget.of(**share).credit(1)
        work(7)
        with pytest.raises(BudgetExceededError):
            work(7)
    assert budget.of(**share).usage.cost == 2


def test_a_credit_reaches_a_budget_that_a_tool_and_a_session_both_have():
    budget = Budget(max_cost=1, per="tenant")
    work = guard(lambda: 1, cost=1, budget=budget)
    with session(tenant="acme", budget=budget):
        work()
        budget.of(tenant="acme").credit(1)
        work()
        budget.of(tenant="acme").reset()
        work()


def test_of_works_on_the_other_layers(store):
    breaker, runs = CircuitBreaker(1, per="tenant"), []
    rate, once = RateLimiter(calls_per_minute=1, per="tenant"), AtMostOnce(per="tenant")
    slots = ConcurrencyLimiter(1, per="tenant")

    @guard(circuit_breaker=breaker, concurrency_limit=slots)
    def broken():
        runs.append((slots.of(tenant="a").running, slots.of(tenant="ab").running))
        raise ConnectionError

    limited = guard(lambda: 1, name="limited", rate_limit=rate)
    send = guard(lambda: runs.append("sent"), name="send", at_most_once=once)
    for tenant in ("a", "ab"):
        with session(tenant=tenant), pytest.raises(ConnectionError):
            limited(), send(), broken()
    assert runs == ["sent", (1, 0), "sent", (0, 1)]
    for layer in (breaker, rate, once):
        layer.of(tenant="a").reset()
    assert [breaker.of(tenant=t).state for t in ("a", "ab")] == ["closed", "open"]
    with session(tenant="a"):
        limited(), send()
    with session(tenant="ab"), pytest.raises(RateLimitError):
        send(), limited()
    assert runs.count("sent") == 3


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: Budget(1, period="year"), '"month"'),
        (lambda: Budget(1, period="day", timezone="Mars/Olympus"), "IANA"),
        (lambda: Budget(1, period="day", timezone=["UTC"]), "IANA"),
        (lambda: Budget(1, period=3600, timezone="Asia/Tokyo"), "needs period"),
        (lambda: Budget(1, max_wait=-1), "max_wait"),
        (lambda: Budget(1).of(tenant="a"), "no share for each tenant"),
        (lambda: Budget(1, per="tenant").of(), "give tenant="),
        (lambda: Budget(1, per="tenant").of(tenant=7), "tenant"),
        (lambda: Budget(1, per="tenant").credit(1), r"of\(tenant="),
        (lambda: Budget(1).credit(-1), "0 or more"),
        (lambda: Budget(1).charge(float("nan")), "finite"),
        (lambda: Budget(max_requests=1).credit(1), "has none"),
        (lambda: guard(print, cost=1, budget=Budget(1, per="tenant").of(tenant="a")), "itself"),
    ],
)
def test_a_mistake_is_named(mistake, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        mistake()


@pytest.mark.parametrize("url", ["sqlite", "redis"], indirect=True)
def test_spend_in_the_first_format_is_still_there(url, use, request):
    budget = Budget(max_cost=5, period="day", name="old")
    shared = use(url)
    budget.charge(1)
    key, ends = "budget:old/86400s:", shared.peek(Ledger, "budget:old/86400s:")[0].ends
    state = {"used": [3 * 10**12, 3, 0, 0, 0, 0], "alerted": [-1] * 6, "since": 1.0, "ends": ends}
    if url.startswith("redis"):
        write = 'redis.call("SET", KEYS[1], cmsgpack.pack(1, cjson.decode(ARGV[1])))'
        whole_key = f"{url.partition('prefix=')[2]}:{key}"
        request.getfixturevalue("redis_server").client.eval(write, 1, whole_key, json.dumps(state))
    else:
        database = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
        database.execute("UPDATE states SET state = ? WHERE key = ?", (json.dumps(state), key))
        database.close()
    guard(lambda: 1, cost=Cost(2, lambda value: 1), budget=budget)()
    assert (budget.usage.cost, budget.usage.tool_calls, budget.remaining.cost) == (4, 4, 1)


def test_the_stores_agree_with_the_machine_on_reservations_and_credit(world):
    rng = random.Random(1)
    for _ in range(600):
        world.advance(rng.choice([0, 0, 1234, 10**6, -99_999, 250 * 10**6]))
        rules = allowance(rng)
        if rng.random() < 0.5:
            calendar = Calendar(rng.choice(UNITS), ZoneInfo("Europe/Paris"))
            rules = Allowance(rules.limits, rules.marks, calendar=calendar)
        entries = entries_of([rng.choice(AMOUNTS) * (rng.random() < 0.4) for _ in range(6)])
        at, money = world.now - rng.choice([0, 0, 500]), (rng.choice(AMOUNTS), rng.choice(AMOUNTS))
        steps = [
            *((Ledger.charge, (entries, False), mode) for mode in (ADMIT, ADMIT, CHECK)),
            (Ledger.correct, (tuple((index, -n) for index, n in entries), at, entries), APPLY),
            (Ledger.release, (entries, at, []), APPLY),
            (rng.choice([Ledger.adjust, Ledger.amend]), money, APPLY),
            (rng.choice([Ledger.net, Ledger.reset]), None, APPLY),
        ]
        operation, argument, mode = rng.choice(steps)
        world.check([(Ledger, "one", rules, operation, argument, True)], mode)
