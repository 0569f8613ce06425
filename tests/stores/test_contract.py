"""What every store does alike."""

import asyncio
import gc

import pytest

from agentguard import (
    AgentGuardError,
    Approval,
    ApprovalRequired,
    AtMostOnce,
    Budget,
    BudgetExceededError,
    CircuitBreaker,
    CircuitOpenError,
    CircuitState,
    ConcurrencyLimiter,
    ConcurrencyLimitError,
    ConfigurationError,
    Cost,
    OutcomeUnknownError,
    RateLimiter,
    RateLimitError,
    Usage,
    ValidationError,
    guard,
    session,
)
from tests.support.kinds import KINDS, Gate, Script, attempt, call, in_background, together, until

pytestmark = pytest.mark.usefixtures("store")


def test_exactly_a_hundred_cents_fit_a_dollar(single):
    script, budget = Script("ok"), Budget(max_cost=1)
    tool = single.guard(script, cost=0.01, budget=budget)
    together(8, lambda: [attempt(tool) for _ in range(15)])
    assert script.calls == 100
    assert budget.usage.cost == 1
    with pytest.raises(BudgetExceededError) as refused:
        tool()
    assert (refused.value.spent, refused.value.limit) == (1, 1)


async def test_a_crowd_of_tasks_does_not_overspend():
    @guard(cost=0.01, budget=Budget(max_cost=1))
    async def tool():
        return "ok"

    outcomes = await asyncio.gather(*(tool() for _ in range(500)), return_exceptions=True)
    assert outcomes.count("ok") == 100
    assert sum(isinstance(outcome, BudgetExceededError) for outcome in outcomes) == 400


def test_a_trillionth_of_a_dollar_counts_beside_a_billion():
    budget = Budget(max_cost=1_000_000_000, name="total")
    guard(lambda: None, name="large", cost=1_000_000_000, budget=budget)()
    with pytest.raises(BudgetExceededError):
        guard(lambda: None, name="small", cost=1e-12, budget=budget)()


def test_a_reservation_is_settled_by_the_actual_cost(kind):
    budget = Budget(max_cost=1)
    kind.guard(Script("ok"), cost=Cost(estimate=0.5, actual=lambda _: 0.125), budget=budget)()
    assert budget.usage.cost == 0.125


def test_a_call_is_charged_to_every_session_or_to_none():
    tool = guard(lambda: "ok", cost=0.25)
    with session("outer", budget=Budget(max_cost=0.5)) as outer, session("inner") as inner:
        outcomes = [attempt(tool) for _ in range(3)]
    assert isinstance(outcomes[2], BudgetExceededError)
    assert outer.usage.cost == inner.usage.cost == 0.5


@pytest.mark.parametrize(
    "name", ["42", "a:b/c", "*[?\\", "é😀", "\ud83d", "a\0b", "x" * 5000], ids=len
)
def test_a_session_continues_under_any_id(name):
    budget = Budget(max_cost=1, per="tenant")
    tool = guard(lambda: "ok", cost=0.25, budget=budget)
    for tenant in (name, name, "other"):
        with session(name, tenant=tenant):
            tool()
    with session(name, tenant=name) as run:
        assert run.usage.cost == budget.usage.cost == 0.5
    assert budget.usage.cost == 0.75


def test_a_changed_limit_applies_to_the_existing_spend():
    def deploy(limit):
        tool = guard(lambda: "ok", cost=1, budget=Budget(max_cost=limit, name="spend"))
        return [attempt(tool) for _ in range(5)].count("ok")

    assert [deploy(2), deploy(3), deploy(1)] == [2, 1, 0]


def test_two_different_layers_under_one_name_are_refused():
    first = guard(lambda: 1, name="a", rate_limit=RateLimiter(calls_per_hour=1, name="api"))
    with pytest.raises(ConfigurationError, match="api"):
        guard(lambda: 2, name="b", rate_limit=RateLimiter(calls_per_hour=2, name="api"))
    assert first() == 1


def test_alerts_come_once(events):
    tool = guard(lambda: "ok", cost=0.1, budget=Budget(max_cost=1))
    for _ in range(10):
        tool()
    assert [event.data["spent"] for event in events if event.name == "budget_alert"] == [0.8]


