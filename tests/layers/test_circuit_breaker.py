"""B1, and what counts as a failure (F1, F2)."""

import asyncio
import contextlib

import pytest

from agentguard import (
    CircuitBreaker,
    CircuitOpenError,
    CircuitState,
    ModelRetry,
    Policy,
    RateLimiter,
    guard,
    session,
)
from tests.support.http import StatusError
from tests.support.kinds import Gate, Script, attempt, in_background, until


def tripped(kind, clock, *steps, **settings):
    """Return a breaker that is due for a probe, its tool and the script."""
    breaker = CircuitBreaker(failure_threshold=1, recovery_timeout=10, **settings)
    script = Script(OSError(), *steps)
    tool = kind.guard(script, circuit_breaker=breaker, ignore=KeyError)
    attempt(tool)
    clock.advance(10)
    return breaker, tool, script


def test_opens_after_consecutive_failures_and_says_when_it_will_probe(kind, clock):
    breaker = CircuitBreaker(failure_threshold=2, recovery_timeout=60)
    script = Script(OSError(), "fine", OSError(), OSError(), "back")
    tool = kind.guard(script, circuit_breaker=breaker)
    assert [(attempt(tool), breaker.state)[1] for _ in range(4)] == ["closed"] * 3 + ["open"]
    clock.advance(15)
    error = attempt(tool)
    assert (type(error), error.recovery_in, script.calls) == (CircuitOpenError, 45, 4)
    clock.advance(error.recovery_in)
    assert breaker.state is CircuitState.HALF_OPEN
    assert (tool(), breaker.state) == ("back", CircuitState.CLOSED)


def test_opens_on_a_failure_rate_once_it_has_seen_enough_calls(kind):
    breaker = CircuitBreaker(failure_rate=0.5)
    tool = kind.guard(Script(*[OSError(), "fine"] * 5), circuit_breaker=breaker)
    assert [(attempt(tool), breaker.state)[1] for _ in range(10)] == ["closed"] * 9 + ["open"]


def test_a_failed_probe_opens_it_again_and_success_threshold_is_obeyed(kind, clock):
    breaker, tool, _ = tripped(kind, clock, OSError(), "fine", success_threshold=2)
    attempt(tool)
    assert attempt(tool).recovery_in == 10
    clock.advance(10)
    assert [(tool(), breaker.state)[1] for _ in range(2)] == ["half_open", "closed"]


def test_fifty_callers_at_a_half_open_breaker_make_one_probe(kind, clock):
    gate = Gate()
    breaker, tool, script = tripped(kind, clock, gate)
    callers = [in_background(tool) for _ in range(50)]
    until(lambda: sum(caller.done() for caller in callers) + len(gate.arrivals) == 50)
    gate.open()
    refused = [c.result() for c in callers if isinstance(c.result(), CircuitOpenError)]
    assert (script.calls, len(refused), breaker.state) == (2, 49, CircuitState.CLOSED)
    assert all(error.recovery_in > 0 for error in refused)


@pytest.mark.parametrize("ending", [KeyError(), asyncio.CancelledError()], ids=repr)
def test_an_ignored_or_cancelled_probe_frees_its_place(kind, clock, ending):
    breaker, tool, _ = tripped(kind, clock, ending, "fine")
    with contextlib.suppress(type(ending)):
        tool()
    assert breaker.state is CircuitState.HALF_OPEN
    assert tool() == "fine"


def test_a_hung_probe_frees_its_place_and_its_late_failure_changes_nothing(kind, clock):
    gate = Gate(then=OSError())
    breaker, tool, _ = tripped(kind, clock, gate, "fine")
    hung = in_background(tool)
    gate.wait_for()
    clock.advance(attempt(tool).recovery_in)
    assert tool() == "fine"
    gate.open()
    assert isinstance(hung.result(), OSError)
    assert breaker.state is CircuitState.CLOSED


def test_a_success_from_before_it_opened_does_not_close_it(kind, clock):
    gate, breaker = Gate(), CircuitBreaker(failure_threshold=1, recovery_timeout=10)
    tool = kind.guard(Script(gate, OSError()), circuit_breaker=breaker)
    slow = in_background(tool)
    gate.wait_for()
    attempt(tool)
    gate.open()
    assert (slow.result(), breaker.state) == ("done", CircuitState.OPEN)


@pytest.mark.parametrize("answer", [KeyError(), ModelRetry("again"), StatusError(404)], ids=repr)
def test_answers_are_not_counted_retried_or_sent_to_a_fallback(kind, answer):
    breaker, script = CircuitBreaker(failure_threshold=1), Script(answer)
    fallback = kind.make(Script("fallback"))
    options = {"circuit_breaker": breaker, "ignore": (KeyError,), "fallback": fallback}
    assert attempt(kind.guard(script, max_retries=2, **options)) is answer
    assert (script.calls, breaker.state) == (1, CircuitState.CLOSED)


def test_arguments_that_do_not_fit_are_no_failure_even_with_validation_off(kind, clock):
    breaker = CircuitBreaker(failure_threshold=1)
    tool = kind.guard(Script("ran"), validate_input=False, circuit_breaker=breaker, max_retries=2)
    assert (type(attempt(tool, unknown=1)), breaker.state, clock.sleeps) == (
        TypeError,
        "closed",
        [],
    )


def test_a_nested_tools_refusal_is_not_counted_or_retried(kind, clock):
    inner = guard(lambda: 1, rate_limit=RateLimiter(calls_per_hour=1))
    inner()
    breaker = CircuitBreaker(failure_threshold=1)
    error = attempt(kind.guard(lambda: inner(), circuit_breaker=breaker, max_retries=2))
    assert (error.code, breaker.state, clock.sleeps) == ("rate_limited", "closed", [])


def test_one_object_is_one_state_until_it_is_reset():
    breaker = CircuitBreaker(failure_threshold=1)
    first, second = (guard(Script(s).body, circuit_breaker=breaker) for s in (OSError(), "fine"))
    attempt(first)
    assert isinstance(attempt(second), CircuitOpenError)
    breaker.reset()
    assert second() == "fine"


def test_per_tenant_state_is_read_and_reset_for_the_current_tenant():
    breaker = CircuitBreaker(failure_threshold=1, per="tenant")
    tool = guard(Script(OSError(), "fine").body, circuit_breaker=breaker)
    with session(tenant="acme"):
        attempt(tool)
        assert breaker.state is CircuitState.OPEN
    with session(tenant="globex"):
        breaker.reset()
        assert (tool(), breaker.state) == ("fine", CircuitState.CLOSED)
    assert breaker.state is CircuitState.OPEN
    breaker.reset()
    assert breaker.state is CircuitState.CLOSED


def test_a_policys_breaker_that_is_held_open_also_stops_tools_made_later():
    policy = Policy(circuit_breaker=(breaker := CircuitBreaker()))
    early = guard(lambda: "ok", policy=policy)
    early()
    breaker.open()
    tools = early, guard(lambda: "ok", policy=policy)
    assert [type(attempt(tool)) for tool in tools] == [CircuitOpenError] * 2
    breaker.reset()
    assert [tool() for tool in tools] == ["ok"] * 2
