import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from agentguard import Budget, Recorder, Toolbox, configure, guard, run_agent, session
from agentguard.agent import ToolRequest
from agentguard.testing import FakeClock, FunctionModel, inject_faults
from tests.support.kinds import attempt

FORMAT_1 = Path(__file__).parent / "format_1.db"
COMMANDS = [["sessions"], ["show", "a"], ["stats"], ["export"], ["report"]]


@pytest.fixture
def trace(tmp_path, clock):
    """Session a has waits of 1 to 20 s. Session b, a day later, has the trouble."""
    path = tmp_path / "traces.db"
    wait = guard(lambda seconds: clock.advance(seconds), name="wait", cost=0.01, max_retries=1)
    outer = guard(lambda: wait(0), name="outer")
    configure(record=path)
    with session("a", tenant="acme"):
        for seconds in range(1, 21):
            wait(seconds)
    clock.advance(86_400)
    with session("b", budget=Budget(0.02)), inject_faults(wait, OSError("down"), OSError("down")):
        attempt(outer)
        clock.advance(1)
        attempt(wait, 0)
    configure(record=None)
    return path


def test_lists_sessions_latest_first(cli, trace):
    b, a = cli("sessions", trace, "--json").data
    assert a == {
        "session": "a",
        "tenant": "acme",
        "started": "2030-01-01T00:00:00.000000+00:00",
        "duration": 210,
        "calls": 20,
        "failed": 0,
        "refused": 0,
        "cost": 0.2,
    }
    assert (b["calls"], b["failed"], b["refused"]) == (3, 2, 1)
    dearest = cli("sessions", trace, "--sort", "cost", "--limit", 1)
    assert dearest.out.splitlines()[1].split()[:2] == ["a", "acme"]
    assert "first 1" in dearest.err


def test_gives_percentiles_of_the_calls_that_ran(cli, trace):
    (tool,) = cli("stats", trace, "--json", "--tenant", "acme").data
    assert [tool[name] for name in ("p50", "p95", "max", "cost")] == [10, 19, 20, 0.2]
    (tool,) = cli("stats", trace, "--json", "--session", "b", "--tool", "wait").data
    assert (tool["errors"], tool["refusals"]) == ({"OSError": 1}, {"budget_exceeded": 1})
    assert tool["retries"] == 1 and tool["p50"] > 0
    row = cli("stats", trace).out.splitlines()[1]
    assert " ".join(row.split()) == "wait 22 1 0 1 1 10 s 19 s $0.22"


def test_shows_a_session_with_nested_calls_and_events(cli, trace):
    calls = cli("show", trace, "b", "--json").data
    assert [(call["tool"], call["depth"]) for call in calls] == [
        ("outer", 0),
        ("wait", 1),
        ("wait", 0),
    ]
    text = cli("show", trace, "b").out
    for part in ("3 calls, $0.02", "retrying attempt=1", "OSError: down", "(budget_exceeded)"):
        assert part in text
    assert "no call of session 'c'" in cli("show", trace, "c").complaint


def test_shows_where_an_agents_run_gave_up(cli):
    configure(record="t.db")
    model = FunctionModel(lambda messages, tools: ToolRequest("missing"))
    with session("chat"):
        attempt(run_agent, model, Toolbox([]), "Go", max_steps=2)
    configure(record=None)
    text = cli("show", "t.db", "chat").out
    assert "unknown_tool: 'missing'" in text and "run_gave_up" in text.splitlines()[-1]


def test_does_not_mix_two_tenants_sessions(cli, trace):
    configure(record=trace)
    with session("a", tenant="globex"):
        guard(lambda: 1)()
    configure(record=None)
    assert "--tenant" in cli("show", trace, "a").complaint
    assert len(cli("show", trace, "a", "--tenant", "globex", "--json").data) == 1


def test_exports_calls_and_events_in_the_order_of_time(cli, trace):
    records = [json.loads(line) for line in cli("export", trace).out.splitlines()]
    assert records == cli("export", trace, "--json").data
    assert [r["time"] for r in records] == sorted(r["time"] for r in records)
    assert sum(r["type"] == "call" for r in records) == 23
    assert {r["version"] for r in records} == {1}
    cli("export", trace, "-o", "out.jsonl")
    assert len(Path("out.jsonl").read_text().splitlines()) == len(records)