def test_a_limiter_admits_its_burst_until_it_is_reset(kind):
    limiter = RateLimiter(calls_per_hour=1, burst=3)
    tool = kind.guard(Script("ok"), rate_limit=limiter)
    outcomes = together(6, tool)
    assert outcomes.count("ok") == 3
    assert all(0 < error.retry_after <= 3600 for error in outcomes if error != "ok")
    limiter.reset()
    assert tool() == "ok"


def test_a_waiting_caller_gets_its_turn(single):
    limiter = RateLimiter(calls_per_second=100, burst=1, max_wait=30)
    assert together(4, single.guard(Script("ok"), rate_limit=limiter)) == ["ok"] * 4


def test_a_breaker_opens_until_it_is_reset(kind):
    breaker = CircuitBreaker(failure_threshold=2, recovery_timeout=3600)
    tool = kind.guard(Script(OSError(), "ok", OSError(), OSError(), "ok"), circuit_breaker=breaker)
    outcomes = [type(attempt(tool)) for _ in range(5)]
    assert outcomes == [OSError, str, OSError, OSError, CircuitOpenError]
    assert breaker.state is CircuitState.OPEN
    breaker.reset()
    assert tool() == "ok"


def test_a_half_open_breaker_sends_one_probe(single):
    gate, breaker = Gate(), CircuitBreaker(failure_threshold=1, recovery_timeout=0)
    tool = single.guard(Script(OSError(), gate), circuit_breaker=breaker, timeout=60)
    attempt(tool)
    probe = in_background(tool)
    gate.wait_for()
    assert {type(error) for error in together(6, tool)} == {CircuitOpenError}
    gate.open()
    assert probe.result() == "done"
    assert breaker.state is CircuitState.CLOSED


def test_slots_are_held_while_calls_run(kind):
    gate, limiter = Gate(), ConcurrencyLimiter(2)
    tool = kind.guard(Script(gate), concurrency_limit=limiter)
    running = [in_background(tool) for _ in range(2)]
    gate.wait_for(2)
    assert isinstance(attempt(tool), ConcurrencyLimitError)
    gate.open()
    assert [call.result() for call in running] == ["done", "done"]
    assert limiter.running == 0


async def test_cancelling_at_any_moment_leaves_nothing_held():
    limiter, budget, runs = ConcurrencyLimiter(100), Budget(max_tool_calls=1000), []

    @guard(concurrency_limit=limiter, budget=budget)
    async def tool():
        runs.append(None)
        await asyncio.sleep(0)

    for turns in range(40):
        task = asyncio.create_task(tool())
        for _ in range(turns):
            await asyncio.sleep(0.0001 if turns % 2 else 0)
        while task.cancel():
            await asyncio.sleep(0)
    until(lambda: limiter.running == 0 and budget.usage.tool_calls == len(runs))


def test_a_stream_that_is_dropped_gives_its_slot_back():
    limiter = ConcurrencyLimiter(1)

    @guard(concurrency_limit=limiter)
    def stream():
        yield from range(3)

    cycle = [stream()]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    assert list(stream()) == [0, 1, 2]
    assert limiter.running == 0


def test_duplicates_wait_for_the_first_call_and_get_its_result(single):
    gate = Gate({"refund": 7})
    tool = single.guard(script := Script(gate), at_most_once=True)
    calls = [in_background(tool, 7) for _ in range(5)]
    gate.wait_for()
    gate.open()
    assert [call.result() for call in calls] == [{"refund": 7}] * 5
    assert script.calls == 1


def test_a_business_key_is_not_used_for_other_arguments():
    tool = guard(Script("ok").body, at_most_once=AtMostOnce(key=lambda call: "order"))
    tool(1)
    with pytest.raises(ValidationError):
        tool(2)


def test_an_unknown_outcome_stands_until_it_is_settled(single):
    once = AtMostOnce()
    tool = single.guard(Script(OSError(), OSError(), "again"), at_most_once=once)
    attempt(tool, 1), attempt(tool, 2)
    first, second = attempt(tool, 1), attempt(tool, 2)
    assert isinstance(first, OutcomeUnknownError)
    assert once.resolve(first.key, result=["found"])
    assert once.release(second.key)
    assert (tool(1), tool(2)) == (["found"], "again")


