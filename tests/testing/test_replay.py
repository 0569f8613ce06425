import functools
import json
from unittest import SkipTest

import pydantic
import pytest

from agentguard import Cache, ConfigurationError, Recorder, configure, guard, session
from agentguard.cli import main
from agentguard.testing import capture_calls, override, replay_cases
from tests.support.kinds import attempt, call


@pytest.fixture
def record(tmp_path):
    def run(*calls):
        configure(record=Recorder(tmp_path / "t.db", arguments=True, results=True))
        for tool, *arguments in calls:
            attempt(call, tool, *arguments)
        configure(record=None)
        return tmp_path / "t.db"

    return run


def find(x: int):
    return {"id": x}


def changes(record, before, after, **options):
    tool = guard(lambda: before, idempotent=True)
    (case,) = replay_cases(record([tool]), [tool])
    with override(tool, lambda: after):
        error = attempt(case.check, **options)
    assert error is None or isinstance(error, AssertionError)
    return [line.strip() for line in str(error).splitlines()[1:]]


def test_replays_every_kind_of_tool(kind, record):
    tool = guard(kind.make(find), idempotent=True)
    (case,) = replay_cases(record([tool, 7]), [tool])
    with capture_calls() as calls:
        case.check()
    assert (str(case), calls[0].arguments) == ("find-1", {"x": 7})
    with override(tool, kind.make(lambda x: {})), pytest.raises(AssertionError, match="id is gone"):
        case.check()


def test_only_safe_or_named_tools_are_replayed(record):
    safe, risky = guard(find, idempotent=True), guard(find, name="refund")
    path = record([safe, 1], [risky, 1])
    assert [case.tool_name for case in replay_cases(path, [safe, risky])] == ["find"]
    assert len(replay_cases(path, [safe, risky], also="refund")) == 2
    with pytest.raises(ConfigurationError, match="idempotent"):
        replay_cases(path, [risky])
    with pytest.raises(ConfigurationError, match="refnd"):
        replay_cases(path, [safe, risky], also=["refnd"])


def test_takes_the_latest_distinct_calls_that_succeeded(record):
    tool = guard(find, idempotent=True)
    path = record(*([tool, x] for x in (1, 2, 3, 3, "bad")))
    assert [case.arguments["x"] for case in replay_cases(path, [tool], limit=2)] == [2, 3]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"a": 1, "b": "x"}, {"a": 2.5, "b": "y"}, []),
        ({"a": 1}, {"b": 1}, ["result.a is gone", "result.b is new"]),
        ([{"a": 1}], [{"a": "1"}], ["result[].a was number, is now string"]),
        ({"a": 1}, "<html>", ["result was object, is now string"]),
        ({"a": 1}, {"a": True}, ["result.a was number, is now boolean"]),
        ({"a": 1}, {"a": None}, ["result.a was number, is now null"]),
        ({"a": None}, {"a": 1}, []),
        ([{"a": 1}], [], []),
        ([{"a": 1}, {"a": 1, "b": 2}], [{"a": 1}], []),
        ({"token": "t"}, {"token": None}, []),
        ([{"a": "x" * 70, "b": 1}] * 999, [{"a": "x", "b": 1}] * 9999, []),
    ],
)
def test_reports_changes_of_shape_and_not_of_content(record, before, after, expected):
    assert changes(record, before, after) == expected


def test_paths_can_be_ignored(record):
    before, after = {"by": {"a": 1}, "byte": 1}, {"by": {"b": 1}}
    assert changes(record, before, after, ignore="result.by") == ["result.byte is gone"]


def test_neither_the_cache_nor_a_fallback_hides_a_broken_tool(record):
    healthy = [True]
    tool = guard(lambda: healthy.pop(), idempotent=True, cache=Cache(60), fallback=lambda: True)
    (case,) = replay_cases(record([tool]), [tool])
    with pytest.raises(IndexError):
        case.check()


def test_never_sends_a_redacted_argument(record):
    tool = guard(lambda password: 1, idempotent=True)
    (case,) = replay_cases(record([tool, "hunter2"]), [tool])
    with capture_calls() as calls, pytest.raises(SkipTest):
        case.check()
    assert not calls


class Query(pydantic.BaseModel):
    words: list[str] = pydantic.Field(alias="searchWords")


def test_rebuilds_models_positions_instances_and_the_tenant(record):
    class Shop:
        @guard(idempotent=True)
        def search(self, query: Query, /, *more: int, limit: int = 1):
            return [query.words, more]

    shop = Shop()
    with session(tenant="acme"):
        path = record([functools.partial(shop.search, limit=5), Query(searchWords=["a"]), 2, 3])
    with capture_calls() as calls:
        replay_cases(path, [shop.search])[0].check()
    assert (calls[0].result, calls[0].session.tenant) == ([["a"], (2, 3)], "acme")
    with pytest.raises(SkipTest, match="self"):
        replay_cases(path, [Shop.search])[0].check()


def test_reads_an_export_as_an_editor_may_have_saved_it(record, tmp_path):
    tool, export = guard(find, idempotent=True), tmp_path / "calls.jsonl"
    with pytest.raises(SystemExit):
        main(["export", str(record([tool, 1], [tool, 2])), "-o", str(export)])
    text = export.read_text()
    export.write_bytes(("\ufeff" + text.replace("\n", "\r\n\r\n")).encode())
    assert [case.arguments["x"] for case in replay_cases(export, [tool])] == [1, 2]
    for line, problem in (("{", "line 3 "), (json.dumps({"version": 2}), "format 2")):
        export.write_text(text + line)
        with pytest.raises(ConfigurationError, match=problem):
            replay_cases(export, [tool])


def test_a_trace_with_nothing_to_replay_is_an_error(tmp_path):
    tool = guard(find, idempotent=True)
    configure(record=tmp_path / "t.db")
    tool(1)
    configure(record=None)
    for name, problem in (("t.db", "arguments=True"), ("missing.db", "does not exist")):
        with pytest.raises(ConfigurationError, match=problem):
            replay_cases(tmp_path / name, [tool])
