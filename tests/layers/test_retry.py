"""F3 and F4. The HTTP clients are in tests/core/test_outcomes.py."""

from dataclasses import dataclass

import pytest
import tenacity

from agentguard import (
    ConcurrencyLimiter,
    ModelRetry,
    Retry,
    ToolTimeoutError,
    ValidationError,
    guard,
    session,
)
from tests.support.kinds import Gate, Script, attempt, call, in_background


def test_retries_until_it_succeeds_or_raises_the_last_error(kind, clock):
    assert kind.guard(Script(OSError(), OSError(), "done"), max_retries=2)() == "done"
    errors = [OSError(1), OSError(2), OSError(3)]
    assert attempt(kind.guard(Script(*errors, "done"), max_retries=2)) is errors[2]


def test_backoff_doubles_has_jitter_and_stays_under_max_delay(clock):
    attempt(guard(Script(OSError()).body, retry=Retry(12, initial_delay=1, max_delay=10)))
    assert all(2**n <= wait <= 2**n + 1 for n, wait in enumerate(clock.sleeps[:4]))
    assert all(5 <= wait <= 10 for wait in clock.sleeps[4:])
    assert len(set(clock.sleeps)) == 12


def test_takes_a_tenacity_wait_strategy(kind, clock):
    wait = tenacity.wait_incrementing(start=2, increment=20)
    attempt(kind.guard(Script(OSError()), retry=Retry(3, wait=wait)))
    assert clock.sleeps == [2, 22, 30]


@pytest.mark.parametrize("on", [OSError, (OSError,), lambda error: isinstance(error, OSError)])
def test_on_narrows_what_is_retried(kind, clock, on):
    script = Script(OSError(), ValueError(), "done")
    assert isinstance(attempt(kind.guard(script, retry=Retry(on=on))), ValueError)


def test_backoff_holds_no_slot(kind, clock):
    limiter, running = ConcurrencyLimiter(1), []
    retry = Retry(wait=lambda state: running.append(limiter.running) or 1)
    kind.guard(Script(OSError(), "done"), retry=retry, concurrency_limit=limiter)()
    assert running == [0]


def test_stops_when_the_next_wait_would_pass_the_deadline(kind, clock):
    script = Script(OSError())
    error = attempt(kind.guard(script, retry=Retry(9, wait=tenacity.wait_fixed(25)), deadline=70))
    assert (type(error), script.calls) == (OSError, 3)


@pytest.mark.parametrize(("idempotent", "calls"), [(False, 1), (True, 3)])
def test_our_timeout_is_retried_only_if_the_tool_is_idempotent(kind, clock, idempotent, calls):
    gate = Gate()
    error = attempt(kind.guard(Script(gate), timeout=0.02, max_retries=2, idempotent=idempotent))
    gate.open()
    assert (type(error), len(clock.sleeps) + 1) == (ToolTimeoutError, calls)
    assert idempotent or "idempotent=True" in error.__notes__[0]


@pytest.mark.parametrize(("idempotent", "calls"), [(False, 1), (True, 2)])
def test_a_rejected_result_is_retried_only_if_the_tool_is_idempotent(
    kind, clock, idempotent, calls
):
    script = Script("bad", "good")
    checks = [lambda call, value: value == "good"]
    result = attempt(
        kind.guard(script, output_validators=checks, max_retries=2, idempotent=idempotent)
    )
    assert (script.calls, isinstance(result, ValidationError)) == (calls, not idempotent)


@pytest.mark.parametrize("error", [ModelRetry("ask for less"), KeyError("a bug in the validator")])
def test_a_validators_advice_or_crash_does_not_run_the_tool_again(kind, clock, error):
    script, check = Script("ran"), Script(error).body
    options = {"output_validators": [lambda call, value: check()], "idempotent": True}
    assert isinstance(attempt(kind.guard(script, max_retries=2, **options)), Exception)
    assert script.calls == 1


@pytest.mark.parametrize("rewrap", [False, True])
def test_nested_guards_do_not_multiply_retries(kind, clock, rewrap):
    script = Script(OSError())
    inner = guard(guard(script.body, max_retries=2), timeout=20)

    def outer():
        try:
            call(inner)
        except OSError as error:
            if rewrap:
                raise RuntimeError("wrapped") from error
            raise

    attempt(kind.guard(outer, max_retries=2))
    assert script.calls == 3


def test_an_outer_guard_retries_for_an_inner_one_that_does_not(clock):
    script = Script(OSError())
    tool = guard(guard(script.body), max_retries=2)
    attempt(tool), attempt(tool)
    assert script.calls == 6


def test_the_callers_own_timeout_does_not_keep_its_backup_from_being_retried(kind, clock):
    backup = kind.guard(Script(OSError(), "done"), max_retries=1)
    try:
        raise TimeoutError
    except TimeoutError:
        assert backup() == "done"


def test_an_inner_guards_rejection_is_not_retried_under_another_name(clock):
    script = Script("bad")
    inner = guard(script.body, output_validators=[lambda call, value: False])

    @guard(max_retries=2)
    def outer():
        try:
            inner()
        except ValidationError as error:
            raise RuntimeError("wrapped") from error

    assert (type(attempt(outer)), script.calls) == (RuntimeError, 1)


def test_a_frozen_exception_arrives_as_it_is():
    @dataclass(frozen=True)
    class SlowError(TimeoutError):
        pass

    assert isinstance(attempt(guard(Script(SlowError()).body, max_retries=1)), SlowError)


def test_bind_carries_the_deadline_and_the_retry_count_into_a_thread(clock):
    script = Script(OSError())
    inner = guard(script.body, max_retries=2)

    @guard(max_retries=2)
    def outer():
        raise in_background(run.bind(inner)).result()

    with session() as run:
        attempt(outer)
    assert script.calls == 3
