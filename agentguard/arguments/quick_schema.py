"""A quick test that arguments plainly fit a JSON Schema, in a fraction of jsonschema's time.

It only ever accepts. Whatever it does not know or like is left to the full validator.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import SchemaValidator, core_schema

_REMARKS = frozenset({"default", "deprecated", "description", "examples", "format", "title"})
_BOUNDS = {"minimum": "ge", "maximum": "le"}
_KEYWORDS = {
    "string": {"enum"},
    "integer": _BOUNDS.keys(),
    "number": _BOUNDS.keys(),
    "boolean": (),
    "null": (),
    "array": {"items"},
    "object": {"properties", "required", "additionalProperties"},
}
_REFUSE = core_schema.is_instance_schema(type("Nothing", (), {}))


def quick_test(schema: Mapping[str, Any]) -> Callable[..., bool]:
    """Return `test(value)`, which is true only for a value that fits the schema as it is."""
    root = {key: value for key, value in schema.items() if key not in ("$schema", "$defs")}
    parts = schema.get("$defs")
    named = {f"#/$defs/{name}": parts[name] for name in parts} if isinstance(parts, dict) else {}
    known = {reference for reference in named if re.fullmatch(r"#/\$defs/[\w.-]+", reference)}
    definitions: Any = [{**_translate(named[ref], known), "ref": ref} for ref in known]
    whole = core_schema.definitions_schema(
        _translate({"type": "object", **root}, known), definitions
    )
    return SchemaValidator(whole, {"strict": True}).isinstance_python


def _translate(schema: Any, known: set[str]) -> Any:
    if not isinstance(schema, Mapping):
        return core_schema.any_schema() if schema is True else _REFUSE
    keywords, kind = schema.keys() - _REMARKS, schema.get("type")
    if not keywords:
        return core_schema.any_schema()
    if keywords == {"$ref"} and schema["$ref"] in known:
        # In a chain, because a definition may not itself be a bare reference.
        return _of_type(object, core_schema.definition_reference_schema(schema["$ref"]))
    if keywords == {"anyOf"}:
        return core_schema.union_schema([_translate(option, known) for option in schema["anyOf"]])
    if not (isinstance(kind, str) and kind in _KEYWORDS and keywords <= {"type", *_KEYWORDS[kind]}):
        return _REFUSE
    match kind:
        case "object":
            return _object(schema, known)
        case "array":
            return core_schema.list_schema(
                _translate(schema.get("items", True), known), strict=True
            )
        case "integer" | "number":
            return _number(schema, kind)
        case "string" if "enum" in schema:
            choices = [choice for choice in schema["enum"] if isinstance(choice, str)]
            return _of_type(str, core_schema.literal_schema(choices)) if choices else _REFUSE
    return core_schema.is_instance_schema(
        {"string": str, "boolean": bool, "null": type(None)}[kind]
    )


def _object(schema: Mapping[str, Any], known: set[str]) -> Any:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    others = schema.get("additionalProperties", True)
    if not (isinstance(required, list) and set(required) <= properties.keys()):
        return _REFUSE
    fields = {
        name: core_schema.typed_dict_field(_translate(member, known), required=name in required)
        for name, member in properties.items()
    }
    return core_schema.typed_dict_schema(
        fields, extra_behavior="allow", extras_schema=_translate(others, known), strict=True
    )


def _number(schema: Mapping[str, Any], kind: str) -> Any:
    bounds = {ours: schema[theirs] for theirs, ours in _BOUNDS.items() if theirs in schema}
    if not all(type(bound) is int and abs(bound) < 2**53 for bound in bounds.values()):
        return _REFUSE
    whole = _of_type(int, core_schema.int_schema(strict=True, **bounds))
    if kind == "integer":
        return whole
    fraction = _of_type(float, core_schema.float_schema(allow_inf_nan=False, **bounds))
    return core_schema.union_schema([whole, fraction])


def _of_type(cls: type, then: Any) -> Any:
    return core_schema.chain_schema([core_schema.is_instance_schema(cls), then])
