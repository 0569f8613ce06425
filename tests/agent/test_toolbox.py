import asyncio
import functools
import itertools
import json
import os
import subprocess
import sys
import threading

import pytest
from pydantic import BaseModel
from pydantic_ai import CallDeferred, RunContext

from agentguard import (
    Approval,
    ApprovalRequired,
    Budget,
    BudgetExceededError,
    ConfigurationError,
    LoopDetectedError,
    ModelRetry,
    Policy,
    Toolbox,
    UnknownToolError,
    ValidationError,
    current_call,
    guard,
    session,
)


def add(a: int, b: int = 1) -> int:
    return a + b


def echo(**arguments):
    return arguments


def box_of(function, **options):
    box = Toolbox()
    box.add(function, name="tool", **options)
    return box


def raising(error):
    def tool():
        raise error

    return Toolbox([tool])


def test_every_kind_of_function_serves_every_kind_of_caller(call):
    async def coroutine(n: int):
        await asyncio.sleep(0)
        return [n, current_call().deps]

    def generator(n: int):
        yield from (n, current_call().deps)

    async def async_generator(n: int):
        await asyncio.sleep(0)
        yield n
        yield current_call().deps

    def function(n: int):
        return [n, current_call().deps]

    box = Toolbox([function, coroutine, generator, async_generator])
    with session(deps="db") as run:
        seen = [call(box, name, '{"n": "2"}', call_id="c1") for name in box.names]
    assert {(s.ok, s.text, s.call_id) for s in seen} == {(True, '[2,"db"]', "c1")}
    assert run.usage.tool_calls == 4


@pytest.mark.parametrize(
    "sent",
    [
        {"a": 2},
        '{"a": 2}',
        b'{"a": 2}',
        '\ufeff {"a": 2}\r\n',
        '```json\n{"a": 2}\n```',
        '```JSON\r\n{"a": 2}\r\n```',
        '```{"a": 2}```',
        '`{"a": 2}`',
        'Here you are:\n```\n{"a": 2}\n```\nThanks.',
        "{'a': 2, 'b': None,}",
        "{'a': 2}  # it's two",
        json.dumps('{"a": 2}'),
        json.dumps('```json\n{"a": "2"}\n```'),
    ],
)
def test_argument_text_with_one_reading_is_read(sent):
    assert Toolbox([add]).call("add", sent).value == 3


@pytest.mark.parametrize("sent", [None, "", " \n", "{}", "null", '""', "```json\n```"])
def test_nothing_means_no_arguments(sent):
    assert Toolbox([echo]).call("echo", sent).value == {}


@pytest.mark.parametrize(
    ("sent", "value"),
    [
        (r"{'x': '\d+'}", r"\d+"),
        (r"{'x': r'\d+\n'}", r"\d+\n"),
        (r"{'x': 'it\'s\n'}", "it's\n"),
        (r"{'x': '\ud83d\ude00'}", "\U0001f600"),
        ("{'x': '''a \"b\" \"c\"\n# d'''}", 'a "b" "c"\n# d'),
        ('{"x": "```py\\n1\\n```"}', "```py\n1\n```"),
        ('```json\n{"x": "```py\\n1\\n```"}\n```', "```py\n1\n```"),
    ],
)
def test_strings_arrive_as_they_were_meant(sent, value):
    assert Toolbox([echo]).call("echo", sent).value == {"x": value}


@pytest.mark.parametrize(
    "sent",
    [
        '{"x": 1}{"x": 2}',
        '{"x": 1, "x": 2}',
        '{"x": ["a" "b"]}',
        '{"x": 1 + 1}',
        r'{"x": "C:\data\new"}',
        r'{"x": "C:\apps"}',
        r'{"x": "a\/b", "y": True}',
        '```\n{"x": 1}\n```\nor\n```\n{"x": 2}\n```',
        '{"x": 1} or ```{"x": 2}```',
        "[1, 2]",
        "hello",
        7,
        {1: 2},
    ],
)
def test_arguments_with_no_single_reading_are_refused(sent):
    seen = Toolbox([echo]).call("echo", sent)
    assert isinstance(seen.error, ValidationError)
    assert "did not run" in seen.text


@pytest.mark.parametrize("opening", ["", "```json\n"])
def test_cut_off_text_is_never_completed(opening):
    whole = opening + '{"to": "a{b}", "amounts": [100, 2500], "memo": {"x": true}}'
    box = Toolbox([echo])
    assert not any(box.call("echo", whole[:end]).ok for end in range(1, len(whole)))
    assert "cut off" in box.call("echo", whole[:-9]).text


