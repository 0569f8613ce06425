import gc
import itertools
import pickle
import random
import uuid
import weakref
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from agentguard import (
    ConfigurationError,
    LoopDetectedError,
    LoopDetector,
    Toolbox,
    ValidationError,
    guard,
    session,
)
from tests.layers.test_loop_detection import ran_until_stopped
from tests.support.kinds import attempt


@pytest.fixture(autouse=True)
def watched(clock):
    with session(loop_detector=LoopDetector()):
        yield


def counting(answer, name="tool"):
    """Return a tool that answers with `answer(n)` in its nth call."""
    numbers = itertools.count(1)
    return guard(lambda command="": answer(next(numbers)), name=name)


def fail(message):
    raise OSError(message)


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: {"ok": True, "messageId": n},
        lambda n: {"rows": [{"name": "a", "fetched_at": n}], "took_ms": n / 7},
        lambda n: {"at": datetime(2030, 1, 1) + timedelta(seconds=n), "ref": uuid.UUID(int=n)},
        lambda n: [dict.fromkeys("abcdefghij", Decimal(1)) | {"id": n} for _ in range(200)],
        lambda n: f"sent {uuid.UUID(int=n)}",
        lambda n: f"2030-01-01T10:00:{n:02}Z worker is idle",
        lambda n: "test_a .\n" * 2000 + f"1 passed in {n**3 / 7:.2f}s",
        lambda n: f'{{"request_id": "r{n}", "state": "queued"}}',
        lambda n: fail(f"<Job at 0x7f00aa{n:02}> gave up after {n} ms"),
    ],
)
def test_ids_times_and_durations_are_not_news(answer):
    assert ran_until_stopped([(counting(answer),)] * 9) == 3


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: {"id": 1, "percent": n},
        lambda n: {"paid": n},
        lambda n: f"{20 - n} failed in 0.5s",
        lambda n: f"next free day: 2030-01-{n:02}",
        lambda n: f"{n * 7919:012x}",
        lambda n: -n,
        lambda n: object(),
    ],
)
def test_other_changes_are_news(answer):
    assert ran_until_stopped([(counting(answer),)] * 15) is None


@pytest.mark.parametrize(
    "answer",
    [
        lambda n: "Permission denied",
        lambda n: {"exit_code": 255, "stderr": "no", "duration": n},
        lambda n: {"error": "no"},
        lambda n: fail("no"),
    ],
)
def test_the_same_error_for_changing_arguments_is_a_loop(answer):
    tool = counting(answer)
    assert ran_until_stopped((tool, f"try {n}") for n in range(20)) in (5, 6)
    assert not isinstance(attempt(tool, "another way"), LoopDetectedError)


@pytest.mark.parametrize("result", ["ok", "0 errors", '{"error": null}', {"error": None}, []])
def test_the_same_success_for_changing_arguments_is_work(result):
    tool = counting(lambda n: result)
    assert ran_until_stopped((tool, f"file {n}") for n in range(30)) is None


def test_errors_that_keep_changing_get_longer():
    tool = counting(lambda n: fail(f"Traceback:\nno column c{n}"))
    assert ran_until_stopped((tool, f"try {n}") for n in range(20)) == 8


@pytest.mark.parametrize("seed", range(5))
def test_repeats_need_not_be_adjacent_or_regular(seed):
    rng, view = random.Random(seed), guard(lambda page: f"text of {page}")
    pages = [f"new {n}" if n % 5 == 4 else rng.choice("abcd") for n in range(25)]
    assert ran_until_stopped((view, page) for page in pages) is not None


def test_a_long_cycle_of_records_is_stopped():
    tool = guard(lambda n: {"n": n, "id": uuid.uuid4().hex})
    assert 30 < ran_until_stopped([(tool, n) for n in range(30)] * 3) <= 65


@pytest.mark.parametrize("outcome", [lambda n: "1 failed", lambda n: fail("1 failed")])
@pytest.mark.parametrize(("name", "text"), [("edit_file", "x = {}"), ("sh", "sed -i s/a/{}/ f")])
def test_checks_may_run_again_after_each_edit(outcome, name, text):
    edit, tests = counting(lambda n: "done", name), counting(outcome, "tests")
    checks = [(tests, suite) for suite in ("unit", "lint", "types")]
    calls = [call for n in range(12) for call in [(edit, text.format(n)), *checks]]
    assert ran_until_stopped(calls) is None


def test_an_edit_is_no_excuse_for_itself():
    assert ran_until_stopped([(counting(lambda n: None, "write_file"), "a")] * 9) == 3


def test_undoing_and_redoing_an_edit_is_a_loop():
    edit, tests = counting(lambda n: "done", "edit"), counting(lambda n: "1 failed", "tests")
    assert ran_until_stopped([(edit, "a"), (tests,), (edit, "b"), (tests,)] * 4) is not None


@pytest.mark.parametrize("answer", [lambda n: "running", lambda n: fail("not up yet")])
@pytest.mark.parametrize(("pause", "ran"), [(120, None), (15, None), (3, 3)])
def test_a_poll_has_real_time_between_its_calls(clock, answer, pause, ran):
    status = counting(answer)
    assert ran_until_stopped((clock.advance(pause), status)[1:] for _ in range(12)) == ran


def test_a_tool_may_do_the_waiting_but_a_slow_failure_is_no_wait(clock):
    sleep, status = counting(lambda n: clock.advance(2), "sleep"), counting(lambda n: "running")
    assert ran_until_stopped([(sleep,), (status,)] * 12) is None
    assert ran_until_stopped([(counting(lambda n: (clock.advance(60), fail("no"))),)] * 9) == 3


def test_the_poll_interval_is_a_setting(clock):
    status = counting(lambda n: "running")
    with session(loop_detector=LoopDetector(poll_interval=timedelta(seconds=2))):
        assert ran_until_stopped((clock.advance(3), status)[1:] for _ in range(9)) is None
    with pytest.raises(ConfigurationError, match="poll_interval"):
        LoopDetector(poll_interval=-1)


def search(query: str, limit: int = 1):
    return query


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("search", lambda n: {"limit": "x"}),
        ("search", lambda n: {"query": "a", "limit": f"x{n}"}),
        ("search", lambda n: "{not json"),
        ("serach", lambda n: {"query": "a"}),
    ],
)
def test_the_same_invalid_call_is_a_loop_and_the_corrected_one_runs(name, arguments):
    box = Toolbox([search])
    seen = [box.call(name, arguments(n)).error for n in range(8)]
    assert [isinstance(error, LoopDetectedError) for error in seen] == [False] * 3 + [True] * 5
    assert seen[0].feedback in seen[-1].feedback
    assert box.call("search", {"query": "a"}).ok


def test_invalid_calls_are_no_loop_where_detection_is_off():
    with session(loop_detector=False):
        assert all(isinstance(attempt(guard(search)), ValidationError) for _ in range(9))


def test_the_feedback_names_what_repeated_and_what_to_do():
    first, second = counting(lambda n: "a", "look"), counting(lambda n: "b", "list")
    error = [attempt(tool) for tool in [first, second] * 4][-1]
    assert error.cycle == ["look", "list"]
    assert "look, list" in error.feedback
    assert "let 15 seconds pass" in pickle.loads(pickle.dumps(error)).feedback


def test_old_results_are_let_go():
    class Result:
        pass

    tool = guard(lambda n: Result())
    results = [weakref.ref(tool(n)) for n in range(600)]
    gc.collect()
    assert sum(result() is not None for result in results) <= 12
