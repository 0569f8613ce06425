"""M1-M3, and sessions."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    ConfigurationError,
    Cost,
    Usage,
    ValidationError,
    current_session,
    guard,
    session,
)
from tests.support.kinds import Gate, Script, attempt, in_background, together

DAY = 86_400


def ran(tool, tries):
    return sum(not isinstance(attempt(tool), BudgetExceededError) for _ in range(tries))


@pytest.mark.parametrize(
    "cost", [0.01, Cost(0.01, actual=lambda value: 0.01)], ids=["fixed", "Cost"]
)
class TestExactlyOneHundredCallsFitADollar:
    def test_from_64_threads(self, kind, cost):
        script, budget = Script("ran"), Budget(max_cost=1.00)
        tool = kind.guard(script, budget=budget, cost=cost)
        together(64, lambda: ran(tool, 3))
        assert (script.calls, budget.usage) == (100, Usage(cost=1.0, tool_calls=100))

    async def test_from_500_tasks(self, cost):
        @guard(cost=cost)
        async def tool():
            await asyncio.sleep(0)

        with session(budget=Budget(max_cost=1.00)) as run:
            results = await asyncio.gather(*(tool() for _ in range(500)), return_exceptions=True)
        assert (results.count(None), run.usage.cost) == (100, 1.0)
        error = results[-1]
        assert (error.spent, error.limit, error.resource, error.scope) == (1, 1, "cost", "session")


def test_billionths_of_a_dollar_add_up_exactly():
    budget = Budget(max_cost=1e-6)
    assert ran(guard(lambda: 1, budget=budget, cost=1e-9), 1100) == 1000
    assert budget.usage.cost == 1e-6
    assert (Usage(0.1, 1, 2, 3, 4) + Usage(0.2, 1)) == Usage(0.3, 2, 2, 3, 4)


def test_the_estimate_is_held_while_it_runs_and_settled_to_the_actual(single):
    gate, budget = Gate(then=0.2), Budget(max_cost=1, max_wait=0)
    cost = Cost(estimate=lambda call: call.arguments["x"], actual=lambda value: value)
    tool = single.guard(Script(gate), budget=budget, cost=cost)
    running = in_background(tool, 0.7)
    gate.wait_for()
    refusal = attempt(tool, 0.7)
    assert (refusal.spent, refusal.reserved) == (0, 0.7)
    gate.open()
    running.result()
    assert (tool(0.7), budget.usage.cost) == (0.2, 0.4)


def test_a_price_that_is_only_known_afterwards_cannot_pass_a_spent_budget():
    tool = guard(lambda: 1, budget=Budget(max_cost=1), cost=Cost(0, actual=lambda value: 0.5))
    assert ran(tool, 5) == 2


@pytest.mark.parametrize("cost", [1, Cost(1, actual=lambda value: 0)], ids=["fixed", "Cost"])
def test_every_attempt_that_ran_keeps_its_estimate_and_a_refused_one_is_free(kind, clock, cost):
    class Refuses:
        per_attempt = True

        def wrap(self, inner, tool):
            async def run(call):
                if call.retry == 2:
                    raise ValidationError("no")
                return await inner(call)

            return run

    budget = Budget(max_cost=10)
    tool = kind.guard(
        Script(OSError()), budget=budget, cost=cost, max_retries=5, layers=[Refuses()]
    )
    assert isinstance(attempt(tool), ValidationError)
    assert budget.usage == Usage(cost=2, tool_calls=2)


def test_a_rejected_result_is_charged_what_it_really_cost(single):
    budget, cost = Budget(max_cost=10), Cost(1, actual=lambda value: value)
    attempt(single.guard(Script(3), budget=budget, cost=cost, output_validators=lambda c, v: False))
    assert budget.usage.cost == 3


@pytest.mark.parametrize("bad", [math.nan, -1, None, "free"])
def test_an_impossible_cost_is_an_error_and_never_zero(kind, bad):
    script, budget = Script("ran"), Budget(max_cost=10)
    for cost in (Cost(lambda call: bad), Cost(2, actual=lambda value: bad)):
        with pytest.raises(ConfigurationError, match="cost of 'tool'"):
            kind.guard(script, budget=budget, cost=cost, max_retries=2)()
    assert (script.calls, budget.usage.cost) == (1, 2)


def test_limits_on_calls_and_on_one_calls_price():
    error = attempt(guard(lambda: 1, budget=Budget(max_cost_per_call=0.5), cost=0.75))
    assert (error.resource, error.spent, error.limit) == ("cost_per_call", 0.75, 0.5)
    tool = guard(lambda: 1, budget=Budget(max_tool_calls=2))
    assert ran(tool, 5) == 2
    assert attempt(tool).resource == "tool_calls"


def test_a_call_is_charged_to_every_budget_and_session_or_to_none(kind):
    own = Budget(max_cost=10)
    tool = kind.guard(Script("ran"), budget=[own, Budget(max_cost=5)], cost=1)
    with session(tenant="acme", budget=Budget(max_cost=3)) as outer:
        tool()
        with session("inner", budget=Budget(max_cost=9)) as inner:
            assert (ran(tool, 5), inner.tenant) == (2, "acme")
    assert [holder.usage.cost for holder in (own, outer, inner)] == [3, 3, 2]


def test_an_unpriced_tool_is_free_under_a_spent_session_budget():
    with session(budget=Budget(max_cost=1)) as run:
        guard(lambda: 1, cost=Cost(1, actual=lambda value: 2))()
        assert guard(lambda: "free")() == "free"
    assert run.usage == Usage(cost=2, tool_calls=2)


def test_a_session_is_known_by_tenant_and_id_until_it_has_been_idle_for_30_days(clock):
    tool = guard(lambda: 1, cost=1)

    def spend(tenant):
        with session("chat", tenant=tenant, budget=Budget(max_cost=2)):
            return ran(tool, 5)

    assert [spend("acme"), spend("acme"), spend("globex")] == [2, 0, 2]
    for _ in range(2):
        clock.advance(29 * DAY)
        assert spend("acme") == 0
    assert spend("globex") == 2


def test_entering_the_same_session_inside_itself_charges_it_once():
    with session("chat", budget=Budget(max_cost=5)) as run, session("chat", budget=Budget(2)), run:
        assert ran(guard(lambda: 1, cost=1), 5) == 2
    assert (run.usage.cost, current_session()) == (2, None)


def test_spend_is_not_forgotten_to_make_room():
    tool, budget = guard(lambda: 1, cost=1), Budget(max_cost=1)
    for expected in (1, 0):
        for number in range(1500):
            with session(number, budget=budget):
                assert ran(tool, 1) == expected


@pytest.mark.parametrize(
    ("per", "second_session"),
    [(None, 2), ("session", 2), ("all", 0), ("tenant", 0), ("tool", 0), (lambda call: "k", 0)],
)
def test_a_budget_given_to_sessions_is_each_ones_own_unless_per_says_otherwise(per, second_session):
    tool, budget, counts = guard(lambda: 1, cost=1), Budget(max_cost=2, per=per), []
    for _ in range(2):
        with session(tenant="acme", budget=budget):
            counts.append(ran(tool, 5))
    assert (counts, budget.usage.cost) == ([2, second_session], 2)


def test_a_tools_budget_per_tenant_is_read_for_the_tenant_or_in_total():
    budget = Budget(max_cost=2, per="tenant")
    tool = guard(lambda: 1, cost=1, budget=budget)
    for tenant in ("a:b", "a"):
        with session(tenant=tenant):
            assert (ran(tool, 5), budget.usage.cost, attempt(tool).scope) == (2, 2, "tenant")
    assert budget.usage.cost == 4
    budget.reset()
    assert budget.usage == Usage()


def test_an_inner_session_is_no_way_around_a_tools_budget_per_session():
    tool = guard(lambda: 1, budget=Budget(max_tool_calls=2, per="session"))
    with session():
        tool()
        with session():
            assert ran(tool, 5) == 1


def test_a_period_is_a_fixed_utc_window(clock):
    tool = guard(lambda: 1, cost=1, budget=Budget(max_cost=2, period=timedelta(days=1)))
    clock.advance(DAY - 1)
    assert ran(tool, 5) == 2
    clock.advance(1)
    assert ran(tool, 5) == 2


def test_the_alert_comes_once_and_not_for_an_estimate_that_was_too_high(events):
    tool = guard(lambda: 1, budget=Budget(max_cost=10), cost=Cost(2, actual=lambda value: 1))
    ran(tool, 20)
    [alert] = [event.data for event in events if event.name == "budget_alert"]
    assert alert == {"resource": "cost", "spent": 8, "limit": 10, "scope": "all"}


async def test_bind_carries_the_session_into_a_thread_pool_or_another_task():
    tool = guard(lambda _: 1, cost=1)

    async def later():
        return tool(0)

    async with session() as run:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(run.bind(tool), range(8)))
    with session() as other:
        await run.bind(later)()
    assert (run.usage.cost, other.usage.cost) == (9, 0)


def test_a_session_object_cannot_be_used_to_slip_out_of_another():
    with session() as first:
        pass
    with session(budget=Budget(max_cost=0)), pytest.raises(ConfigurationError), first:
        pass


def test_a_sessions_own_budget_is_read_and_reset_from_inside_an_inner_session():
    budget, tool = Budget(max_cost=1), guard(lambda: 1, cost=1)
    with session(budget=budget), session():
        assert (ran(tool, 3), budget.usage.cost) == (1, 1)
        budget.reset()
        assert ran(tool, 3) == 1
