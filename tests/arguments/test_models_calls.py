"""What is repaired for a model, and only for a model."""

import copy
import datetime
import enum
import json
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, BeforeValidator, Field

from agentguard import ConfigurationError, Toolbox, ValidationError, argument_checker, guard


class Colour(enum.Enum):
    RED = "red"
    TWO = 2


class Place(BaseModel):
    city_name: str
    zip: str = ""


def taking(hint, *default):
    def tool(x):
        return x

    tool.__annotations__, tool.__defaults__ = {"x": hint}, default
    return tool


def by_schema(schema):
    box = Toolbox()
    box.add(lambda **arguments: arguments, name="tool", schema=schema)
    return box


@pytest.mark.parametrize(
    ("tool", "sent", "meant"),
    [
        (taking(str), 7, "7"),
        (taking(list[str]), [1, "b"], ["1", "b"]),
        (taking(list[str]), "New York", ["New York"]),
        (taking(list[int]), "3", [3]),
        (taking(list[Place]), {"city_name": "Oslo"}, [Place(city_name="Oslo")]),
        (taking(list[str]), {"item": ["a", "b"]}, ["a", "b"]),
        (taking(list[Literal["a", "b"]]), "a, B", ["a", "b"]),
        (taking(int), ["3"], 3),
        (taking(str), {"type": "string", "value": "tea"}, "tea"),
        (taking(Literal["in_progress", "done"]), "In Progress", "in_progress"),
        (taking(Literal["1", "2"]), 2, "2"),
        (taking(Place), {"cityName": "Oslo", "zip": 150}, Place(city_name="Oslo", zip="150")),
        (taking(int, 5), "", 5),
        (taking(Annotated[str, Field(min_length=1)], "a"), "", "a"),
        (taking(list[str] | None, None), "", None),
        (taking(datetime.date | None, None), "N/A", None),
        (taking(datetime.date | None, datetime.date.min), "None", None),
    ],
)
def test_a_value_with_one_reading_is_repaired_for_a_model_alone(tool, sent, meant, events):
    seen = Toolbox([tool]).call("tool", {"x": sent})
    assert (seen.ok, seen.value) == (True, meant)
    assert {event.data["field"] for event in events if event.name == "call_repaired"} == {"x"}
    with pytest.raises(ValidationError):
        guard(tool)(sent)


@pytest.mark.parametrize(
    ("tool", "sent"),
    [
        (taking(str), 1.10),
        (taking(str), True),
        (taking(str), ["a", "b"]),
        (taking(str), []),
        (taking(list[str]), "Paris, France"),
        (taking(list[str]), "['a', 'b"),
        (taking(list[str]), ""),
        (taking(list[int]), "1,000"),
        (taking(int), ""),
        (taking(datetime.date), 20240115),
        (taking(Literal["gzip", "zip"], "gzip"), "none"),
        (taking(Literal["a-b", "a_b"]), "a b"),
        (taking(Literal["1", "2"]), "-1"),
        (taking(float, 1.0), "all"),
    ],
)
def test_a_value_with_no_single_reading_is_refused(tool, sent):
    assert isinstance(Toolbox([tool]).call("tool", {"x": sent}).error, ValidationError)


def test_a_valid_value_is_not_repaired(events):
    split = Annotated[list[str], BeforeValidator(lambda text: text.split())]
    assert Toolbox([taking(split)]).call("tool", {"x": "a b"}).value == ["a", "b"]
    assert Toolbox([taking(str, "default")]).call("tool", {"x": ""}).value == ""
    for member in Colour:
        tool = taking(list[Literal[Colour.RED, Colour.TWO]])
        assert Toolbox([tool]).call("tool", {"x": [member.value]}).value == [member]
    assert "call_repaired" not in [event.name for event in events]


def test_a_call_that_the_tool_itself_makes_is_the_programs():
    inner = guard(taking(str))
    box = Toolbox()
    box.add(lambda: inner(1), name="outer")
    assert isinstance(box.call("outer").error, ValidationError)


def clear(calendar_id: str = "primary"):
    return calendar_id


@pytest.mark.parametrize(
    "sent",
    [
        {"calendarId": "team"},
        {"parameters": {"Calendar-ID": "team"}},
        {"name": "clear", "arguments": '{"calendar_id": "team"}'},
        {"clear": {"args": {"calendar_id": "team"}}},
        '[{"calendar_id": "team"}]',
        '{}{"calendar_id": "team"} {"calendar_id": "team"}',
        '{"calendar_id": "team"}}<|call|>',
        '{calendar_id: "team"} // the shared one',
    ],
)
def test_names_wrappers_and_framing_are_repaired(sent):
    assert Toolbox([clear]).call("clear", sent).value == "team"


@pytest.mark.parametrize(
    "sent",
    [
        {"calendar": "team"},
        {"calendarId": "team", "calendar_id": "other"},
        {"calendarId": "team", "CalendarID": "other"},
        {"arguments": {"calendar_id": "team"}, "dry_run": True},
        {"name": "other", "arguments": {}},
        {"name": "clear"},
        {"type": "object"},
        '{}{"calendar_id": "te',
    ],
)
def test_an_unknown_argument_never_gives_way_to_a_default(sent):
    assert isinstance(Toolbox([clear]).call("clear", sent).error, ValidationError)


