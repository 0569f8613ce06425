"""What we emit keeps each provider's rules."""

import datetime
import uuid
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from agentguard import Toolbox, run_agent
from agentguard.testing import SchemaModel


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    children: list["Tree"] = []


def rich(
    pet: Annotated[Cat | Dog, Field(discriminator="kind")],
    point: tuple[float, str],
    size: Literal[1, 2],
    id: uuid.UUID,
    share: Annotated[float, Field(gt=0, lt=1)],
    code: Annotated[str, Field(min_length=3)],
    tags: set[str],
    day: datetime.date | None = None,
    limit: Annotated[int, Field(ge=1)] = 10,
):
    return limit


def recursive(tree: Tree): ...
def free(headers: dict[str, str], anything: list): ...
def nothing(): ...


BOX = Toolbox([rich, recursive, free, nothing])
EITHER = [{"properties": {n: {"type": "string"}}, "required": [n]} for n in ("id", "url")]
BOX.add(lambda **arguments: 1, name="either", schema={"oneOf": EITHER})


def nodes(schema):
    yield schema
    named = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values()]
    for inner in (*named, *schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from nodes(inner)


def test_the_top_is_a_plain_object_and_every_array_has_items():
    for tool in BOX.schemas("anthropic"):
        schema = tool["input_schema"]
        jsonschema.Draft202012Validator.check_schema(schema)
        assert schema["type"] == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf"}
        assert all("items" in node for node in nodes(schema) if node.get("type") == "array")
    assert (list(schema["properties"]), schema["description"]) == (
        ["id", "url"],
        "Give id, or url.",
    )
    assert not BOX.call("either", {}).ok


def test_openais_strict_mode_requires_everything_and_null_stands_for_left_out():
    tools = [tool for tool in BOX.schemas("openai-responses", strict=True) if tool["strict"]]
    assert [tool["name"] for tool in tools] == ["rich", "recursive", "nothing", "either"]
    for node in (node for tool in tools for node in nodes(tool["parameters"])):
        assert not node.keys() & {"oneOf", "allOf", "default", "prefixItems", "uniqueItems"}
        if node.get("type") == "object":
            assert node["required"] == list(node["properties"])
            assert node["additionalProperties"] is False
    sent = {"pet": {"kind": "cat", "lives": None}, "point": [1, "a"], "size": 1, "share": 0.5}
    sent |= {"id": str(uuid.uuid4()), "code": "abc", "tags": [], "day": None, "limit": None}
    jsonschema.validate(sent, tools[0]["parameters"])
    assert BOX.call("rich", sent).value == 10
    assert BOX.call("either", {"id": "1", "url": None}).ok


def test_anthropics_strict_mode_has_no_bounds_and_no_recursion():
    tools = [tool for tool in BOX.schemas("anthropic", strict=True) if tool.get("strict")]
    assert [tool["name"] for tool in tools] == ["rich", "nothing", "either"]
    limit = tools[0]["input_schema"]["properties"]["limit"]
    assert "minimum" not in limit and '"minimum": 1' in limit["description"]


def test_geminis_own_types_accept_its_form():
    types = pytest.importorskip("google.genai.types")
    for tool in BOX.schemas("gemini"):
        types.FunctionDeclaration.model_validate(tool)
        for node in nodes(tool["parameters"]) if "parameters" in tool else ():
            assert "anyOf" in node or node["type"] != "object" or node["properties"]
            assert not node.keys() & {"$ref", "$defs", "const", "additionalProperties"}


def test_the_schema_model_makes_arguments_that_fit():
    result = run_agent(SchemaModel(arguments={"either": {"id": "1"}}), BOX, "Go")
    results = [message for message in result.messages if message["role"] == "tool"]
    assert len(results) == 5 and [m["content"] for m in results if m["is_error"]] == []
