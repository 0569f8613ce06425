import json

from agentguard import (
    Budget,
    CircuitBreaker,
    Policy,
    RateLimiter,
    guard,
    session,
    stats,
)
from agentguard.testing import inject_faults
from tests.support.kinds import attempt, call


def find(x: int = 0):
    return x


def test_counts_calls_failures_refusals_retries_and_spend(kind, clock):
    limiter = RateLimiter(calls_per_hour=4)
    tool = guard(kind.make(find), name="counted", cost=0.01, max_retries=1, rate_limit=limiter)
    with inject_faults(tool, *[ConnectionError] * 3):
        for argument in (1, 2, "three", 4):
            attempt(call, tool, argument)
    assert json.loads(json.dumps(stats()))["tools"]["counted"] == {
        "calls": 4,
        "failures": 1,
        "refusals": {"validation_failed": 1, "rate_limited": 1},
        "retries": 2,
        "cost": 0.04,
        "circuit": None,
        "budgets": [],
    }


def test_a_policys_breaker_has_a_state_for_each_tool(clock):
    policy = Policy(circuit_breaker=CircuitBreaker(1, 60))
    broken, sound = (guard(find, name=name, policy=policy) for name in ("broken", "sound"))
    sound()
    with inject_faults(broken, ConnectionError):
        attempt(broken)
    tools = stats()["tools"]
    assert (tools["broken"]["circuit"], tools["sound"]["circuit"]) == ("open", "closed")
    clock.advance(60)
    assert stats()["tools"]["broken"]["circuit"] == "half_open"


def test_shows_what_is_left_of_the_fullest_share_of_a_budget():
    budget = Budget(max_cost=1, max_tool_calls=10, per="tenant", name="daily")
    tool = guard(find, name="priced", cost=0.3, budget=budget)
    for tenant in ("a", "b", "b"):
        with session(tenant=tenant):
            tool()
    assert stats()["tools"]["priced"]["budgets"] == [
        {
            "name": "daily",
            "per": "tenant",
            "limits": {"cost": 1.0, "tool_calls": 10},
            "left": {"cost": 0.4, "tool_calls": 8},
        }
    ]


def test_lists_a_budget_that_sessions_share():
    budget = Budget(max_cost=1, per="tenant", name="of tenants")
    with session(tenant="a", budget=budget):
        guard(find, cost=0.25)()
    (found,) = [entry for entry in stats()["budgets"] if entry["name"] == "of tenants"]
    assert found["left"] == {"cost": 0.75}


def test_a_store_that_is_down_leaves_the_totals_readable(tmp_path):
    store = f"sqlite:///{tmp_path}/missing/guard.db?timeout=0.05"
    tool = guard(
        find,
        name="cut_off",
        circuit_breaker=CircuitBreaker(store=store),
        budget=Budget(max_tool_calls=1, store=store),
    )
    figures = stats()["tools"]["cut_off"]
    assert figures["calls"] == 0
    assert figures["circuit"] == figures["budgets"][0]["left"] == "unknown"
    assert attempt(tool).code == "store_unavailable"
