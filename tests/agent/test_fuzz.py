"""Seeded fuzzing of what reads a model's text."""

import json
import random
import time
import warnings

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentguard import Toolbox, ValidationError
from agentguard.agent import text_model

PIECES = [
    *"{}[]()\"'`,: \n\\#-.*_0179ejr\x00\ud800é\ufeff",
    *("```", "```json\n", "'''", '\\"', "\\u", "\\777", "true", "None", "NaN", "1e999", "1if "),
    *('"query"', '"tags"', '{"query":', "Action:", "\nAction: ", "\nAction Input: ", "typed"),
    *("Final Answer:", "\nThought:", "\nObservation:", "<think>", "</think>", "**", "lambda:"),
]
SEEDS = [
    '{"query": "a\\n", "tags": ["x", "y"], "limit": 3}',
    "```json\n{'query': 'a', 'tags': \"['x']\", 'limit': None}\n```",
    'Thought: look\nAction: typed\nAction Input: {"query": "a"}\nObservation: b\nFinal Answer: c',
]


def typed(query: str, tags: list[str] = (), limit: float | None = None):
    return query


BOX = Toolbox([typed])
BOX.add(lambda **sent: sent, name="schema", schema=BOX.schemas("mcp")[0]["inputSchema"])
TOOLS = BOX.schemas()
PROTOCOL = text_model(lambda messages, tools: messages[-1]["content"].removeprefix("> "))


def read_every_way(text):
    observations = [BOX.call("typed", text), BOX.call("schema", text)]
    reply = PROTOCOL([{"role": "user", "content": f"> {text}"}], TOOLS)
    observations += [BOX.call(c.name, c.arguments) for c in reply.tool_calls if c.name == "typed"]
    for seen in observations:
        assert seen.ok or isinstance(seen.error, ValidationError), (text, seen.error)
        seen.text.encode()
    return sum(seen.ok for seen in observations)


def test_mangled_text_never_crashes_a_parser_or_warns():
    dice, accepted = random.Random(6), 0
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", SyntaxWarning)
        warnings.filterwarnings("always", "invalid ", DeprecationWarning)
        for _ in range(3000):
            text = dice.choice([*SEEDS, ""])
            for _ in range(dice.randint(1, 4 if text else 20)):
                at = dice.randint(0, len(text))
                text = text[:at] + dice.choice(PIECES) + text[at + dice.choice((0, 0, 1, 5)) :]
            accepted += read_every_way(text)
    assert accepted > 100
    assert not warned


def seconds_for(text):
    began = time.process_time()
    read_every_way(text)
    return time.process_time() - began


@pytest.mark.parametrize("opening", ["", '{"query": ', "Action: typed\nAction Input: "])
def test_no_repeated_piece_makes_a_parser_slow(opening):
    """Measured against honest text of the same length. A quadratic parser is far past the bound."""
    length = 30_000
    honest = repr({"query": "a", "tags": ["x"] * (length // 5)})
    allowed = 10 * min(seconds_for(honest) for _ in range(3))
    for piece in [*PIECES, "1+", "a.", '" ', "[1],", " Final Answer:", "\n "]:
        text = opening + piece * (length // len(piece))
        assert any(seconds_for(text) < allowed for _ in range(3)), piece


SCALARS = st.none() | st.booleans() | st.integers(-3, 3) | st.floats() | st.text(max_size=6)
KEYS = st.sampled_from("ab")
VALUES = st.recursive(
    SCALARS | st.sampled_from(["a", "1", "true", "[1]"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=4,
)
SCHEMAS = st.recursive(
    st.sampled_from(
        [{"type": name} for name in ("string", "integer", "number", "boolean", "null")]
        + [
            {},
            {"$ref": "#/$defs/tree"},
            {"type": "string", "enum": ["a"]},
            {"type": "string", "minLength": 2},
        ]
        + [{"type": "number", "minimum": 0, "maximum": 1}, {"type": "integer", "minimum": 0.5}]
    ),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner})
        | st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=1, max_size=2)})
        | st.fixed_dictionaries(
            {"type": st.just("object"), "properties": st.dictionaries(KEYS, inner)},
            optional={"required": st.just(["a"]), "additionalProperties": st.booleans() | inner},
        )
    ),
    max_leaves=3,
)


@settings(max_examples=120)
@given(SCHEMAS, st.lists(VALUES, min_size=5, max_size=5))
def test_only_what_fits_its_schema_reaches_a_tool_and_valid_calls_are_unchanged(member, values):
    schema = {"type": "object", "properties": {"x": member}, "required": ["x"]}
    schema["$defs"] = {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}
    fits = jsonschema.Draft202012Validator(schema).is_valid
    box = Toolbox()
    box.add(lambda **sent: sent, name="tool", schema=schema)
    for value in values:
        text = json.dumps({"x": value})
        seen = box.call("tool", text)
        assert not seen.ok or fits(seen.value)
        if fits({"x": value}) and "NaN" not in text and "Infinity" not in text:
            assert json.dumps(seen.value) == text


@given(st.dictionaries(st.text(), st.text() | st.lists(st.text() | st.integers() | st.none())))
def test_json_and_python_spellings_read_back_the_same(arguments):
    box = Toolbox()
    box.add(lambda **sent: sent, name="tool")
    for text in (json.dumps(arguments), repr(arguments), f"```json\n{json.dumps(arguments)}\n```"):
        assert box.call("tool", text).value == arguments
