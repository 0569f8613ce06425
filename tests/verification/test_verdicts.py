import sqlite3
import subprocess

import pytest

from agentguard import AnomalousResponseError, ResponseVerifier, called_by_model, guard
from tests.support import optional
from tests.support.kinds import Script, attempt
from tests.verification import traffic
from tests.verification.traffic import BAD_GATEWAY, an_order, trained, verdicts

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1\nKeyError: 1'
FAILED = {"query": "a", "result": "", "error": "Cannot connect", "success": False}


def mcp(text, **flag):
    return {"content": [{"type": "text", "text": text}], **flag}


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        (an_order(without="total"), "suspect"),
        (an_order(total=None), "suspect"),
        (an_order(total=2e8), "suspect"),
        (an_order(customer={"vip": True}), "suspect"),
        (None, "suspect"),
        ({}, "suspect"),
        (an_order(total="1"), "rejected"),
        (an_order(without="id", total="1"), "rejected"),
        ([1], "rejected"),
        ("", "rejected"),
        ("bash: curl: command not found", "rejected"),
        (an_order(), "fine"),
    ],
)
def test_the_broken_is_rejected_and_the_unusual_is_suspect(response, verdict):
    assert verdicts(trained(), [response]) == [verdict]
    assert trained(reject_suspect=True).verify(response).is_anomalous == (verdict != "fine")


def test_a_suspect_result_is_returned_with_an_event_and_a_caution(single, events):
    odd = an_order(without="total")
    tool = single.guard(Script(odd), name="orders", verify_response=trained(tool_name="orders"))
    assert tool() is odd
    reason = "`total` was present in 30 responses, now missing"
    assert [e.data for e in events if e.name == "response_suspect"] == [{"reason": reason}]


@pytest.mark.parametrize(("mode", "count"), [("enforce", 1), ("observe", 0)])
def test_a_model_is_cautioned_unless_the_guard_only_observes(mode, count):
    tool = guard(lambda: {"exit_code": 1, "stdout": "no"}, verify_response=True, mode=mode)
    with called_by_model() as cautions:
        tool()
    assert ["the command failed" in line for line in cautions] == [True] * count


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        (TRACEBACK, "rejected"),
        (f"{TRACEBACK}\ntest_a ... ok\n\nRan 1 test\n\nOK", "fine"),
        (f"{TRACEBACK}\nCaught it, as expected.", "suspect"),
        ("Error: x\nfirst\nsecond\nthird\nfourth", "suspect"),
        ("Error: x" + "\n    at f (a.js:1)" * 9, "rejected"),
        (f"{TRACEBACK}\n[Command finished with exit code 0]", "fine"),
        ("done\nExit code: 2", "suspect"),
        ("ls: cannot access 'a': No such file or directory", "suspect"),
        ({"exit_code": 0, "error": "warning: old"}, "fine"),
        ({"returncode": 1, "stdout": "1 failed", "stderr": ""}, "suspect"),
        ({"exit_code": 1, "error": "could not start"}, "rejected"),
        ({"returnCode": 200, "data": 1}, "fine"),
        (subprocess.CompletedProcess([], 0, TRACEBACK, ""), "fine"),
        (subprocess.CompletedProcess([], 1, "", "no"), "suspect"),
        (mcp("Error: quoted", isError=False), "fine"),
        (mcp("all well", isError=True) | {"a": 1, "b": 2, "c": 3}, "rejected"),
        (mcp("Error: no such file"), "rejected"),
        (mcp(BAD_GATEWAY, isError=False), "suspect"),
        (mcp('{"error": "no"}')["content"], "rejected"),
        ([FAILED] * 3, "rejected"),
        ([FAILED, {"query": "b", "result": "x", "success": True}, FAILED], "fine"),
        ([{"line": 1, "error": "E501"}] * 2, "suspect"),
        ([{"day": "Monday", "errors": 3}] * 2, "fine"),
        ({"error": "down", "items": [], "total": 0, "page": 0, "more": False}, "rejected"),
        ({"error": "down", "results": [], "query": "a", "page": 1, "lang": "en"}, "suspect"),
        ({"id": 1, "data": {"error": "down"}}, "rejected"),
        ({"results": [FAILED]}, "rejected"),
        ({"counts": {"error": 3}}, "fine"),
        ({"id": 1, "last_run": {"error": "down"}}, "fine"),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_on_the_first_call(response, verdict):
    assert verdicts(ResponseVerifier(), [response]) == [verdict]


@pytest.mark.parametrize(
    "quoted", [TRACEBACK, "Error: no", BAD_GATEWAY, '{"a": [1', '{"error": "x"}']
)
def test_a_tool_known_by_its_output_or_its_name_may_quote_any_error(quoted):
    shell = trained(lambda rng: "import os\n\ndef main():\n    return 1", count=2)
    assert verdicts(shell, [quoted]) == ["suspect"]
    assert verdicts(ResponseVerifier(), [quoted], tool_name="read_file") == ["suspect"]
    assert verdicts(trained(lambda rng: traffic.words(rng, 9)), [quoted]) == ["rejected"]


def test_a_file_may_be_json():
    assert verdicts(trained(lambda rng: "a.py\nb.py"), ['{"name": "app"}']) == ["fine"]


@pytest.mark.parametrize(
    ("before", "verdict"),
    [(["a b"] * 19, "fine"), (["a b"] * 20, "rejected"), (["", *["a b"] * 99], "fine")],
)
def test_empty_text_is_content_until_twenty_results_had_none(before, verdict):
    assert verdicts(ResponseVerifier(), [*before, ""])[-1] == verdict


def test_an_mcp_result_gives_the_model_its_words():
    types = optional.module("mcp.types")
    result = types.CallToolResult.model_validate(mcp("no such table", isError=True))
    error = attempt(guard(lambda: result, verify_response=True))
    assert isinstance(error, AnomalousResponseError)
    assert "no such table" in error.feedback


def frame(row):
    return optional.module("pandas").DataFrame([row] * 500)


def query_for(row):
    return "SELECT " + ", ".join(f":{name} AS {name}" for name in row)


def sqlite_rows(row):
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    rows = database.execute(query_for(row), row).fetchall()
    database.close()
    return rows


def sqlalchemy_rows(row):
    sqlalchemy = optional.module("sqlalchemy")
    with sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool).connect() as database:
        return database.execute(sqlalchemy.text(query_for(row)), row).all()


@pytest.mark.parametrize("table", [frame, sqlite_rows, sqlalchemy_rows])
def test_tables_are_read_by_their_columns(table):
    good = table({"name": "a", "price": 3})
    rows = [
        {"name": "a", "price": "3"},
        {"name": "a"},
        {"name": "a", "price": None},
        {"error": "no"},
    ]
    assert verdicts(trained(lambda rng: good), [good, *map(table, rows)], learn=False) == [
        *("fine", "rejected", "suspect", "suspect", "rejected")
    ]


def test_a_baseline_from_when_tables_were_not_read_accepts_them():
    unread = {"non-JSON value": {"types": ["non-JSON value"], "seen": 50}}
    baseline = {"version": 1, "tools": {"": {"accepted": list(unread), "forms": unread}}}
    assert verdicts(ResponseVerifier(baseline=baseline), [frame({"a": 1})]) == ["fine"]