@pytest.mark.parametrize(
    "since", ["2030-01-02", " 2030-01-02 00:00 UTC", "2030-01-01T19:00-05:00", "2030-01-02t00:00z"]
)
def test_reads_a_time_however_it_is_spelt(cli, trace, since):
    assert [row["session"] for row in cli("sessions", trace, "--json", "--since", since).data] == [
        "b"
    ]


@pytest.mark.parametrize("since", ["2h", "2 hours ago", "120min", "0.1D"])
def test_reads_a_span_before_now(cli, since):
    configure(record="t.db")
    with FakeClock(start=0):
        guard(lambda: 1, name="long_ago")()
    guard(lambda: 1, name="just_now")()
    configure(record=None)
    assert [t["tool"] for t in cli("stats", "t.db", "--json", "--since", since).data] == [
        "just_now"
    ]


@pytest.mark.parametrize("since", ["01/02/2030", "5", "3M", "9" * 30 + "d", ""])
def test_refuses_an_ambiguous_time(cli, trace, since):
    assert "--since takes" in cli("stats", trace, "--since", since).complaint


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
def test_a_missing_or_foreign_file_gets_one_line(cli, trace, command):
    Path("empty.db").touch()
    Path("notes.txt").write_text("notes\n" * 100)
    Path("cut.db").write_bytes(trace.read_bytes()[:5000])
    shutil.copy(trace, "newer.db")
    for name, change in (("other.db", "CREATE TABLE t (a)"), ("newer.db", "PRAGMA user_version=9")):
        with contextlib.closing(sqlite3.connect(name)) as database:
            database.execute(change)
    files = set(Path().iterdir())
    for name, cause in {
        "missing.db": "does not exist",
        ".": "is not a file",
        "empty.db": "is empty",
        "notes.txt": "not a database",
        "cut.db": "malformed",
        "other.db": "not an agentguard trace",
        "newer.db": "format 9",
    }.items():
        assert cause in cli(command[0], name, *command[1:]).complaint
    assert set(Path().iterdir()) == files


def test_a_trace_with_no_calls_is_no_error(cli):
    configure(record="a b?#%é.db")
    for command in ("sessions", "stats", "export"):
        assert cli(command, "a b?#%é.db", "--json").data == []
    assert cli("report", "a b?#%é.db").status == 0


@pytest.mark.parametrize("command", ["export", "report"])
def test_never_writes_over_a_trace(cli, trace, command):
    assert "is a database" in cli(command, trace, "-o", trace).complaint
    assert "No such file" in cli(command, trace, "-o", "no/folder").complaint


@pytest.mark.parametrize("is_terminal", ["0", "1"])
def test_recorded_text_stays_text(cli, monkeypatch, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", is_terminal)
    monkeypatch.setenv("COLUMNS", "400")
    text = "[red]a[/b]\x1b]0;title\x07\u202e\nnext"
    configure(record=Recorder("t.db", arguments=True, results=True))
    with session(text, tenant=text):
        guard(lambda x: x, name=text)(text)
    configure(record=None)
    for command in (["sessions"], ["stats"], ["show", text]):
        out = cli(command[0], "t.db", *command[1:]).out
        assert r"[red]a[/b]\x1b]0;title\x07\u202e\nnext" in out
        assert not any(part in out for part in ("\x1b]", "\x07", "\u202e"))


def test_says_when_records_are_missing(cli, trace):
    with contextlib.closing(sqlite3.connect(trace)) as database, database:
        database.execute("UPDATE losses SET dropped = 7")
    assert "7 records could not be written" in cli("stats", trace, "--json").err


def test_reads_a_file_of_format_1(cli):
    shutil.copy(FORMAT_1, "old.db")
    tools = {tool["tool"]: tool for tool in cli("stats", "old.db", "--json").data}
    assert set(tools) == {"ask_model", "search", "get_order", "refund"}
    call = cli("show", "old.db", "ticket-1000", "--json").data[1]
    assert (call["tool"], call["arguments"], call["cost"]) == (
        "search",
        {"query": "refund policy"},
        0.005,
    )


def test_without_its_extra_the_command_names_what_to_install():
    program = "import sys; sys.modules['typer'] = None; from agentguard.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("pip install typer\n") and done.stderr.count("\n") == 1
