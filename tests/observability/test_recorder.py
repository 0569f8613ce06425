import contextlib
import dataclasses
import datetime
import json
import os
import sqlite3
import subprocess
import sys
import textwrap

import pydantic
import pytest

from agentguard import (
    Cache,
    ConfigurationError,
    Cost,
    LLMCost,
    Recorder,
    Toolbox,
    argument_checker,
    configure,
    guard,
    session,
)
from agentguard.testing import Fault, inject_faults
from tests.support.kinds import Gate, attempt, call, until
from tests.support.llm_server import LLMServer

KEY = "sk-" + "a1B2" * 8


def find(x: int = 0):
    return x


def echo(value=None, **more):
    return value


def run(program, path):
    start = "import multiprocessing, os, sys, threading\nfrom agentguard import *\n"
    start += "tool = guard(lambda: 1)\npath = sys.argv[1]\n"
    command = [sys.executable, "-c", start + textwrap.dedent(program), str(path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done


def test_records_session_timing_attempts_outcome_and_cost(kind, clock, recording):
    tool = guard(kind.make(find), cost=0.01, max_retries=1)
    configure(record=recording.path)
    with session("s", tenant="t"), inject_faults(tool, Fault(ConnectionError, delay=2)):
        call(tool, 1)
    (row,) = recording.calls()
    assert row["time"] == "2030-01-01T00:00:00.000000+00:00"
    assert row["duration"] == pytest.approx(clock.elapsed, abs=1e-5)
    names = "tool", "tenant", "session", "attempts", "outcome", "cost"
    assert [row[name] for name in names] == ["find", "t", "s", 2, "succeeded", 0.02]
    assert [(e["name"], e["call_id"]) for e in recording.events] == [("retrying", row["call_id"])]


def test_tells_the_ways_of_ending_apart(recording):
    tool = guard(find, cache=Cache(60), ignore=KeyError)
    covered = guard(find, fallback=lambda x: 0)
    configure(record=recording.path)
    with inject_faults(tool, OSError, KeyError), inject_faults(covered, OSError):
        for argument in (1, 1, 1, 1, "one"):
            attempt(tool, argument)
        covered()
    assert [(row["outcome"], row["code"], row["attempts"]) for row in recording.calls()] == [
        ("failed", "OSError", 1),
        ("declined", "KeyError", 1),
        ("succeeded", None, 1),
        ("succeeded", "reused", 0),
        ("refused", "validation_failed", 0),
        ("succeeded", "fallback", 1),
    ]


def test_a_call_belongs_to_the_nearest_named_session(recording):
    configure(record=recording.path)
    with session("outer"), session("inner"), session():
        guard(find)()
    assert recording.calls()[0]["session"] == "inner"


def test_records_refusals_that_come_before_any_guard(recording):
    box, check = Toolbox([find]), argument_checker("other", {"type": "object", "required": ["x"]})
    configure(record=recording.path)
    with session("chat"):
        box.call("fnid", {})
        box.call("find", '{"x": ')
        box.call("find", {"x": "one"})
        attempt(check, {})
    assert [(row["session"], row["tool"], row["code"]) for row in recording.calls()] == [
        ("chat", "(unknown)", "unknown_tool"),
        ("chat", "find", "validation_failed"),
        ("chat", "find", "validation_failed"),
        ("chat", "other", "validation_failed"),
    ]


def test_a_model_streams_cost_is_what_it_settles_at(recording):
    with LLMServer("Hello") as server, session("chat") as run:
        create = guard(server.openai().chat.completions.create, cost=LLMCost())
        recorder = Recorder(recording.path, arguments=True, results=True)
        configure(record=recorder)
        messages = [{"role": "user", "content": "Hi"}]
        stream = create(model="gpt-4o", messages=messages, max_tokens=999, stream=True)
        recorder.flush()
        reserved = run.usage.cost
        assert list(stream)
    assert recording.calls()[0]["cost"] == run.usage.cost < reserved


def test_keeps_no_arguments_or_results_unless_asked(recording):
    configure(record=recording.path)
    guard(echo)("private-words")
    attempt(guard(find), "private-words")
    assert len(recording.calls()) == 2
    assert b"private-words" not in recording.path.read_bytes()
    assert recording.path.stat().st_mode & 0o077 == 0


class Login(pydantic.BaseModel):
    user: str
    password: str


@dataclasses.dataclass
class Client:
    api_key: str


@pytest.mark.parametrize(
    "value",
    [
        {"password": "hunter2"},
        {"outer": [{"X-Api-Key": "hunter2"}]},
        {"accessToken": {"nested": "hunter2"}},
        [("Authorization", "hunter2")],
        {"name": "DB_PASSWORD", "value": "hunter2"},
        {"auth": ("me", "hunter2")},
        Login(user="me", password="hunter2"),
        Client("hunter2"),
        pydantic.SecretStr("hunter2"),
        '{"password": "hunter2"}',
        "postgres://me:hunter2@db/app",
        f"the key is {KEY}",
        {KEY: 1},
        "x" * 15_960 + " postgres://me:hunter2hunter2hunter2hunter2hunter2@db/app",
    ],
    ids=range(14),
)
def test_redacts_secrets_by_name_and_by_pattern(recording, value):
    configure(record=Recorder(recording.path, arguments=True, results=True))
    guard(echo)(value)
    (row,) = recording.calls()
    assert {"arguments", "result"} <= row.keys()
    data = recording.path.read_bytes()
    assert b"hunter2" not in data and KEY.encode() not in data


def test_records_values_as_they_were_at_the_call(recording):
    @guard
    def add_to(items: list, day: datetime.date, max_tokens: int = 5):
        items.append(2)
        return items

    configure(record=Recorder(recording.path, arguments=True, results=True))
    add_to([1], datetime.date(2030, 1, 2)).append(3)
    (row,) = recording.calls()
    assert row["arguments"] == {"items": [1], "day": "2030-01-02", "max_tokens": 5}
    assert row["result"] == [1, 2]


def test_awkward_values_neither_fail_the_call_nor_lose_the_record(recording):
    circular = []
    circular += [circular, circular]
    iterator = iter([1, 2])
    values = [circular, iterator, b"\xff", float("nan"), 10**5000, "\ud800\0", "é" * 10**6, {1: 2}]
    configure(record=Recorder(recording.path, arguments=True, results=True))
    with session("\ud800"):
        for value in values:
            assert guard(echo)(value) is value
        attempt(guard(find), 1, 2, 3)
    rows = recording.calls()
    assert len(rows) == len(values) + 1
    assert max(len(json.dumps(row, ensure_ascii=False, allow_nan=False)) for row in rows) < 40_000
    assert list(iterator) == [1, 2]


@pytest.mark.parametrize("retries", [0, 1])
def test_a_cost_that_settles_late_is_corrected(recording, retries):
    gate, settled = Gate(), []
    holds = [gate.hold, lambda: "quick"]
    cost = Cost(1, actual=lambda value: 0.25)
    tool = guard(
        lambda: holds.pop(0)(), timeout=0.3, cost=cost, idempotent=True, max_retries=retries
    )
    recorder = Recorder(recording.path)
    configure(record=recorder, on_event=lambda event: settled.append(event.name))
    attempt(tool)
    recorder.flush()
    gate.open()
    until(lambda: "abandoned_call_ended" in settled)
    assert recording.calls()[0]["cost"] == 0.25 * (retries + 1)


def test_rows_reach_the_file_without_a_flush(recording):
    configure(record=recording.path)
    guard(find)()
    with contextlib.closing(sqlite3.connect(recording.path)) as database:
        until(lambda: database.execute("SELECT count(*) FROM calls").fetchone() == (1,))


def test_four_processes_share_a_new_file_and_lose_nothing(recording):
    run(
        """
        def work():
            configure(record=path)
            for _ in range(25_000):
                tool()
        workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(4)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        """,
        recording.path,
    )
    with contextlib.closing(sqlite3.connect(recording.path)) as database:
        counts = database.execute("SELECT count(*), count(DISTINCT call_id) FROM calls").fetchone()
    assert counts == (100_000, 100_000)


def test_a_forked_child_does_not_write_its_parents_rows(recording):
    run(
        """
        configure(record=path)
        for _ in range(10):
            [tool() for _ in range(100)]
            child = multiprocessing.get_context("fork").Process(target=tool)
            child.start()
        [child.join() for child in multiprocessing.active_children()]
        """,
        recording.path,
    )
    rows = recording.calls()
    assert len(rows) == len({row["call_id"] for row in rows}) == 1010


def test_flushes_at_exit_even_calls_made_while_exiting(recording):
    run("import atexit; atexit.register(tool); configure(record=path); tool()", recording.path)
    assert len(recording.calls()) == 2


def test_a_busy_daemon_thread_does_not_hold_up_the_exit(recording):
    run(
        """
        configure(record=path)
        tool()
        threading.Thread(target=lambda: [tool() for _ in iter(int, 1)], daemon=True).start()
        """,
        recording.path,
    )
    assert recording.calls()


def test_the_oldest_calls_make_room_under_the_cap(recording):
    recorder = Recorder(recording.path, arguments=True, max_bytes=1_000_000)
    configure(record=recorder)
    tool = guard(echo)
    for number in range(6000):
        tool(number, padding="x" * 300)
    rows = recording.calls()
    assert recording.path.stat().st_size <= 1_000_000
    assert [row["arguments"]["value"] for row in rows] == list(range(recording.pruned, 6000))
    assert len(rows) > 1000


def test_a_full_queue_drops_counts_and_reports(recording, events):
    recorder = Recorder(recording.path, max_queued=10)
    configure(record=recorder)
    tool = guard(find)
    with contextlib.closing(sqlite3.connect(recording.path)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert [tool(number) for number in range(100)] == list(range(100))
    kept = len(recording.calls())
    assert 10 <= kept <= 20
    assert recorder.dropped == recording.dropped == 100 - kept
    assert sum(e.data["count"] for e in events if e.name == "records_dropped") == 100 - kept


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
def test_a_full_disk_fails_no_call_and_recording_resumes(recording):
    done = run(
        """
        import resource
        recorder = Recorder(path)
        configure(record=recorder)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        assert sum(tool() for _ in range(500)) == 500
        recorder.flush()
        configure(record=recorder)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        tool()
        """,
        recording.path,
    )
    assert len(recording.calls()) == 1
    assert recording.dropped == 500
    assert "records_dropped" in done.stderr and done.stdout == ""


def test_a_file_that_was_moved_away_is_made_again(recording):
    configure(record=recording.path)
    recording.path.rename(recording.path.with_name("yesterday.db"))
    guard(find)()
    assert len(recording.calls()) == 1


def test_leaves_a_file_that_is_not_a_trace_untouched(tmp_path):
    notes, other = tmp_path / "notes.txt", tmp_path / "other.db"
    notes.write_text("my notes\n" * 50)
    with contextlib.closing(sqlite3.connect(other)) as database:
        database.execute("CREATE TABLE calls (a)")
    for path in (notes, other):
        before = path.read_bytes()
        with pytest.raises(ConfigurationError, match="cannot record to"):
            configure(record=path)
        assert path.read_bytes() == before


@pytest.mark.parametrize("path", [True, "", ":memory:", "sqlite:///t.db", "no/such/folder.db", "."])
def test_refuses_an_impossible_path_and_keeps_recording(recording, path):
    configure(record=recording.path)
    with pytest.raises(ConfigurationError):
        configure(record=path)
    guard(find)()
    assert len(recording.calls()) == 1
