"""Keywords, policies, observe mode and users' own layers, with W5."""

import asyncio
import math
from datetime import timedelta

import pytest

import agentguard
from agentguard import (
    Approval,
    AtMostOnce,
    Budget,
    BudgetExceededError,
    Cache,
    CircuitBreaker,
    CircuitOpenError,
    ConcurrencyLimiter,
    ConfigurationError,
    Cost,
    LoopDetector,
    Policy,
    RateLimiter,
    RateLimitError,
    Retry,
    ValidationError,
    ensure_guarded,
    guard,
    session,
)
from tests.support.kinds import Gate, Script, attempt, in_background


async def async_callback(call): ...


MISTAKES = {
    "did you mean 'timeout'": lambda: guard(timout=1),
    "did you mean 'max_retries'": lambda: Policy(max_retry=1),
    "did you mean 'failure_threshold'": lambda: CircuitBreaker(failure_treshold=1),
    "did you mean 'tenant'": lambda: session(tennant="a"),
    "missing 1 required": lambda: Cache(),
    "timeout must be a finite number above 0, got nan": lambda: guard(timeout=math.nan),
    "timeout must be .*, got 0": lambda: guard(timeout=0),
    "timeout must be .*, got '5'": lambda: guard(timeout="5"),
    "deadline must be .*, got -1": lambda: guard(deadline=timedelta(seconds=-1)),
    "max_retries must be a whole number": lambda: guard(max_retries=True),
    "not both": lambda: guard(retry=Retry(), max_retries=1),
    "on must be one or more Exception": lambda: Retry(on=KeyboardInterrupt),
    "cost must be .*, got -1": lambda: guard(cost=-1),
    "cost must be .*, got inf": lambda: guard(cost=math.inf),
    "estimate must be .*, got nan": lambda: Cost(math.nan),
    "idempotent must be True or False": lambda: guard(idempotent="yes"),
    "must be a CircuitBreaker": lambda: guard(circuit_breaker=CircuitBreaker),
    "must be a Budget": lambda: session(budget=1.0),
    "must be a LoopDetector": lambda: session(loop_detector="on"),
    "'enforce' or 'observe'": lambda: guard(mode="watch"),
    "must take 2 positional arguments": lambda: guard(output_validators=[lambda value: True]),
    "must be a function": lambda: guard(custom_validators=["check"]),
    "what guard decorates": lambda: guard("search"),
    "by its own keyword": lambda: guard(layers=[CircuitBreaker()]),
    "cannot have an id or a tenant": lambda: session("chat", transparent=True),
    "per= of 'print' returned None": lambda: guard(
        print, rate_limit=RateLimiter(calls_per_second=1, per=lambda call: None)
    )(),
    "needs a rate": lambda: RateLimiter(burst=3),
    "needs a limit": lambda: Budget(),
    "at most 1": lambda: CircuitBreaker(failure_rate=50),
    "no effect without failure_rate": lambda: CircuitBreaker(window=10),
    "at most window": lambda: CircuitBreaker(failure_rate=0.5, window=4, min_calls=5),
    "per must be one of": lambda: RateLimiter(calls_per_second=1, per="user"),
    "max_running must be": lambda: ConcurrencyLimiter(0),
    "max_repeats must be": lambda: LoopDetector(0),
    "no price": lambda: guard(print, budget=Budget(max_cost=1)),
    "only requests or tokens": lambda: guard(print, budget=Budget(max_total_tokens=1)),
    "without cost=LLMCost": lambda: guard(print, rate_limit=RateLimiter(tokens_per_minute=9)),
    "needs a return hint": lambda: guard(lambda: 1, validate_output=True),
    "at_most_once and cache": lambda: guard(print, at_most_once=True, cache=Cache(1)),
    "at_most_once and fallback": lambda: guard(print, at_most_once=True, fallback=print),
    "cannot have cache": lambda: guard(lambda: (yield), cache=Cache(1)),
    "cannot have at_most_once": lambda: guard(lambda: (yield), at_most_once=True),
    "a validator of 'print' is async": lambda: guard(print, custom_validators=[async_callback]),
    "approval of 'print' is async": lambda: guard(print, approval=Approval(None, async_callback)),
    "cost of 'print' is async": lambda: guard(print, cost=Cost(async_callback)),
    "cannot stand in": lambda: guard(print, fallback=async_callback),
    "must take the arguments": lambda: guard(lambda a, b: 1, fallback=lambda a: 1),
    "but validate_input=False": lambda: guard(print, schema={}, validate_input=False),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_reported_where_it_is_written(message):
    with pytest.raises(ConfigurationError, match=message):
        MISTAKES[message]()


@pytest.mark.parametrize("per", ["session", "tenant"])
@pytest.mark.parametrize(
    "option",
    [
        lambda per: {"rate_limit": RateLimiter(calls_per_second=1, per=per)},
        lambda per: {"budget": Budget(max_tool_calls=1, per=per)},
        lambda per: {"cache": Cache(1, per=per)},
        lambda per: {"at_most_once": AtMostOnce(per=per)},
    ],
)
def test_a_scope_that_is_not_there_is_a_mistake_and_no_failure(single, per, option):
    script = Script("ran")
    with pytest.raises(ConfigurationError, match=f"there is no {per}"):
        single.guard(script, max_retries=2, **option(per))()
    assert script.calls == 0


def test_every_public_name_is_importable():
    assert all(hasattr(agentguard, name) for name in dir(agentguard))
    assert not hasattr(agentguard, "Guard")


def test_the_guards_own_keywords_win_over_the_policy(clock):
    policy = Policy(retry=Retry(3), validate_input=False)
    for own, calls in (({}, 4), ({"max_retries": 1}, 2), ({"retry": None}, 1)):
        script = Script(OSError())
        attempt(guard(script.body, policy=policy, **own))
        assert script.calls == calls


def test_a_policy_is_frozen_and_replace_derives_another():
    policy = Policy(timeout=timedelta(seconds=5), max_retries=2)
    derived = policy.replace(timeout=9)
    assert (policy.timeout, derived.timeout, derived.max_retries) == (5, 9, 2)
    assert derived.retry is policy.retry
    with pytest.raises(AttributeError):
        policy.timeout = 1


def test_a_policys_limiter_and_budget_are_shared_and_an_unpriced_tool_is_free(clock):
    policy = Policy(rate_limit=RateLimiter(calls_per_minute=3), budget=Budget(max_cost=1))
    paid, free = guard(lambda: 1, policy=policy, cost=1), guard(lambda: 2, policy=policy)
    results = [attempt(tool) for tool in (paid, paid, free, free, free)]
    kinds = [int, BudgetExceededError, int, int, RateLimitError]  # A refused call takes no token.
    assert [type(result) for result in results] == kinds


@pytest.mark.parametrize(("name", "blocks_the_other"), [(None, False), ("api", True)])
def test_a_policys_breaker_is_per_tool_unless_it_is_named(name, blocks_the_other):
    policy = Policy(circuit_breaker=CircuitBreaker(failure_threshold=1, name=name))
    search, refund = (guard(Script(step).body, policy=policy) for step in (OSError(), "done"))
    attempt(search)
    assert isinstance(attempt(search), CircuitOpenError)
    assert isinstance(attempt(refund), CircuitOpenError) == blocks_the_other


def test_two_layers_with_one_name_share_state_or_must_agree():
    def first(): ...
    def second(): ...

    tools = [guard(f, budget=Budget(max_tool_calls=1, name="team")) for f in (first, second)]
    tools[0]()
    assert isinstance(attempt(tools[1]), BudgetExceededError)
    with pytest.raises(ConfigurationError, match="both named 'team'"):
        guard(print, budget=Budget(max_tool_calls=2, name="team"))


def test_ensure_guarded_adds_a_policy_without_guarding_twice(clock):
    script = Script(OSError(), "done")
    tool = guard(script.body, cost=1, at_most_once=False, budget=Budget(max_tool_calls=2))
    assert ensure_guarded(tool) is tool
    with_policy = ensure_guarded(tool, policy=Policy(max_retries=1, cost=5))
    with session() as run:
        assert with_policy() == "done"
    assert run.usage.cost == 2
    assert isinstance(attempt(tool), BudgetExceededError)


def test_ensure_guarded_keeps_a_method_bound_and_its_keys_shared():
    class Desk:
        refunds = 0

        @guard(at_most_once=True)
        def refund(self):
            self.refunds += 1

    desk = Desk()
    desk.refund()
    ensure_guarded(desk.refund, policy=Policy(timeout=20))()
    assert desk.refunds == 1


def test_observe_mode_reports_what_it_would_refuse_and_lets_it_pass(kind, events, clock):
    gate, budget = Gate(), Budget(max_cost=0.01, max_cost_per_call=0.001)
    tool = kind.guard(
        Script(OSError(), gate, "passed"),
        mode="observe",
        circuit_breaker=CircuitBreaker(failure_threshold=1),
        rate_limit=RateLimiter(calls_per_hour=1, max_wait=5),
        concurrency_limit=ConcurrencyLimiter(1, max_queued=5),
        budget=budget,
        cost=0.01,
    )
    attempt(tool)
    held = in_background(tool)
    gate.wait_for()
    events.clear()
    assert tool() == "passed"
    assert [event.data["code"] for event in events if event.name == "would_refuse"] == [
        "circuit_open",
        "rate_limited",
        "concurrency_limited",
        "budget_exceeded",
        "budget_exceeded",
    ]
    gate.open()
    held.result()
    assert budget.usage.cost == 0.03


def test_observe_mode_still_enforces_validation_and_the_sessions_budget():
    def add(a: int): ...

    tool = guard(add, mode="observe", budget=Budget(max_tool_calls=0))
    assert isinstance(attempt(tool, "x"), ValidationError)
    with session(budget=Budget(max_tool_calls=0)):
        assert attempt(tool, 1).scope == "session"


class Diary:
    """A user's layer."""

    def __init__(self, per_attempt):
        self.per_attempt, self.seen, self.wraps = per_attempt, [], 0

    def wrap(self, inner, tool):
        self.wraps += 1

        async def run(call):
            self.seen.append((tool.name, call.arguments, call.retry))
            await agentguard.sleep(call, 1)
            return await inner(call)

        return run


def test_a_users_layer_runs_for_each_call_or_each_attempt(kind, clock):
    calls, attempts = Diary(False), Diary(True)
    tool = kind.guard(Script(OSError(), "done"), layers=[attempts, calls], retry=Retry(1, 0))
    assert tool(7) == "done"
    assert calls.seen == [("tool", {"x": 7}, 0)]
    assert [retry for *_, retry in attempts.seen] == [0, 1]
    assert (calls.wraps, clock.elapsed) == (1, 3)


def test_a_layer_that_needs_an_event_loop_on_a_sync_tool_is_told_so():
    class Impatient:
        def wrap(self, inner, tool):
            return lambda call: asyncio.sleep(0)

    with pytest.raises(ConfigurationError, match="needs an event loop"):
        guard(print, layers=[Impatient()])()


def test_a_layers_error_after_the_tool_has_answered_does_not_run_it_again(single, clock):
    class Broken:
        per_attempt = True

        def wrap(self, inner, tool):
            async def run(call):
                return (await inner(call))["missing"]

            return run

    script = Script({})
    assert isinstance(attempt(single.guard(script, layers=[Broken()], max_retries=3)), KeyError)
    assert script.calls == 1
