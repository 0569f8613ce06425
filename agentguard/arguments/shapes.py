"""Reads a JSON Schema: what may stand at a place, and what to call that in a message."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from agentguard._support.redaction import printable

_TYPE_NAMES = {
    "integer": "int",
    "number": "float",
    "string": "str",
    "boolean": "bool",
    "array": "list",
    "object": "dict",
    "null": "None",
}
_JSON_TYPES: dict[type, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    tuple: "array",
    dict: "object",
    type(None): "null",
}
_TIME_FORMATS = ("date", "date-time", "time", "duration")
_MAX_REFERENCES = 16
_MAX_CHOICES = 20

PYTHON_NAME = "x-python-name"
"""Marks what a hint allows that JSON has no type for, such as an instance of a class."""
ALLOWS_NAN = "x-allows-nan"
MEMBERS = "x-enum-members"
"""The members of an enum that a `Literal` names. Pydantic does not find them by their values."""
READS_ITSELF = "x-reads-itself"
"""Marks a place whose own validator may take more than its schema shows."""


def json_type(value: Any) -> str | None:
    return _JSON_TYPES.get(type(value))


class Shape:
    """A place in a schema, with its references followed and its alternatives laid side by side.

    It reads only what repair needs. Whether a value is valid is for the validator to say.
    """

    def __init__(self, schemas: list[Any], root: Mapping[str, Any]) -> None:
        self._root = root
        self.options = [option for schema in schemas for option in self._options(schema, 0)]
        declared = [_declared_types(option) for option in self.options]
        self.is_open = not declared or not all(declared)
        """Whether anything at all may stand here."""
        self.types = frozenset().union(*declared)
        self.takes_numbers = not self.types.isdisjoint(("integer", "number"))
        self.allows_nan = any(option.get(ALLOWS_NAN) for option in self.options)
        self.members = [member for option in self.options for member in option.get(MEMBERS, ())]
        self._children: dict[str | int | None, Shape] = {}

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> "Shape":
        return cls([schema], schema)

    @functools.cached_property
    def choices(self) -> list[Any]:
        return [choice for option in self.options for choice in _choices(option)]

    @functools.cached_property
    def takes_any_text(self) -> bool:
        return any("string" in _declared_types(o) and not _choices(o) for o in self.options)

    @functools.cached_property
    def is_formatted(self) -> bool:
        """Whether text must spell something here, such as a date or a UUID."""
        texts = [o for o in self.options if "string" in _declared_types(o) and not _choices(o)]
        return all(PYTHON_NAME in option for option in texts) and bool(texts)

    @functools.cached_property
    def takes_empty_text(self) -> bool:
        return any("string" in _declared_types(o) and not o.get("minLength") for o in self.options)

    @functools.cached_property
    def reads_itself(self) -> bool:
        return any(READS_ITSELF in option for option in self.options)

    @functools.cached_property
    def is_closed(self) -> bool:
        """Whether an object here may have only the members that are named."""
        return all(
            option.get("additionalProperties") is False and "patternProperties" not in option
            for option in self.options
            if option.get("type") != "null"
        )

    @functools.cached_property
    def time_formats(self) -> frozenset[str]:
        """The kinds of date or time that may stand here, if nothing else may but None."""
        options = [option for option in self.options if option.get("type") != "null"]
        is_time = all(PYTHON_NAME in o and o.get("format") in _TIME_FORMATS for o in options)
        return frozenset(option["format"] for option in options) if is_time else frozenset()

    @functools.cached_property
    def properties(self) -> frozenset[str]:
        return frozenset(name for option in self.options for name in option.get("properties", ()))

    @functools.cached_property
    def optional(self) -> frozenset[str]:
        return self.properties.difference(*(option.get("required", ()) for option in self.options))

    @functools.cached_property
    def plain(self) -> frozenset[type]:
        """The types whose values never need repair here."""
        is_text = self.takes_any_text and not self.time_formats
        fits = {str: is_text, int: self.takes_numbers, bool: "boolean" in self.types}
        return frozenset(cls for cls, is_plain in fits.items() if is_plain and not self.members)

    @functools.cached_property
    def fixed_items(self) -> int:
        """How many items have a schema of their own, as in a tuple."""
        return max((len(option.get("prefixItems", ())) for option in self.options), default=0)

    def member(self, key: Any) -> "Shape":
        """Return the shape of an object's member."""
        name = key if key in self.properties else None
        if name not in self._children:
            schemas = [
                option.get("properties", {}).get(name, option.get("additionalProperties"))
                for option in self.options
            ]
            self._children[name] = Shape([s for s in schemas if s not in (None, False)], self._root)
        return self._children[name]

    def item(self, index: int) -> "Shape":
        """Return the shape of an array's item."""
        index = min(index, self.fixed_items)
        if index not in self._children:
            schemas = [
                (option.get("prefixItems", [])[index:] or [option.get("items")])[0]
                for option in self.options
            ]
            self._children[index] = Shape(
                [s for s in schemas if s not in (None, False)], self._root
            )
        return self._children[index]

    @functools.cached_property
    def description(self) -> str:
        """What is expected here, as a Python programmer would write it."""
        return self._describe(0)

    def _describe(self, depth: int) -> str:
        names = [name for option in self.options for name in self._names(option, depth)]
        return " | ".join(dict.fromkeys(names)) or "Any"

    def _names(self, option: Mapping[str, Any], depth: int) -> Iterator[str]:
        if PYTHON_NAME in option:
            yield option[PYTHON_NAME]
        elif choices := _choices(option):
            shown = ", ".join(printable(repr(choice), 60) for choice in choices[:_MAX_CHOICES])
            yield f"one of {shown}{', ...' * (len(choices) > _MAX_CHOICES)}"
        else:
            for name in sorted(_declared_types(option), key=lambda name: (name == "null", name)):
                items = option.get("items") if name == "array" and depth < 3 else None
                if items and isinstance(items, Mapping):
                    yield f"list[{Shape([items], self._root)._describe(depth + 1)}]"
                else:
                    yield _TYPE_NAMES.get(name, name)

    def _options(self, schema: Any, hops: int) -> Iterator[Mapping[str, Any]]:
        if not isinstance(schema, Mapping) or hops > _MAX_REFERENCES:
            yield {}
            return
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword in schema:
                rest = {key: value for key, value in schema.items() if key != keyword}
                parts = [self.follow(schema)] if keyword == "$ref" else schema[keyword]
                if keyword == "allOf":
                    parts = [_merged([self.follow(part) for part in parts])]
                for part in parts:
                    yield from self._options(_merged([part, rest]), hops + 1)
                return
        yield schema

    def follow(self, schema: Any) -> Any:
        if not isinstance(schema, Mapping) or "$ref" not in schema:
            return schema
        reference = schema["$ref"]
        target: Any = self._root if reference.startswith("#") else {}
        for part in reference.split("/")[1:]:
            part = part.replace("~1", "/").replace("~0", "~")
            target = target.get(part, {}) if isinstance(target, Mapping) else {}
        return target


def _merged(parts: list[Any]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in parts:
        if isinstance(part, Mapping):
            for keyword, value in part.items():
                if keyword == "properties":
                    value = {**merged.get(keyword, {}), **value}
                elif keyword == "required":
                    value = [*merged.get(keyword, ()), *value]
                merged[keyword] = value
    return merged


def _choices(option: Mapping[str, Any]) -> list[Any]:
    return [option["const"]] if "const" in option else list(option.get("enum", ()))


def _declared_types(option: Mapping[str, Any]) -> frozenset[str]:
    declared = option.get("type")
    if declared is not None:
        return frozenset([declared] if isinstance(declared, str) else declared)
    if "properties" in option:
        return frozenset({"object"})
    if choices := _choices(option):
        return frozenset(json_type(choice) or "other" for choice in choices)
    return frozenset({"other"} if PYTHON_NAME in option else ())
