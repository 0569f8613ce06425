import pytest

from agentguard import (
    ConfigurationError,
    OutcomeUnknownError,
    ToolTimeoutError,
    ValidationError,
    guard,
)
from agentguard.testing import Fault, HTTPFault, inject_faults
from tests.support.kinds import attempt, call, finish


def answer():
    return "real"


def test_a_script_meets_attempts_in_turn_and_then_the_tool_works(kind):
    tool, error = guard(kind.make(answer)), OSError()
    with inject_faults(tool, error, None, Fault(response="bad")) as faults:
        assert [attempt(call, tool) for _ in range(4)] == [error, "real", "bad", "real"]
    assert (faults.attempts, faults.injected) == (4, 2)


def test_the_real_retry_layer_obeys_an_injected_retry_after(kind, clock):
    tool = guard(kind.make(answer), max_retries=3)
    with inject_faults(tool, HTTPFault(429, retry_after=7), HTTPFault(404)):
        assert str(attempt(call, tool)) == "404 Not Found"
    assert clock.sleeps == [7]


def test_a_bad_response_meets_the_real_validators(kind):
    tool = guard(kind.make(answer), output_validators=[lambda call, value: value == "real"])
    with inject_faults(tool, Fault(response=None)):
        assert isinstance(attempt(call, tool), ValidationError)


def test_latency_times_out_in_real_time(kind):
    tool = guard(kind.make(answer), timeout=0.02)
    with inject_faults(tool, Fault(delay=5)):
        assert isinstance(attempt(call, tool), ToolTimeoutError)


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_latency_times_out_on_a_fake_clock(kind, clock, limit):
    tool = guard(kind.make(answer), **{limit: 600})
    with inject_faults(tool, Fault(delay=500), Fault(delay=700)):
        assert call(tool) == "real"
        error = attempt(call, tool)
    assert isinstance(error, ToolTimeoutError) and error.timeout == 600
    assert clock.elapsed == pytest.approx(1100, abs=30)


def test_an_answer_can_be_lost_after_the_tool_has_acted(single):
    acted = []
    tool = guard(single.make(lambda: acted.append(1)), at_most_once=True, max_retries=3)
    with inject_faults(tool, Fault(ConnectionResetError, after=True)):
        assert isinstance(attempt(call, tool), ConnectionResetError)
        assert isinstance(attempt(call, tool), OutcomeUnknownError)
    assert acted == [1]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_stream_can_break_midway(is_async):
    seen = []

    def numbers():
        yield from range(5)

    async def async_numbers():
        for number in range(5):
            yield number

    check = [lambda call, item: seen.append(item)]
    tool = guard(async_numbers if is_async else numbers, output_validators=check)
    with inject_faults(tool, Fault(OSError, after=2)), pytest.raises(OSError):
        await finish(tool()) if is_async else list(tool())
    assert seen == [0, 1]


def test_a_seed_fixes_which_attempts_fail():
    tool = guard(answer)

    def failures(seed):
        with inject_faults(tool, OSError, KeyError, rate=0.2, seed=seed):
            return [type(attempt(tool)) for _ in range(300)]

    assert failures(1) == failures(1) != failures(2)
    assert 210 < failures(1).count(str) < 270
    assert set(failures(1)) == {str, OSError, KeyError}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Fault(),
        lambda: Fault(OSError, response=1),
        lambda: Fault(delay=-1),
        lambda: HTTPFault(200),
        lambda: inject_faults(guard(answer)).__enter__(),
        lambda: inject_faults(guard(answer), "oops").__enter__(),
        lambda: inject_faults(guard(answer), OSError, rate=20).__enter__(),
    ],
)
def test_refuses_an_impossible_fault(mistake):
    with pytest.raises(ConfigurationError):
        mistake()