def test_an_approval_is_spent_once_and_not_by_a_refusal(single):
    limiter = RateLimiter(calls_per_hour=1)
    tool = single.guard(Script("ok"), approval=Approval(), rate_limit=limiter)
    with session(approved=[attempt(tool, 1).approval_id, attempt(tool, 2).approval_id]):
        assert tool(1) == "ok"
        assert isinstance(attempt(tool, 1), ApprovalRequired)
        assert isinstance(attempt(tool, 2), RateLimitError)
        limiter.reset()
        assert tool(2) == "ok"


async def test_a_coroutine_that_is_closed_gives_its_slot_back():
    limiter, has_started = ConcurrencyLimiter(1), asyncio.Event()

    @guard(concurrency_limit=limiter)
    async def tool():
        has_started.set()
        await asyncio.Future()

    call = tool()
    while (waits_for := call.send(None)) and not has_started.is_set():
        await asyncio.wait([waits_for])
    call.close()
    assert limiter.running == 0


async def test_a_tool_can_be_called_while_its_callers_generator_closes():
    @guard(cost=1, budget=(budget := Budget(max_cost=1)))
    async def clean_up():
        pass

    async def stream():
        try:
            yield
        finally:
            await clean_up()

    await anext(opened := stream())
    await opened.aclose()
    assert budget.usage.cost == 1


@pytest.mark.parametrize("period", [None, 3600])
def test_unnamed_session_budgets_with_the_same_scope_and_period_are_one_total(period):
    tool = guard(lambda: "ran", cost=1)

    def request(tenant, period):
        with session(tenant=tenant, budget=Budget(max_cost=2, per="tenant", period=period)):
            return type(attempt(tool))

    assert [request("a", period) for _ in range(3)] == [str, str, BudgetExceededError]
    assert (request("b", period), request("a", 86_400)) == (str, str)


def test_a_named_session_counts_its_free_calls_once_it_has_spent_something():
    free, paid = guard(lambda: None, name="free"), guard(lambda: None, name="paid", cost=1)
    with session("chat") as run:
        free(), paid(), free()
    assert run.usage == session("chat").usage == Usage(cost=1, tool_calls=3)


@pytest.mark.parametrize("refusing", ["rate_limit", "concurrency_limit", "budget"])
def test_an_attempt_that_one_gate_refuses_takes_nothing_from_the_others(refusing):
    gates = {
        "rate_limit": RateLimiter(calls_per_hour=1, burst=2, name="rate"),
        "concurrency_limit": ConcurrencyLimiter(2, name="slots"),
        "budget": Budget(max_cost=2, name="money"),
    }
    gate = Gate()
    rival = guard(KINDS[0].make(Script(gate)), name="rival", cost=1, **{refusing: gates[refusing]})
    holders = [in_background(rival) for _ in range(2)]
    gate.wait_for(2)
    tool = guard(lambda: "ran", cost=1, **gates)
    assert all(isinstance(attempt(tool), AgentGuardError) for _ in range(3))
    del gates[refusing]
    assert [guard(lambda: "ran", cost=1, **gates)() for _ in range(2)] == ["ran", "ran"]
    gate.open()
    assert [holder.result() for holder in holders] == ["done", "done"]


def test_a_tool_does_not_wait_for_a_slot_that_only_its_callers_hold(single):
    limiter = ConcurrencyLimiter(2, max_queued=5)

    def function(depth):
        return tool(depth - 1) if depth else "bottom"

    async def coroutine(depth):
        return await tool(depth - 1) if depth else "bottom"

    tool = guard(coroutine if single.is_async else function, concurrency_limit=limiter)
    with pytest.raises(ConcurrencyLimitError, match="its own callers hold"):
        call(tool, 2)
    assert (call(tool, 1), limiter.running) == ("bottom", 0)


def test_one_tenants_share_of_a_breaker_can_be_held_open_alone():
    breaker = CircuitBreaker(per="tenant")
    tool = guard(lambda: "ran", circuit_breaker=breaker)

    def served():
        return [session(tenant=each).bind(attempt)(tool) == "ran" for each in "ab"]

    share = breaker.of(tenant="a")
    share.open()
    assert (served(), share.state) == ([False, True], CircuitState.OPEN)
    breaker.open()
    share.reset()
    assert served() == [False, False]
    breaker.reset()
    assert served() == [True, True]
