"""I1-I3."""

import collections
import enum
import io
import json
import math
import traceback
import typing
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    MutableSequence,
    Sequence,
)
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, Protocol
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from openai.types.chat import ChatCompletionMessageParam
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

from agentguard import ValidationError, current_call, guard
from tests.support.kinds import attempt


class Unit(enum.Enum):
    CELSIUS = "celsius"
    KELVIN = "kelvin"


class Level(enum.IntEnum):
    LOW = 1


class Line(BaseModel):
    sku: str
    price: float = 1.0
    count: int = 1


class Aliased(BaseModel):
    amount: float = Field(alias="Amount")


class Unbounded(BaseModel):
    model_config = ConfigDict(allow_inf_nan=True)
    limit: float


class Node(typing.TypedDict):
    size: int
    next: "Node | None"


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str


class Tree(BaseModel):
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


@dataclass
class Point:
    x: float


class Filter(typing.TypedDict):
    limit: int
    weight: NotRequired[float]


class Speaks(Protocol):
    def speak(self): ...


class Client:
    pass


def taking(hint, **default):
    def tool(x):
        return x

    tool.__defaults__ = tuple(default.values())
    tool.__annotations__ = {"x": hint}
    return guard(tool)


def test_the_error_names_the_argument_and_both_types(kind):
    def add(a: int, b: int): ...

    error = attempt(kind.guard(add), a="two", b=3)
    assert error.message == "argument 'a' expected int, got str"
    assert error.details == {"field": "a", "expected": "int", "got": "str"}
    assert (error.errors, error.tool_name) == ([error.details], "add")


@pytest.mark.parametrize(
    ("hint", "sent", "received"),
    [
        (int, "30", 30),
        (int, " -30 ", -30),
        (int, "30.0", 30),
        (int, 30.0, 30),
        (int, "12345678901234567890123", 12345678901234567890123),
        (float, "2.5", 2.5),
        (float, "30", 30.0),
        (int | float, "2.5", 2.5),
        (bool, "false", False),
        (bool, "True", True),
        (int | None, "null", None),
        (int | None, "7", 7),
        (list[int], "[1, 2]", [1, 2]),
        (list[int], '["1", 2]', [1, 2]),
        (list[str], "['a', 'b']", ["a", "b"]),
        (list[str], r"['\d+']", [r"\d+"]),
        (tuple[int, bool], "(1, 'true')", (1, True)),
        (set[int], [1, "2"], {1, 2}),
        (Sequence[int], "[-1]", [-1]),
        (dict[str, Any], "{'a': None, 'b': true}", {"a": None, "b": True}),
        (dict[str, list[int]], {"a": "[1]"}, {"a": [1]}),
        (Unit, "celsius", Unit.CELSIUS),
        (Unit, "Celsius", Unit.CELSIUS),
        (Level, "1", Level.LOW),
        (list[Literal["asc", "desc"]], ["DESC"], ["desc"]),
        (Literal["auto"] | int, "3", 3),
        (Line, {"sku": "30", "count": "2"}, Line(sku="30", count=2)),
        (Line, '{"sku": "a", "count": null}', Line(sku="a")),
        (list[Line] | None, ["{'sku': 'a'}"], [Line(sku="a")]),
        (Point, {"x": "1.5"}, Point(1.5)),
        (list[Filter], [{"limit": "5", "weight": None}], [{"limit": 5}]),
        (Filter, {"limit": "5", "undeclared": 1}, {"limit": 5, "undeclared": 1}),
        (Iterable[Line], [{"sku": "a"}], [Line(sku="a")]),
        (Collection[str], '["a"]', ["a"]),
        (timedelta, 90, timedelta(seconds=90)),
        (date, "2030-01-02", date(2030, 1, 2)),
        (Decimal, "19.99", Decimal("19.99")),
        (Path, "a/b", Path("a/b")),
        (Annotated[str, StringConstraints(to_lower=True)], "ABC", "abc"),
        (Annotated[float, BeforeValidator(lambda text: float(text[1:]))], "$5", 5.0),
    ],
)
def test_repairs_what_has_one_reading(hint, sent, received):
    for value in (taking(hint)(sent), taking(hint)(x=sent)):
        assert (value, type(value)) == (received, type(received))


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (str, "30"),
        (str, " [1] "),
        (str | None, "null"),
        (int | str, "30"),
        (list[str] | str, '["a"]'),
        (float, 3),
        (Annotated[float, Field(allow_inf_nan=True)], math.inf),
        (Annotated[float, Field(allow_inf_nan=True)] | Line, math.inf),
        (list[int], [1, 2]),
        (list[Line], [Line(sku="a")]),
        (dict[str, Any], {"a": math.nan}),
        (Mapping[str, Point], {"a": Point(1)}),
        (Sequence[int], [1]),
        (Filter, {"limit": 1, "weight": 2.0}),
        (Filter, {"limit": 1, "weight": 2.0, "undeclared": True}),
        (Iterable[int], iter([1])),
        (Iterator[int], iter([1])),
        (Callable[[int], int], abs),
        (Iterable[Line], [Line(sku="a")]),
        (Iterable[Line], iter([1])),
        (MutableMapping[str, int], collections.UserDict(a=1)),
        (MutableSequence[int] | None, collections.deque([1])),
        (AbstractSet[int], {1}),
        (typing.TextIO, io.StringIO()),
        (typing.LiteralString, "a"),
        (any, Client()),
        (Unbounded, Unbounded(limit=math.inf)),
        (Node, {"size": 1, "next": {"size": 2, "next": None}}),
        (list[Speaks] | None, [Client()]),
        (Iterable[Any], "text"),
        (Client, Client()),
        (list[Speaks], [Client()]),
        (Line, Line(sku="a")),
    ],
)
def test_a_valid_argument_reaches_the_tool_as_the_same_object(hint, value):
    def tool(x, count: int):
        return x

    tool.__annotations__["x"] = hint
    assert guard(tool)(value, 1) is value
    assert guard(tool)(value, count="1") is value
    if type(value) is type(iter([])):
        assert list(value) == [1]


