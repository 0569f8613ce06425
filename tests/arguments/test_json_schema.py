"""Schemas as other people's tools write them."""

import pytest

from agentguard import ConfigurationError, guard
from tests.support.kinds import attempt

BASE = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}


def taking(schema):
    full = {"type": "object", "properties": {"x": schema}, "$defs": {"base": BASE}}
    return guard(lambda **arguments: arguments["x"], schema=full)


@pytest.mark.parametrize(
    ("schema", "sent", "received"),
    [
        (
            {"allOf": [{"$ref": "#/$defs/base"}, {"properties": {"on": {"type": "boolean"}}}]},
            {"id": "1", "on": "true"},
            {"id": 1, "on": True},
        ),
        ({"enum": [1, "auto"]}, "1", 1),
        ({"enum": [1, "auto"]}, "AUTO", "auto"),
        ({"anyOf": [{"type": "integer"}, True]}, "1", "1"),
    ],
)
def test_repairs_through_references_and_untyped_choices(schema, sent, received):
    assert taking(schema)(x=sent) == received


def test_a_broken_rule_is_named_without_the_value():
    error = attempt(taking({"type": "string", "maxLength": 3}), x="SECRET")
    assert error.message == "argument 'x' must satisfy maxLength: 3"


def test_a_schema_that_is_invalid_or_points_elsewhere_is_a_mistake():
    with pytest.raises(ConfigurationError, match="is invalid at"):
        taking({"type": "text"})
    with pytest.raises(ConfigurationError, match="which it does not hold"):
        taking({"$ref": "urn:example:elsewhere"})(x=1)
