import sqlite3
from typing import Annotated, Literal, TypedDict

import jsonschema
import pytest
from mcp.types import Tool as McpTool
from pydantic import BaseModel, Field

from agentguard import ConfigurationError, Toolbox


def search(query: str, limit: int = 10):
    """Search the help centre.

    Args:
        query: What to look for.

    Returns:
        The hits.
    """


SCHEMA = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "What to look for."},
        "limit": {"type": "integer", "default": 10},
    },
    "required": ["query"],
    "additionalProperties": False,
}
ABOUT = {"name": "search", "description": "Search the help centre."}


def schema_of(function):
    return Toolbox([function]).schemas("mcp")[0]["inputSchema"]


def test_each_api_gets_its_own_form():
    box = Toolbox([search])
    assert box.schemas() == [{"type": "function", "function": {**ABOUT, "parameters": SCHEMA}}]
    assert box.schemas("openai-responses") == [
        {"type": "function", **ABOUT, "parameters": SCHEMA, "strict": False}
    ]
    assert box.schemas("anthropic") == [{**ABOUT, "input_schema": SCHEMA}]
    assert McpTool.model_validate(box.schemas("mcp")[0]).input_schema == SCHEMA


@pytest.mark.parametrize(
    "section", [":param query: What to look for.", "Parameters\n---\nquery\n    What to look for."]
)
def test_other_docstring_styles_are_read(section):
    def tool(query: str, limit: int = 10): ...

    tool.__doc__ = "Search.\n\n" + section.replace("---", "-" * 10)
    assert schema_of(tool) == SCHEMA


class Node(BaseModel):
    children: list["Node"] = []


class Place(TypedDict):
    city: str


def test_rich_hints_give_a_schema_that_holds_their_rules():
    def tool(
        tree: Node,
        place: Place,
        unit: Annotated[Literal["c", "f"], Field(description="The unit.")] = "c",
        count: int = Field(3, ge=1),
        later: "NotDefined" = None,  # noqa: F821
    ): ...

    schema = schema_of(tool)
    fits = jsonschema.Draft202012Validator(schema).is_valid
    good = {"tree": {"children": [{}]}, "place": {"city": "Oslo"}}
    assert fits(good)
    for change in ({"count": 0}, {"unit": "k"}, {"place": {}}, {"tree": {"children": [1]}}):
        assert not fits(good | change)
    assert schema["properties"]["unit"]["description"] == "The unit."


def test_a_parameter_that_json_cannot_spell_is_left_out_or_reported():
    def optional(a: int, db: sqlite3.Connection | None = None): ...
    def required(db: sqlite3.Connection): ...

    assert list(schema_of(optional)["properties"]) == ["a"]
    with pytest.raises(ConfigurationError, match="'db' of 'required'"):
        schema_of(required)


def test_a_name_that_an_api_would_refuse_gets_an_alias_that_works():
    box = Toolbox()
    box.add(lambda **arguments: 1, name="math.sum", description="Sum.", schema={"type": "object"})
    schema = {"type": "object", "properties": {}}
    assert box.schemas("anthropic") == [
        {"name": "math_sum", "description": "Sum.", "input_schema": schema}
    ]
    assert box.call("math_sum").tool_name == box.schemas("mcp")[0]["name"] == "math.sum"
    box.add(search, name="math_sum")
    with pytest.raises(ConfigurationError, match="rename"):
        box.schemas()


def test_changing_a_returned_schema_changes_nothing():
    box = Toolbox([search])
    box.schemas("mcp")[0]["inputSchema"]["properties"].clear()
    assert box.schemas("mcp")[0]["inputSchema"] == SCHEMA
