"""Describes a type hint as a JSON Schema for `Shape`, also where JSON has no such type."""

import enum
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from agentguard.arguments.shapes import ALLOWS_NAN, MEMBERS, PYTHON_NAME, READS_ITSELF

_NAMED_AFTER_THE_HINT = frozenset(
    {"bytes", "date", "datetime", "decimal", "time", "timedelta", "uuid"}
)


class ShapeGenerator(GenerateJsonSchema):
    """Adds what `Shape` needs to know about Python's types to their JSON Schema."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        generated = super().generate_inner(schema)
        kind = schema["type"]
        if kind in _NAMED_AFTER_THE_HINT:
            generated = {**generated, PYTHON_NAME: kind}
            if "anyOf" in generated:  # A decimal's text is already exact, and needs no repair.
                generated["anyOf"] = [{"type": "number"}, {"type": "string"}]
        if kind in ("function-before", "function-wrap"):  # It reads the value in its own way.
            generated = {key: part for key, part in generated.items() if key != "format"}
            generated[READS_ITSELF] = True
        if kind == "literal":
            members = tuple(item for item in schema["expected"] if isinstance(item, enum.Enum))
            generated = {**generated, MEMBERS: members} if members else generated
        if kind in ("float", "decimal") and schema.get("allow_inf_nan"):
            generated = {**generated, ALLOWS_NAN: True}
        return generated

    def model_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().model_schema(schema)
        if schema["cls"].model_config.get("allow_inf_nan"):
            for field in generated.get("properties", {}).values():
                field[ALLOWS_NAN] = True
        return {**generated, PYTHON_NAME: schema["cls"].__name__}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        name = getattr(schema.get("cls"), "__name__", None)
        if name is None and schema["type"] != "callable":
            return {}
        return {PYTHON_NAME: name or "a function"}
