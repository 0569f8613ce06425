"""C1 and C2."""

import asyncio
import enum
from collections import OrderedDict
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated

import httpx
import pytest
from langchain_core.runnables import RunnableConfig
from pydantic import AfterValidator, BaseModel

from agentguard import Cache, ConfigurationError, ValidationError, guard, session
from tests.support.kinds import Gate, Script, attempt, call, in_background


class Query(BaseModel):
    text: str


@dataclass
class Point:
    x: object


class Name(str):
    pass


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents


class Colour(enum.StrEnum):
    RED = "1"


def test_a_result_is_served_until_its_ttl_has_passed(single, clock):
    tool = single.guard(Script(None, "second"), cache=Cache(ttl=60))
    assert [(tool(), clock.advance(30))[0] for _ in range(3)] == [None, None, "second"]


def test_keys_are_typed_and_work_for_containers_and_models(single):
    def values():
        scalars = [1, True, 1.0, "1", b"1", None, Decimal(1), Colour.RED, date(2030, 1, 1)]
        containers = [[1], [True], (1,), {1}, {"a": 1}, {"a": "1"}, {1: "a"}, [[1], 2], [[1, 2]]]
        scalars += [Name("1"), Money(1), Money(2)]
        ordered = [OrderedDict(a=1, b=2), OrderedDict(b=2, a=1)]
        ordered += [httpx.QueryParams("id=1&id=2"), httpx.QueryParams("id=1&id=3")]
        return [
            *scalars,
            *containers,
            *ordered,
            Query(text="a"),
            Query(text="b"),
            Point(1),
            Point(True),
        ]

    script = Script("ran")
    tool = single.guard(script, cache=Cache(60))
    for value in values() + values():
        tool(value)
    assert script.calls == len(values())


@pytest.mark.parametrize("b", [2, {"x": 1, "y": [2]}])
def test_keys_ignore_order_and_spelling(single, b):
    runs = []

    def tool(a: int, b, c=3):
        runs.append(a)

    cached = single.guard(tool, cache=Cache(60))
    reordered = dict(reversed(b.items())) if isinstance(b, dict) else b
    cached(1, b), cached(1, b, 3), cached(b=reordered, a=1), cached("1", c=3, b=b)
    assert runs == [1]


def test_a_hit_does_not_skip_validation(single):
    def tool(n: Annotated[int, AfterValidator(lambda n: n + 1)]):
        return n

    cached = single.guard(tool, cache=Cache(60))
    assert [cached(1), cached(2), cached(1)] == [2, 3, 2]
    assert isinstance(attempt(cached, True), ValidationError)


@pytest.mark.parametrize(
    ("per", "runs"), [(None, 4), ("tenant", 2), ("all", 1), (lambda call: call.session.id, 3)]
)
def test_no_result_crosses_a_session_or_tenant_unless_per_says_so(single, per, runs):
    script = Script("ran")
    tool = single.guard(script, cache=Cache(60, per=per))
    for id, tenant in (("a", "acme"), ("a", "acme"), ("b", "acme"), ("a", "globex"), ("c", "acme")):
        with session(id, tenant=tenant):
            tool()
    assert script.calls == runs


def test_nothing_crosses_into_or_out_of_a_session_or_between_tools(single):
    cache = Cache(60)
    tool, namesake = (single.guard(s, cache=cache) for s in (Script(1, 2, 3), Script("other")))
    assert tool() == 1
    for expected in (2, 3):
        with session():
            assert tool() == tool() == expected
    assert (tool(), namesake()) == (1, "other")


def test_no_result_crosses_an_instance_unless_key_says_so():
    @dataclass
    class Client:
        tenant: str

        @guard(cache=Cache(60))
        def whose(self):
            return self.tenant

        @guard(cache=Cache(60, key=lambda call: "shared"))
        def anyones(self):
            return self.tenant

    assert [Client(name).whose() for name in "abc"] == list("abc")
    assert [Client(name).anyones() for name in "abc"] == list("aaa")


@pytest.mark.parametrize("option", [{"cache": Cache(60)}, {"at_most_once": True}])
def test_injected_context_or_an_opaque_argument_needs_a_key(option):
    def injected(query: str, config: RunnableConfig): ...

    with pytest.raises(ConfigurationError, match="injected 'config'"):
        guard(injected, **option)
    circular = []
    circular.append(circular)
    tool = guard(lambda x, sentinel=object(): "ran", **option)  # noqa: B008
    assert tool(1) == "ran"
    for value in (object(), iter([1]), circular):
        with pytest.raises(ConfigurationError, match="key="):
            tool(value)


