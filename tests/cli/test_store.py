import contextlib
import time
from datetime import datetime
from pathlib import Path

import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    CircuitBreaker,
    CircuitOpenError,
    OutcomeUnknownError,
    configure,
    guard,
)
from agentguard.stores.opening import default_store
from agentguard.testing import Fault, inject_faults
from tests.support import redis
from tests.support.kinds import attempt


@pytest.fixture(params=["sqlite", "redis"])
def url(request, tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        url = f"sqlite:///{tmp_path}/guard.db"
        if request.param == "redis":
            if not redis.is_installed():
                pytest.skip("redis-server is not installed")
            url = stack.enter_context(redis.RedisServer(tmp_path)).url
        monkeypatch.setenv("AGENTGUARD_STORE", f"{url}?timeout=20")
        configure(store=f"{url}?timeout=20")
        yield
        default_store().close()


def test_shows_and_closes_an_open_breaker(cli, url):
    tool = guard(lambda: 1, name="search", circuit_breaker=CircuitBreaker(1, 3600))
    with inject_faults(tool, OSError):
        attempt(tool)
    (state,) = cli("store", "list", "--json").data
    assert (state["kind"], state["state"]) == ("breaker", "open")
    assert abs(datetime.fromisoformat(state["opened"]).timestamp() - time.time()) < 600
    assert isinstance(attempt(tool), CircuitOpenError)
    assert cli("store", "reset", state["key"], "--json").data["was"]["state"] == "open"
    assert tool() == 1


def test_resets_one_budget_and_no_other(cli, url):
    first, second = (
        guard(lambda: 1, name=name, cost=0.5, budget=Budget(0.5, name=name)) for name in "ab"
    )
    assert first() == second() == 1
    assert "$0.50, 1 tool call" in cli("store", "list").out
    (state,) = cli("store", "list", "--kind", "budget", "--match", ":a:", "--json").data
    assert "$0.50" in cli("store", "reset", state["key"]).out
    assert first() == 1
    assert isinstance(attempt(second), BudgetExceededError)
    assert "no breaker or budget" in cli("store", "reset", "budget:").complaint


def test_shows_what_is_left_and_credits_and_charges_a_share(cli, url):
    budget = Budget(2, period="month", timezone="Asia/Tokyo", per="tenant", name="plan")
    acme, key = budget.of(tenant="acme"), "budget:plan/month:tenant=acme"
    acme.charge(0.5)
    assert "$1.50 left of $2.00" in cli("store", "list").out
    cli("store", "credit", key, "10")
    now = cli("store", "charge", key, "1", "--json").data["now"]
    assert (now["limits"], now["credit"], now["remaining"]) == ({"cost": 2}, 10, {"cost": 10.5})
    assert (acme.usage.cost, acme.remaining.cost) == (1.5, 10.5)
    assert "no budget with the key" in cli("store", "credit", key + "x", "1").complaint
    assert "finite" in cli("store", "credit", key, "nan").complaint


@pytest.mark.parametrize(
    ("action", "answer"), [(["release"], "ran"), (["resolve", "--result", '"sent"'], "sent")]
)
def test_settles_an_unknown_outcome(cli, url, action, answer):
    tool = guard(lambda order: "ran", name="refund", at_most_once=True)
    tool(0)
    with inject_faults(tool, Fault(OSError, after=True)):
        attempt(tool, 1)
    (state,) = cli("store", "list", "--json").data
    assert "store resolve" in cli("store", "reset", state["key"]).complaint
    refusal = attempt(tool, 1)
    assert isinstance(refusal, OutcomeUnknownError) and refusal.key == state["key"]
    assert cli("store", *action, state["key"], "--json").data["action"] == action[0]
    assert tool(1) == answer
    assert "no unknown outcome" in cli("store", "release", state["key"]).complaint


def test_a_missing_or_foreign_store_gets_one_line(cli):
    configure(record="traces.db")
    assert "--store" in cli("store", "list").complaint
    assert "no store at" in cli("store", "list", "--store", "sqlite:///missing.db").complaint
    assert "not an agentguard store" in cli("store", "list", "--store", "traces.db").complaint
    assert not Path("missing.db").exists()
