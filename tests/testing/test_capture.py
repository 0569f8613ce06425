from agentguard import guard, session
from agentguard.testing import capture_calls, inject_faults
from tests.support.kinds import attempt, call, together


def add(a: int, b: int = 1):
    return a + b


def test_gives_each_calls_arguments_result_and_events(kind, clock):
    tool = guard(kind.make(add), max_retries=1, cost=0.5)
    with capture_calls() as calls, session("chat"), inject_faults(tool, OSError):
        call(tool, "2")
    call(tool, 5)
    (seen,) = calls
    assert (seen.arguments, seen.result, seen.outcome) == ({"a": 2, "b": 1}, 3, "succeeded")
    assert (seen.attempts, seen.cost, seen.session.id) == (2, 1, "chat")
    assert [event.name for event in seen.events] == ["retrying"]


def test_tells_what_ran_from_what_was_refused():
    inner = guard(add)
    outer = guard(lambda: inner(1), name="outer")
    with capture_calls() as calls:
        outer()
        error = attempt(inner, 1, 2, 3)
    assert calls.names == ["outer", "add", "add"]
    assert calls.ran.names == ["outer", "add"]
    assert [call.error for call in calls.of(inner)] == [None, error]
    assert calls.of("add")[1].code == "validation_failed"


def test_sees_every_thread():
    tool = guard(add)
    with capture_calls() as calls:
        together(8, lambda: tool(1))
    assert [call.result for call in calls] == [2] * 8
