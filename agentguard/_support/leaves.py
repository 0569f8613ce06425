"""Finds the texts and numbers inside a value, without running or using up any part of it."""

import copy
import dataclasses
import enum
import types
from collections import deque
from collections.abc import Iterator, Mapping, MappingView
from typing import Any

from agentguard._support.fingerprint import is_told_by_repr
from agentguard._support.frameworks import is_model_class

COLLECTIONS = (list, tuple, set, frozenset, deque)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass, a pydantic model or a namespace. None for anything else."""
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if is_model_class(type(value)):
        return {**vars(value), **(value.model_extra or {})}
    return dict(vars(value)) if isinstance(value, types.SimpleNamespace) else None


def with_fields(record: Any, changes: dict[str, Any]) -> Any:
    """Return a copy of an object with some attributes changed, even if it is frozen."""
    if is_model_class(type(record)):
        return record.model_copy(update=changes)
    if hasattr(record, "_replace"):
        return record._replace(**changes)
    twin = copy.copy(record)
    for name, value in changes.items():
        object.__setattr__(twin, name, value)
    return twin


def with_items(collection: Any, items: list[Any]) -> Any:
    """Return a collection of the same kind with other items."""
    if hasattr(collection, "_make"):
        return collection._make(items)
    return next(cls for cls in COLLECTIONS if isinstance(collection, cls))(items)


def texts_in(value: Any, *, with_reprs: bool = False) -> Iterator[str]:
    """Yield each text, number, id, path or URL in the value as text, a mapping's keys included.

    Objects of any other kind are left out, or with `with_reprs` shown as well as they can be.
    """
    waiting, seen = [value], {}
    while waiting:
        part = waiting.pop()
        if isinstance(part, enum.Enum):
            waiting.append(part.value)
        elif isinstance(part, bytes):
            yield part.decode(errors="replace")
        elif isinstance(part, str | int | float) or is_told_by_repr(type(part)):
            yield str(part)
        elif id(part) not in seen:
            seen[id(part)] = part
            if isinstance(part, Mapping):
                waiting += (*part.keys(), *part.values())
            elif isinstance(part, (*COLLECTIONS, MappingView)):
                waiting += part  # type: ignore[arg-type]
            elif (fields := fields_of(part)) is not None:
                waiting += fields.values()
            elif with_reprs and part is not None:
                yield f"{part} {part!r} {getattr(part, '__dict__', '')}"