@pytest.mark.parametrize(
    ("hint", "sent", "message"),
    [
        (int, True, "'x' expected int, got bool"),
        (float, False, "'x' expected float, got bool"),
        (int, "true", "'x' expected int, got str"),
        (int, 2.5, "'x' expected int, got float"),
        (int, "2.5", "'x' expected int, got str"),
        (int, "1,000", "'x' expected int, got str"),
        (int, None, "'x' expected int, got None"),
        (str, 30, "'x' expected str, got int"),
        (bool, "maybe", "'x' expected bool, got str"),
        (int | None, [], "'x' expected int | None, got list"),
        (Literal[1, 2], True, "'x' expected one of 1, 2, got bool"),
        (Level, True, "'x' expected one of 1, got bool"),
        (Literal["a", "A"], "b", "'x' expected one of 'a', 'A', got another str"),
        (Literal["ab", "AB"], "Ab", "'x' expected one of 'ab', 'AB', got another str"),
        (float, math.nan, "'x' must be a finite number"),
        (float, "inf", "'x' must be a finite number"),
        (float, "1e999", "'x' must be a finite number"),
        (Decimal, Decimal("NaN"), "'x' must be a finite number"),
        (list[float], "[NaN]", "'x[0]' must be a finite number"),
        (Line, {"sku": "a", "price": "nan"}, "'x.price' must be a finite number"),
        (Line, Line(sku="a", price=math.nan), "'x.price' must be a finite number"),
        (Point, Point(math.inf), "'x.x' must be a finite number"),
        (Filter, {"limit": 1, "weight": math.nan}, "'x.weight' must be a finite number"),
        (Line, {"sku": "a", "count": True}, "'x.count' expected int, got bool"),
        (list[Line] | None, [{}], "'x[0].sku' is missing, expected str"),
        (Line, 3, "'x' expected Line, got int"),
        (Closed, {"name": "a", "age": 1}, "'x.age' is not expected; the names are name"),
        (tuple[int, str], [1], "'x[1]' is missing, expected str"),
        (list[int], "[1, 2", "'x' expected list[int], got str"),
        (list[int], "[1 + 1]", "'x' expected list[int], got str"),
        (list[str], "[__import__('os').getcwd()]", "'x' expected list[str], got str"),
        (list[str], "a", "'x' expected list[str], got str"),
        (list[int], "[" * 100_000, "'x' expected list[int], got str"),
        (dict, '{"a": 1, "a": 2}', "'x' expected dict, got str"),
        (date, "yesterday", "'x' expected date, got str"),
        (datetime, "20240115", "'x' must be in ISO 8601 form"),
        (time | None, 930, "'x' must be in ISO 8601 form"),
        (timedelta, True, "'x' must be in ISO 8601 form"),
        (Iterable[float], [math.nan], "'x[0]' must be a finite number"),
        (Aliased, Aliased(Amount=math.nan), "'x.Amount' must be a finite number"),
        (Client, "a", "'x' expected Client, got str"),
        (Annotated[int, Field(le=10)], "11", "'x' should be less than or equal to 10"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refuses_what_is_wrong_or_ambiguous(hint, sent, message):
    for error in (attempt(taking(hint), sent), attempt(taking(hint), x=sent)):
        assert (type(error), str(error)) == (ValidationError, f"argument {message}")


def test_null_for_an_optional_means_its_default():
    assert taking(int, default=10)(None) == taking(int, default=10)(x="null") == 10
    assert taking(int | None, default=10)(None) is None
    assert taking(int, default=None)(None) is None


def test_a_pydantic_field_as_default_is_filled_in_and_enforced():
    tool = taking(int, default=Field(10, le=50))
    assert (tool(), tool(None), tool("20")) == (10, 10, 20)
    assert "less than or equal to 50" in attempt(tool, 51).message
    assert "is missing" in attempt(taking(int, default=Field(description="needed"))).message


def test_every_problem_is_reported_with_missing_and_unknown_names():
    def book(city: str, nights: int, *, guests: int = 1): ...

    error = attempt(guard(book), 5, guest=2)
    assert error.message == (
        "argument 'city' expected str, got int; "
        "argument 'guest' is not expected; the names are city, nights, guests; "
        "argument 'nights' is missing, expected int"
    )
    assert len(error.errors) == 3
    assert "is given twice" in attempt(guard(book), "a", 1, city="b").message
    assert "'#3' is not expected" in attempt(guard(book), "a", 1, 2).message


def test_every_kind_of_parameter_is_checked():
    @guard
    def tool(a: int, b: int = 2, /, *rest: float, **named: bool):
        return current_call().arguments

    assert tool("1") == {"a": 1, "b": 2, "rest": ()}
    assert tool(1, 2, "3.5", on="true") == {"a": 1, "b": 2, "rest": (3.5,), "on": True}
    assert tool(1, 2, 3.5)["rest"] == (3.5,)
    assert attempt(tool, 1, 2, "x").details["field"] == "rest[0]"


@pytest.mark.parametrize(
    ("hint", "sent"),
    [
        (int, "SECRET"),
        (UUID, "SECRET"),
        (Unit, "SECRET"),
        (ZoneInfo, "SECRET"),
        (Iterable[Line], [{"sku": ["SECRET"]}]),
        (dict[str, int], {"SECRET": "SECRET"}),
        (dict[int, int], {"SECRET": 1}),
        (list[Line], '[{"sku": ["SECRET"]}]'),
        (Annotated[str, Field(pattern="^a")], "SECRET"),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "SECRET"}),
    ],
)
def test_no_value_shows_in_the_error_its_chain_or_the_log(hint, sent, caplog):
    caplog.set_level("INFO", "agentguard")
    error = attempt(taking(hint), sent)
    shown = "".join(traceback.format_exception(error)) + repr(error.to_dict()) + caplog.text
    assert "validation_failed" in caplog.text
    assert "SECRET" not in shown


def test_a_huge_or_endless_value_gets_a_short_error():
    error = attempt(taking(list[int]), ["x"] * 10_000)
    assert (len(error.errors), len(error.message) < 1000) == (100, True)
    circular = {"children": []}
    circular["children"].append(circular)
    assert "nested" in attempt(taking(Tree), circular).message


def test_validate_input_can_be_switched_off():
    def tool(x: int):
        return x

    assert guard(tool, validate_input=False)("as sent") == "as sent"


def test_an_sdks_message_list_stays_plain_data():
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    assert json.dumps(taking(list[ChatCompletionMessageParam])(messages)) == json.dumps(messages)


def test_two_parameters_may_share_a_hint():
    @guard
    def convert(source: Unit, target: Unit):
        return source, target

    assert convert(Unit.KELVIN, target=Unit.CELSIUS) == convert("kelvin", "celsius")


@pytest.mark.parametrize(
    "kwargs",
    [{}, {"limit": 1}, {"price": float("nan")}, {"price": 1.5, "limt": 1}, {"price": True}],
    ids=str,
)
def test_a_call_by_name_is_checked_as_closely_as_any(kwargs):
    @guard
    def quote(price: float, *, limit: int = 3):
        return price, limit

    assert (quote(price=1.5), quote(price="2", limit="4")) == ((1.5, 3), (2, 4))
    with pytest.raises(ValidationError):
        quote(**kwargs)
