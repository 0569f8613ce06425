"""See any Python value as JSON would, and bound how much of it is looked at."""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import islice
from math import isfinite
from numbers import Real
from types import NoneType, SimpleNamespace
from typing import Any

NULL, BOOLEAN, NUMBER, STRING, LIST, OBJECT = (
    "null",
    "boolean",
    "number",
    "string",
    "list",
    "object",
)
NON_FINITE, OTHER = "non-finite number", "non-JSON value"
KINDS = (NULL, BOOLEAN, NUMBER, STRING, LIST, OBJECT, NON_FINITE, OTHER)

MAX_VALUES = 2500
MAX_DEPTH = 12
MAX_ITEMS = 100
MAX_FIELDS = 400

UNREAD: Any = object()
"""Stands for a part of a response that was not looked at, and so proves nothing."""

_KINDS = {NoneType: NULL, bool: BOOLEAN, int: NUMBER, str: STRING, list: LIST, dict: OBJECT}
_CONVERSIONS: tuple[tuple[Any, Any], ...] = (
    (Enum, lambda member: member.value),
    (str, str.__str__),
    ((Real, Decimal), float),
    ((date, time), str),
    ((list, tuple), lambda items: items),
    ((set, frozenset, deque), lambda items: list(islice(items, MAX_VALUES))),
    (Mapping, lambda mapping: mapping),
    (SimpleNamespace, vars),
)


def classify(value: Any) -> tuple[str, Any]:
    """Return the value's JSON kind, and the value as a scalar, a sequence or a mapping."""
    if kind := _KINDS.get(type(value)):
        return kind, value
    if type(value) is float:
        return (NUMBER if isfinite(value) else NON_FINITE), value
    if (fields := _model_fields(value)) is not UNREAD:
        return classify(fields)
    for types, convert in _CONVERSIONS:
        if isinstance(value, types):
            converted = convert(value)
            if converted is not value:
                return classify(converted)
            return (OBJECT if types is Mapping else LIST), value
    records = _records(value)
    return (OTHER, value) if records is UNREAD else classify(records)


def _records(value: Any) -> Any:
    """Return a DataFrame's first rows and its last, a database row, or a finished process."""
    cls = type(value)
    if hasattr(cls, "iloc") and hasattr(cls, "columns"):
        rows = value if len(value) <= MAX_ITEMS else value.iloc[[*range(MAX_ITEMS - 1), -1]]
        cells = rows.to_numpy(dtype=object, na_value=None, copy=True).tolist()
        columns = list(value.columns)
        return [dict(zip(columns, row, strict=True)) for row in cells]
    if hasattr(cls, "_mapping") and hasattr(cls, "_fields"):  # SQLAlchemy
        return dict(value._mapping)
    if _is_instance(value, "sqlite3", "Row"):
        return dict(value)
    if _is_instance(value, "subprocess", "CompletedProcess"):
        return {"returncode": value.returncode, "stdout": value.stdout, "stderr": value.stderr}
    return UNREAD


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _model_fields(value: Any) -> Any:
    cls = type(value)
    if hasattr(cls, "__pydantic_root_model__"):
        if cls.__pydantic_root_model__:
            return value.root
        return vars(value) | extra if (extra := value.__pydantic_extra__) else vars(value)
    if dataclasses.is_dataclass(cls):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(cls)}
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return dict(zip(cls._fields, value, strict=True))
    return UNREAD


class Allowance:
    """How many more values one pass over a response may look at."""

    __slots__ = ("left",)

    def __init__(self, values: int = MAX_VALUES) -> None:
        self.left = values

    def sample(self, items: Sequence[Any]) -> Iterator[Any]:
        """Yield the first item, the last, then evenly spaced ones.

        A list stops at half of what is left, so that the fields after it are looked at too.
        """
        floor = self.left // 2
        last = len(items) - 1
        if last > 1:
            items = [items[0], items[last], *items[1 : last : last // MAX_ITEMS + 1]]
        for item in items:
            self.left -= 1
            yield item
            if self.left < floor:
                return

    def copy(self, value: Any, depth: int = MAX_DEPTH) -> Any:
        """Copy a sample of the value into built-in types, which run no user code when read."""
        kind, value = classify(value)
        if kind is not LIST and kind is not OBJECT:
            return value
        if not depth or self.left <= 0:
            return UNREAD
        if kind is LIST:
            return [self.copy(item, depth - 1) for item in self.sample(value)]
        # One key more than a record may have, so that the copy of a map still reads as a map.
        pairs = list(islice(value.items(), MAX_FIELDS + 1))
        self.left -= len(pairs)
        return {
            key if type(key) is str else _plain_key(key, place): self.copy(item, depth - 1)
            for place, (key, item) in enumerate(pairs)
        }


def _plain_key(key: Any, place: int) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    return key if type(key) is int else place


def a(kind: str) -> str:
    """Name a kind as it reads in a sentence."""
    if kind == NULL:
        return kind
    return f"an {kind}" if kind[0] in "aeiouH" else f"a {kind}"