def test_arguments_past_the_size_or_depth_limit_are_refused():
    box, circular = Toolbox([echo]), {}
    circular.update(a=circular, b=circular)
    assert "1,000,000" in box.call("echo", json.dumps({"x": "y" * 1_000_000})).text
    for sent in ('{"x":' * 65 + "1" + "}" * 65, '{"x":' + "[" * 100_000, circular):
        assert "64 levels" in box.call("echo", sent).text
    assert box.call("echo", '{"x":' * 64 + "1" + "}" * 64).ok


def test_bad_arguments_get_every_problem_and_what_was_expected():
    seen = Toolbox([add]).call("add", {"b": "secret", "c": 1})
    assert {problem["field"] for problem in seen.error.errors} == {"a", "b", "c"}
    assert "'b' expected int, got str" in seen.text
    assert "secret" not in seen.text


@pytest.mark.parametrize("name", ["ad", "ADDS", "other.add"])
def test_an_unknown_tool_gets_the_nearest_name_the_list_and_leave_to_stop(name, events):
    seen = Toolbox([add, echo]).call(name, {})
    assert isinstance(seen.error, UnknownToolError)
    assert seen.error.available == ["add", "echo"]
    assert all(part in seen.text for part in ("mean 'add'", "add, echo", "stop"))
    assert [event.name for event in events] == ["unknown_tool"]


@pytest.mark.parametrize("name", [None, 3, ["add"], "", "x\n" * 100_000, "\ud800"], ids=type)
def test_any_name_gets_a_short_answer(name):
    assert len(Toolbox([add]).call(name, {}).text.encode()) < 300


def test_a_tools_exception_is_shortened_for_the_model_kept_whole_and_logged(call, caplog):
    error = OSError("no /srv/app/db.sqlite with password=hunter2\nsecond line")
    seen = call(raising(error), "tool")
    assert (seen.ok, seen.error) == (False, error)
    assert "OSError" in seen.text
    assert not any(part in seen.text + caplog.text for part in ("hunter2", "/srv", "second"))
    assert "call_failed" in caplog.text


@pytest.mark.parametrize("error", [StopIteration(), ModelRetry("use an ISO date"), TimeoutError()])
def test_unusual_exceptions_are_observed_too(call, error):
    assert call(raising(error), "tool").error is error


@pytest.mark.parametrize("error", [ConfigurationError("x"), SystemExit(3), CallDeferred()])
def test_signals_for_the_program_propagate(call, error):
    async def coroutine():
        raise error

    for box in (raising(error), box_of(coroutine)):
        with pytest.raises(type(error)):
            call(box, "tool")


def test_a_need_for_approval_propagates_even_from_a_task_group(call):
    @guard(approval=True)
    async def refund(): ...

    async def tool():
        async with asyncio.TaskGroup() as group:
            group.create_task(refund())

    with pytest.raises(ApprovalRequired):
        call(Toolbox([tool]), "tool")


async def test_cancelling_the_caller_cancels_an_async_tool():
    began, ended = asyncio.Event(), []

    async def tool():
        began.set()
        try:
            await asyncio.sleep(60)
        finally:
            ended.append(True)

    task = asyncio.create_task(Toolbox([tool]).acall("tool"))
    await began.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert ended


async def test_sync_tools_block_neither_the_event_loop_nor_each_other():
    everyone = threading.Barrier(40, timeout=20)
    box = box_of(lambda: everyone.wait())
    assert all(seen.ok for seen in await asyncio.gather(*(box.acall("tool") for _ in range(40))))


async def test_a_sync_call_of_an_async_tool_works_inside_any_event_loop():
    async def inner():
        return asyncio.get_running_loop()

    async def outer():
        return box.call("inner").ok

    box = Toolbox([inner, outer])
    assert box.call("inner").value is box.call("inner").value
    assert box.call("outer").value is True


def test_a_forked_child_can_call_async_tools():
    async def tool():
        return 7

    box = Toolbox([tool])
    box.call("tool")
    if (child := os.fork()) == 0:
        os._exit(box.call("tool").value)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_long_result_is_cut_and_says_so():
    box = Toolbox([echo], max_result_length=200)
    seen = box.call("echo", {"x": "y" * 5000})
    assert len(seen.text) == 200
    assert "cut from 5,008 characters" in seen.text
    assert len(seen.value["x"]) == 5000