def test_concurrent_duplicates_run_once(single):
    gate = Gate(then=["result"])
    script = Script(gate)
    tool = single.guard(script, cache=Cache(60))
    callers = [in_background(tool) for _ in range(30)]
    gate.wait_for()
    gate.open()
    assert ([caller.result() for caller in callers], script.calls) == ([["result"]] * 30, 1)


@pytest.mark.parametrize("error", [OSError(), KeyError()], ids=repr)
async def test_concurrent_duplicates_share_an_error_but_later_calls_try_again(error):
    gate = Gate(then=error)
    tool = guard(gate.hold_async, cache=Cache(60), ignore=KeyError)
    callers = asyncio.gather(*(tool() for _ in range(5)), return_exceptions=True)
    await asyncio.sleep(0)
    gate.open()
    assert (await callers, len(gate.arrivals)) == ([gate.then] * 5, 1)
    gate.then = "back"
    assert await tool() == "back"


async def test_when_the_first_caller_is_cancelled_a_duplicate_takes_over():
    gate = Gate()
    tool = guard(gate.hold_async, cache=Cache(60))
    first, second = asyncio.create_task(tool()), asyncio.create_task(tool())
    await asyncio.sleep(0)
    first.cancel()
    gate.open()
    assert await second == "done"


def test_a_tool_that_calls_itself_with_its_own_key_does_not_wait_for_itself():
    @guard(cache=Cache(60, key=lambda call: "same"))
    def countdown(n):
        return n and countdown(n - 1)

    assert countdown(3) == 0


def test_changing_a_returned_value_does_not_change_the_cached_one(single):
    circular = {"query": Query(text="a")}
    circular["self"] = circular
    for value in ({"query": Query(text="a")}, circular):
        tool = single.guard(Script(value), cache=Cache(60))
        for _ in range(3):
            query = tool()["query"]
            assert query.text == "a"
            query.text = "changed"


def test_errors_rejections_fallbacks_and_iterators_are_never_cached(single):
    script = Script(KeyError(), OSError(), "bad", iter([1]), "good", "never")
    checks = [lambda call, value: value != "bad"]
    options = {"ignore": KeyError, "fallback": lambda x: "fallback", "output_validators": checks}
    tool = single.guard(script, cache=Cache(60), **options)
    results = [attempt(tool) for _ in range(6)]
    assert (results[1:3], results[4:]) == (["fallback"] * 2, ["good"] * 2)


def test_a_result_that_is_being_read_outlasts_one_that_is_not(single):
    script = Script("ran")
    tool = single.guard(script, cache=Cache(60, max_size=2))
    for key in "abacab":
        tool(key)
    assert script.runs == list("abcb")


@pytest.mark.parametrize("key", [None, lambda call: call.arguments["order"]])
def test_invalidate_forgets_one_call_everywhere_and_clear_forgets_all(single, key):
    runs, cache = [], Cache(60, key=key)

    def look_up(order: int):
        runs.append(order)

    tool = single.guard(look_up, cache=cache)
    with session("chat"):
        tool(1), tool(2)
    cache.invalidate(order="1")
    with session("chat"):
        tool(1), tool(2)
        cache.clear()
        tool(2)
    assert runs == [1, 2, 1, 2]
    with pytest.raises(ConfigurationError):
        cache.invalidate(number=1)


def test_a_result_fetched_before_an_invalidation_is_not_kept(single):
    gate, cache = Gate(then="stale"), Cache(60)
    tool = guard(single.make(Script(gate, "fresh")), cache=cache)
    fetching = in_background(call, tool)
    gate.wait_for()
    cache.invalidate()
    gate.open()
    assert (fetching.result(), call(tool)) == ("stale", "fresh")


def test_invalidating_one_key_does_not_discard_anothers_result():
    cache, script = Cache(60), Script("fetched")
    tool = guard(lambda key: cache.invalidate("other") or script.body(), cache=cache)
    assert (tool("mine"), tool("mine"), script.calls) == ("fetched", "fetched", 1)


def test_a_keyword_with_the_name_of_star_args_is_part_of_the_key():
    tool = guard(lambda *args, **named: named["args"], cache=Cache(60))
    assert (tool(args=1), tool(args=2)) == (1, 2)


def test_a_miss_leaves_no_trace_on_the_tools_error(single):
    error = attempt(single.guard(Script(ConnectionError()), cache=Cache(60)), "secret")
    assert (type(error), error.__context__) == (ConnectionError, None)