@pytest.mark.parametrize("sent", ['["a", "b"}', "\"['a', 'b']}}", "\"['a', 'b\"]}"])
def test_a_list_with_one_slip_in_its_punctuation_is_read(sent):
    assert Toolbox([taking(list[str])]).call("tool", '{"x": ' + sent).value == ["a", "b"]


def test_the_fields_of_a_sole_object_and_an_echoed_schema_are_understood():
    def today():
        return "Monday"

    box = Toolbox([taking(Place), today])
    assert box.call("tool", {"city_name": "Oslo"}).value == Place(city_name="Oslo")
    assert box.call("today", {"type": "object", "properties": {}}).value == "Monday"
    assert "send {}" in box.call("today", {"zone": "UTC"}).text


def test_a_tools_name_is_repaired_only_if_it_spells_one_tool():
    box = Toolbox()
    for name in ("get_user", "getUser", "drop_table"):
        box.add(lambda: 1, name=name)
    for name in ("functions.drop_table:0", "DropTableTool", "`drop-table`", "drop_table()"):
        assert box.call(name).tool_name == "drop_table"
    for name in ("GetUser", "staging.drop_table", "drop_tables", "drop"):
        assert box.call(name).error.code == "unknown_tool"


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Zoë", "Zo3"),
        (r"^(?<year>\d{4})$", "2024", "\u0662\u0660\u0662\u0664"),
        (r"^[a-z]+$", "abc", "abc\n"),
        (r"^\w+$", "Zoë", "\ud800"),
        (r"\A(?P<a>x)\Z", "x", "AxZ"),
        (r"^a\-b$", "a-b", "ab"),
    ],
)
def test_patterns_are_ecma_262(pattern, good, bad):
    check = argument_checker("tool", {"properties": {"x": {"pattern": pattern}}})
    assert check({"x": good}) == {"x": good}
    with pytest.raises(ValidationError):
        check({"x": bad})
    box = by_schema({"patternProperties": {pattern: {}}, "additionalProperties": False})
    assert (box.call("tool", {good: 1}).ok, box.call("tool", {bad: 1}).ok) == (True, False)


def test_what_is_no_pattern_is_a_mistake():
    with pytest.raises(ConfigurationError, match="pattern"):
        by_schema({"properties": {"x": {"pattern": "("}}})


WORDS = st.sampled_from(["", "1", "null", "a", "A", "a,b", "[1]", "yes", "N/A"])
KEYS = st.sampled_from(["a_b", "aB", "arguments", "value", "name"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.just(1.5) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


def objects(inner):
    return st.fixed_dictionaries(
        {"type": st.just("object"), "properties": st.dictionaries(KEYS, inner, max_size=3)},
        optional={"additionalProperties": st.booleans(), "required": st.lists(KEYS, max_size=1)},
    )


SCHEMAS = st.recursive(
    st.sampled_from(["string", "integer", "number", "boolean", "null"]).map(lambda t: {"type": t})
    | st.lists(WORDS, min_size=1, max_size=3, unique=True).map(lambda words: {"enum": words}),
    lambda inner: (
        inner.map(lambda item: {"type": "array", "items": item})
        | st.lists(inner, min_size=2, max_size=2).map(lambda options: {"anyOf": options})
        | objects(inner)
    ),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(
    objects(SCHEMAS), st.lists(st.dictionaries(KEYS, VALUES, max_size=2), min_size=4, max_size=8)
)
def test_no_valid_call_is_changed_and_no_invalid_one_gets_through(schema, calls):
    box, fits = by_schema(schema), jsonschema.Draft202012Validator(schema).is_valid
    for sent in calls:
        before = copy.deepcopy(sent)
        seen = box.call("tool", sent)
        assert sent == before
        if fits(sent):
            assert json.dumps(seen.value) == json.dumps(sent)
        else:
            assert fits(seen.value) if seen.ok else isinstance(seen.error, ValidationError)


SLIPS = [
    ({"type": "string"}, st.integers().map(str), int),
    ({"type": "string"}, st.text(), lambda text: [text]),
    ({"type": "integer"}, st.integers(), str),
    ({"type": "boolean"}, st.booleans(), str),
    ({"type": "array", "items": {"type": "integer"}}, st.lists(st.integers()), repr),
    ({"type": "array", "items": {"type": "integer"}}, st.tuples(st.integers()).map(list), min),
]
FRAMES = [dict, json.dumps, repr, lambda a: {"arguments": a}, lambda a: json.dumps(a) * 2]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.data(), st.sampled_from(SLIPS), st.sampled_from(["a_b", "aB"]), st.sampled_from(FRAMES))
def test_slips_in_value_name_and_framing_together_give_back_the_call(data, slip, name, frame):
    member, values, spoil = slip
    value = data.draw(values)
    box = by_schema({"properties": {"a_b": member}, "required": ["a_b"]})
    assert box.call("tool", frame({name: spoil(value)})).value == {"a_b": value}