def test_an_endless_stream_is_cut_and_closed(call):
    closed = []

    def tool():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    seen = call(Toolbox([tool]), "tool")
    assert (len(seen.value), closed) == (10_000, [True])
    assert "first 10,000 items" in seen.text


def test_any_result_becomes_text_that_can_be_sent():
    class Order(BaseModel):
        city: str

    class Broken:
        def __str__(self):
            raise RuntimeError

    circular = []
    circular.append(circular)
    assert box_of(lambda: Order(city="Zürich")).call("tool").text == '{"city":"Zürich"}'
    for value in (None, Broken(), circular, b"\xff", [b"\xff"], "\ud800", {(1, 2): {3}}):
        seen = box_of(functools.partial(lambda v: v, value)).call("tool")
        assert seen.ok
        assert seen.text.encode()


def test_a_policy_covers_the_box_and_a_guarded_tool_is_not_guarded_twice():
    box = Toolbox([guard(add, cost=0.5), echo], policy=Policy(budget=Budget(max_tool_calls=2)))
    with session() as run:
        assert box.call("add", {"a": 1}).ok
        assert box.call("echo").ok
        assert isinstance(box.call("echo").error, BudgetExceededError)
    assert (run.usage.tool_calls, run.usage.cost) == (2, 0.5)


def test_a_models_repeated_call_is_a_loop():
    box = Toolbox([add])
    with session():
        errors = [type(box.call("add", {"a": 1}).error) for _ in range(4)]
    assert errors == [type(None)] * 3 + [LoopDetectedError]


def test_a_json_schema_validates_and_repairs():
    schema = {"properties": {"n": {"type": "integer", "multipleOf": 0.5}}, "required": ["n"]}
    box = box_of(echo, schema=schema)
    assert box.call("tool", {"n": "3"}).value == {"n": 3}
    assert "'n' is missing, expected int" in box.call("tool", {}).text
    assert isinstance(box.call("tool", '{"n": NaN}').error, ValidationError)


@pytest.mark.parametrize("options", [{"validate_input": False}, {"schema": {"type": "object"}}])
def test_names_that_the_function_cannot_take_are_the_models_fault(options):
    seen = box_of(add, **options).call("tool", {"c": 1})
    assert [problem["field"] for problem in seen.error.errors] == ["c", "a"]


def test_methods_and_positional_only_parameters_work():
    class Shop:
        @guard
        def price(self, item: str, count: int = 2, /, tax: float = 0):
            return item, count, tax

    box = Toolbox([Shop().price], policy=Policy(max_retries=1))
    assert box.call("price", {"item": "x", "tax": "0.5"}).value == ("x", 2, 0.5)
    assert "'item' is missing" in box.call("price", {"count": 1}).text
    assert "'self' is not expected" in box.call("price", {"item": "x", "self": 1}).text


def test_what_the_program_fills_is_neither_shown_to_the_model_nor_taken_from_it():
    def orders(query: str, tenant: str, ctx: RunContext = None):
        return tenant

    box = Toolbox([functools.partial(orders, tenant="acme")])
    assert list(box.schemas("mcp")[0]["inputSchema"]["properties"]) == ["query"]
    assert box.call("orders", {"query": "x"}).value == "acme"
    for name in ("tenant", "ctx", "typo"):
        seen = box.call("orders", {"query": "x", name: "other"})
        assert f"'{name}' is not expected; the names are query." in seen.text


def test_mistakes_in_setting_up_are_reported():
    def needs_context(ctx: RunContext): ...

    for mistake in (
        lambda: Toolbox([add, add]),
        lambda: Toolbox([lambda: 1]),
        lambda: Toolbox(add),
        lambda: Toolbox(["add"]),
        lambda: Toolbox(max_result_lenght=500),
        lambda: Toolbox().schemas("cohere"),
        lambda: Toolbox([needs_context]).call("needs_context"),
    ):
        with pytest.raises(ConfigurationError):
            mistake()


def test_calls_need_no_extra():
    program = """
import sys
sys.modules.update(docstring_parser=None, jsonschema=None, genai_prices=None)
from agentguard import Toolbox, run_agent
def add(a: int):
    "Add one."
    return a + 1
assert Toolbox([add]).call("add", "{'a': '1'}").value == 2
assert run_agent(lambda messages, tools: "Hi", [add], "Hello").output == "Hi"
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_policy_may_come_second_as_it_does_for_every_adapter():
    def ping() -> str:
        return "pong"

    box = Toolbox([ping], Policy(approval=Approval(approver=lambda call: False)))
    assert box.call("ping").error.code == "approval_denied"
