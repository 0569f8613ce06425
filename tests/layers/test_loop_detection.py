import itertools
from dataclasses import dataclass

import pytest

from agentguard import (
    LoopDetectedError,
    LoopDetector,
    called_by_model,
    guard,
    session,
)
from tests.support.kinds import Script, attempt


@pytest.fixture
def watched():
    with session(loop_detector=LoopDetector()):
        yield


def ran_until_stopped(calls):
    """Make the calls, and return how many ran before the first refusal."""
    for count, (tool, *args) in enumerate(calls):
        if isinstance(attempt(tool, *args), LoopDetectedError):
            return count
    return None


@pytest.mark.parametrize("result", ["same", {"a": [1]}, OSError("same")], ids=repr)
def test_stops_a_repeat_that_brings_nothing_new_until_a_different_call(single, watched, result):
    script = Script(result)
    tool = single.guard(script)
    attempt(tool, 1), attempt(tool, x=1), attempt(tool, 1)
    for _ in range(2):
        error = attempt(tool, 1)
        assert (type(error), error.repeats, error.cycle) == (LoopDetectedError, 3, ["tool"])
    attempt(tool, 2)
    assert script.runs == [1, 1, 1, 2]


@pytest.mark.parametrize(("length", "ran"), [(2, 6), (3, 8), (4, 9), (5, 10), (40, 45), (200, 205)])
def test_stops_cycles_of_any_length_across_tools(watched, length, ran):
    tools = [(guard(lambda: "same", name=f"t{n}"),) for n in range(length)]
    assert ran_until_stopped(tools * 6) == ran


def test_stops_a_long_run_of_failures_and_then_lets_the_agent_carry_on(kind, watched):
    tool = kind.guard(Script(*[KeyError()] * 5, "found"), ignore=KeyError)
    assert ran_until_stopped((tool, n) for n in range(9)) == 5
    assert tool("different") == "found"


def test_after_a_run_of_failures_another_tool_is_not_refused(watched):
    tool = guard(Script(OSError()).body)
    assert (
        ran_until_stopped([*((tool, n) for n in range(5)), (guard(lambda: 1),), (tool, 9)]) is None
    )


def test_leaves_alone_paging_changing_answers_and_polled_tools(kind, watched):
    counter, status, big = itertools.count(), {"job": {"done": 0}}, list(range(100_000))

    def same_object():
        status["job"]["done"] += 1
        return status

    def large():
        return [*big[:50_000], next(counter), *big[50_000:]]

    wait, polled = guard(lambda: None), kind.guard(Script("pending"), polled=True)
    for calls in (
        [(kind.guard(Script([])), page) for page in range(9)],
        [(kind.guard(lambda: next(counter)),)] * 9,
        [(kind.guard(same_object),)] * 9,
        [(kind.guard(large),)] * 9,
        [(polled,)] * 9,
        [(wait,), (polled,)] * 9,
    ):
        assert ran_until_stopped(calls) is None


def test_a_huge_result_that_stays_the_same_is_still_a_loop(watched):
    assert ran_until_stopped([(guard(lambda: list(range(100_000))),)] * 9) == 3


def test_leaves_alone_our_own_retries_and_what_a_tool_calls_itself(single, watched, clock):
    inner = guard(Script(*[OSError()] * 8, "done").body)
    assert single.guard(lambda: inner(), max_retries=8)() == "done"


def test_waiting_for_approval_is_no_loop(watched):
    assert ran_until_stopped([(guard(lambda: 1, approval=True),)] * 9) is None


@pytest.mark.parametrize(
    ("detector", "by_model", "ran"),
    [(None, False, None), (None, True, 3), (False, True, None), (LoopDetector(1), False, 1)],
)
def test_by_default_it_watches_only_a_models_calls(detector, by_model, ran):
    tool = guard(lambda: "same")

    def call():
        if not by_model:
            return tool()
        with called_by_model():
            return tool()

    with session(loop_detector=detector), session("inner"):
        assert ran_until_stopped([(call,)] * 9) == ran


def test_history_is_each_sessions_own_and_a_named_one_continues():
    tool, detector = guard(lambda: "same"), LoopDetector()

    def enter(id):
        with session(id, loop_detector=detector):
            return ran_until_stopped([(tool,)] * 2)

    assert [enter(id) for id in (None, None, "a", "b", "a")] == [None] * 4 + [1]
    detector.reset()
    assert enter("a") is None


def test_leaves_alone_other_instances_and_one_object_that_changes(watched):
    class Host:
        @guard
        def ping(self):
            return "up"

    @dataclass(slots=True)
    class Job:
        done: set

    job = Job(set())
    poll = guard(lambda: job.done.add(len(job.done)) or job)
    assert ran_until_stopped((Host().ping,) for _ in range(9)) is None
    assert ran_until_stopped([(poll,)] * 9) is None


def test_true_is_short_for_a_default_detector():
    with session(loop_detector=True):
        assert ran_until_stopped([(guard(lambda: "same"),)] * 9) == 3
