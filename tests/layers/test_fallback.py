"""F2."""

import asyncio

import pytest

from agentguard import (
    Approval,
    ApprovalRequired,
    Budget,
    CircuitBreaker,
    ConfigurationError,
    Cost,
    FallbackExceptionGroup,
    RateLimiter,
    RateLimitError,
    current_call,
    guard,
    session,
)
from tests.support.kinds import Gate, Script, attempt


def test_fallbacks_are_tried_in_order_after_the_retries(kind, clock):
    scripts = [Script(OSError()), Script(ValueError()), Script("second"), Script("third")]
    tool = kind.guard(scripts[0], max_retries=1, fallback=[kind.make(s) for s in scripts[1:]])
    assert tool("x") == "second"
    assert [script.runs for script in scripts] == [["x", "x"], ["x"], ["x"], []]


def test_if_all_fail_the_group_holds_every_error(kind):
    errors = (OSError(), ValueError(), KeyError())
    tool = kind.guard(Script(errors[0]), fallback=[kind.make(Script(e)) for e in errors[1:]])
    with pytest.raises(FallbackExceptionGroup) as caught:
        tool()
    assert (caught.value.exceptions, caught.value.tool_name) == (errors, "tool")


def test_a_sync_fallback_serves_an_async_tool_with_its_repaired_arguments_and_defaults(single):
    def search(query: str, limit: int = 5, *, page: int = 1):
        raise OSError

    tool = single.guard(search, fallback=lambda text, count, page: (text, count, page))
    assert tool(query="q", page="2") == ("q", 5, 2)


@pytest.mark.parametrize("limit", ["circuit_breaker", "rate_limit"])
def test_serves_for_an_open_circuit_or_a_limit(kind, limit):
    layers = {"circuit_breaker": CircuitBreaker(1), "rate_limit": RateLimiter(calls_per_hour=1)}
    script = Script(OSError())
    tool = kind.guard(script, fallback=kind.make(Script("served")), **{limit: layers[limit]})
    assert (tool(), tool(), script.calls) == ("served", "served", 1)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"custom_validators": [lambda call: False]}, "validation_failed"),
        ({"approval": True}, "approval_required"),
        ({"approval": Approval(approver=lambda call: 1 / 0)}, "approval_denied"),
        ({"budget": Budget(max_tool_calls=0)}, "budget_exceeded"),
        ({"approval": Approval(when=lambda call: 1 / 0)}, ConfigurationError),
        ({"cost": Cost(lambda call: 1 / 0)}, ConfigurationError),
    ],
)
def test_never_gets_around_validation_approval_or_a_budget(kind, options, code):
    fallback = Script("served")
    error = attempt(kind.guard(Script("ran"), fallback=kind.make(fallback), **options))
    assert (getattr(error, "code", type(error)), fallback.calls) == (code, 0)


def test_one_approval_does_not_serve_the_fallback_twice(single):
    limiter = RateLimiter(calls_per_hour=1)
    guard(lambda: 1, rate_limit=limiter)()
    tool = single.guard(
        Script("ran"), approval=True, rate_limit=limiter, fallback=lambda x: "served"
    )
    with session(approved=[attempt(tool).approval_id]):
        assert tool() == "served"
        assert isinstance(attempt(tool), ApprovalRequired)


def test_a_guarded_fallback_is_refused_by_its_own_budget(single):
    fallback = guard(Script("served").body, budget=Budget(max_tool_calls=0))
    tool = single.guard(Script(OSError()), fallback=[fallback, lambda x: "free"])
    assert attempt(tool).code == "budget_exceeded"


def test_a_fallback_has_its_own_time_after_the_tool_has_used_up_the_deadline(kind):
    gate = Gate()
    fallback = kind.make(lambda x: current_call().time_left or "no limit")
    assert kind.guard(Script(gate), deadline=0.02, fallback=fallback)() == "no limit"
    gate.open()


def test_a_stream_that_has_yielded_is_not_replaced():
    def stream():
        yield 1
        raise OSError

    with pytest.raises(OSError):
        list(guard(stream, fallback=lambda: (yield 2))())


def test_does_not_serve_a_call_that_has_not_got_past_its_approval(kind):
    def check_risk(call):
        raise RateLimitError("a guarded tool that `when` calls", retry_after=1)

    fallback = Script("served")
    tool = kind.guard(Script("ran"), approval=Approval(check_risk), fallback=kind.make(fallback))
    assert (type(attempt(tool)), fallback.calls) == (RateLimitError, 0)


def test_a_limiters_refusal_is_no_way_around_a_spent_budget(single):
    limiter = RateLimiter(calls_per_hour=1)
    tool = single.guard(Script("ran"), rate_limit=limiter, fallback=lambda x: "served")
    with session(budget=Budget(max_tool_calls=2)) as run:
        assert (tool(), tool(), run.usage.tool_calls) == ("ran", "served", 1)
        guard(lambda: 1)()
        assert attempt(tool).code == "budget_exceeded"


def test_parameters_of_the_same_names_are_matched_by_name(single):
    tool = single.guard(
        lambda source, target: 1 / 0, fallback=lambda target, source: source + target
    )
    assert tool("a", "b") == "ab"


async def test_a_lambda_may_hand_over_to_an_async_fallback():
    async def search(query):
        raise OSError

    assert await guard(search, fallback=lambda query: asyncio.sleep(0, query))("q") == "q"
