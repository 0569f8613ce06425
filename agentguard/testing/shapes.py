"""Compares the shapes of two JSON values: their fields and types, not their contents."""

from collections.abc import Iterator
from typing import Any

from agentguard._support.redaction import REDACTED, printable
from agentguard.observability.payloads import OMITTED

_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "list"}


def shape_changes(before: list[Any], after: list[Any], path: str) -> Iterator[tuple[str, str]]:
    """Yield each path that differs, and how, between the values seen there before and after.

    What one sample cannot prove is no change: a null that is now filled, the items of an empty
    list, or a field that only some of a list's items have.
    """
    before, after = _known(before), _known(after)
    old, new = {_type(value) for value in before}, {_type(value) for value in after}
    if not new or old <= {"null"}:
        return
    if new - old - {"null"} or (new == {"null"} and "null" not in old):
        yield path, f"was {' or '.join(sorted(old))}, is now {' or '.join(sorted(new))}"
    if "list" in old & new:
        yield from shape_changes(_items(before), _items(after), f"{path}[]")
    if "object" in old & new:
        yield from _field_changes(_objects(before), _objects(after), path)


def _field_changes(
    before: list[dict[str, Any]], after: list[dict[str, Any]], path: str
) -> Iterator[tuple[str, str]]:
    # One that was cut short says nothing about the fields that it lacks.
    whole_before, whole_after = ([o for o in side if OMITTED not in o] for side in (before, after))
    for name in dict.fromkeys(name for found in before + after for name in found):
        old, new = ([found[name] for found in side if name in found] for side in (before, after))
        where = f"{path}.{printable(name, 60)}"
        if old and new:
            yield from shape_changes(old, new, where)
        elif whole_before and whole_after:
            if all(name in found for found in whole_before):
                yield where, "is gone"
            elif all(name in found for found in whole_after):
                yield where, "is new"


def _known(values: list[Any]) -> list[Any]:
    return [value for value in values if value not in (OMITTED, REDACTED)]


def _type(value: Any) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def _items(values: list[Any]) -> list[Any]:
    return [item for value in values if isinstance(value, list) for item in value]


def _objects(values: list[Any]) -> list[dict[str, Any]]:
    return [value for value in values if isinstance(value, dict)]
