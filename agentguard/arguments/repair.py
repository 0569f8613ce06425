"""Mends arguments that fail as sent, where there is only one way to read them."""

import dataclasses
import functools
import math
import operator
import re
from decimal import Decimal
from typing import Any, TypeAlias

from agentguard._support.frameworks import is_model_class
from agentguard.arguments.literals import UNREADABLE, read_literal
from agentguard.arguments.problems import Fault, Path
from agentguard.arguments.shapes import Shape, json_type

MAX_DEPTH = 64

Repairs: TypeAlias = list[tuple[str, Path]]
"""The kind and the place of each repair that was made."""

_NUMBER = re.compile(
    r"[+-]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][+-]?\d{1,4})?", re.ASCII
)
_INTEGER = re.compile(r"-?\d{1,400}", re.ASCII)
_COLLECTIONS = (list, tuple, set, frozenset)
_OMITTED = object()
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NEVER_TEXT = frozenset({"integer", "number", "boolean", "null"})


class Repair:
    """One walk over a value.

    It also finds what validators let through: a bool for a number, NaN and infinity.

    Args:
        mend: If False, only look for those faults.
        refuse_text: Also find text where none belongs, which a lenient validator would convert.
    """

    def __init__(self, *, mend: bool = True, refuse_text: bool = False) -> None:
        self._refuse_text = refuse_text
        self._mend = mend
        self.faults: list[Fault] = []
        self.made: Repairs = []

    def value(self, value: Any, shape: Shape, path: Path = ()) -> Any:
        """Return the value mended. What needs no mending stays the same object."""
        if shape.is_open:
            return value
        if len(path) > MAX_DEPTH:
            self.faults.append(Fault((), f"is nested more than {MAX_DEPTH} levels deep"))
            return value
        if self._mend and isinstance(value, str):
            sent, value = value, read_text(value, shape)
            if value is not sent:
                self.made.append(("text", path))
        elif self._refuse_text and isinstance(value, str) and shape.types <= _NEVER_TEXT:
            self.faults.append(Fault(path))
        for member in shape.members if self._mend else ():
            if type(member.value) is type(value) and member.value == value:
                return member
        if isinstance(value, dict):
            return self._members(value, shape, path) if "object" in shape.types else value
        if isinstance(value, _COLLECTIONS):
            return self._items(value, shape, path) if "array" in shape.types else value
        if shape.takes_numbers:
            value = self._number(value, shape, path)
        elif self._mend and shape.time_formats and _is_a_bare_number(value, shape):
            self.faults.append(Fault(path, "must be in ISO 8601 form"))
        if shape.properties and _has_fields(value.__class__):
            # A framework may have built the instance from the model's JSON, NaN and all.
            mend, self._mend = self._mend, False
            self._members(_fields_of(value, shape), shape, path)
            self._mend = mend
        return value

    def means_omitted(self, value: Any, shape: Shape) -> bool:
        """Whether this is a null where none is allowed, which stands for "not given"."""
        if not self._mend or shape.is_open or "null" in shape.types:
            return False
        if isinstance(value, str) and "string" not in shape.types:
            return len(value) < 16 and _WORDS.get(value.strip().lower(), "") is None
        return value is None

    def _members(self, value: dict[Any, Any], shape: Shape, path: Path) -> dict[Any, Any]:
        mended = value
        for key, member in value.items():
            member_shape = shape.member(key)
            if _plainly_fits(member, member_shape):
                continue
            is_omitted = key in shape.optional and self.means_omitted(member, member_shape)
            new = _OMITTED if is_omitted else self.value(member, member_shape, (*path, key))
            if new is not member:
                mended = dict(value) if mended is value else mended
                mended[key] = new
                if is_omitted:
                    self.made.append(("left_out", (*path, key)))
                    del mended[key]
        return mended

    def _items(self, value: Any, shape: Shape, path: Path) -> Any:
        each = None if shape.fixed_items else shape.item(0)
        if each is not None and (each.is_open or each.plain.issuperset(map(type, value))):
            return value
        mended = [
            self.value(item, each or shape.item(at), (*path, at)) for at, item in enumerate(value)
        ]
        return value if all(map(operator.is_, mended, value)) else mended

    def _number(self, value: Any, shape: Shape, path: Path) -> Any:
        if type(value) is int:
            return value
        if isinstance(value, bool):
            if "boolean" not in shape.types:
                self.faults.append(Fault(path))
        elif _is_not_finite(value, shape) and not shape.allows_nan:
            self.faults.append(Fault(path, "must be a finite number"))
        elif self._mend and type(value) is float and "number" not in shape.types:
            return int(value) if value.is_integer() else value
        return value


def _plainly_fits(value: Any, shape: Shape) -> bool:
    cls = type(value)
    return cls in shape.plain or (cls is float and "number" in shape.types and math.isfinite(value))


def read_text(text: str, shape: Shape) -> Any:
    if shape.takes_any_text or text in shape.choices:
        return text
    trimmed = text.strip()
    if "integer" in shape.types and not shape.choices and _INTEGER.fullmatch(trimmed):
        return int(trimmed)
    folded = trimmed.casefold()
    readings: list[Any] = [
        c for c in shape.choices if isinstance(c, str) and c.casefold() == folded
    ]
    if not readings:
        if folded in _WORDS:
            readings = [_WORDS[folded]]
        elif _NUMBER.fullmatch(trimmed):
            readings = [_read_number(trimmed, shape)]
        elif trimmed.startswith(("[", "{", "(")) and shape.types & {"array", "object"}:
            readings = [read_literal(trimmed)]
        readings = [r for r in readings if r is not UNREADABLE and has_type(r, shape)]
    return readings[0] if len(set(map(id, readings))) == 1 else text


def _read_number(text: str, shape: Shape) -> int | float:
    number = float(text)
    if "integer" in shape.types or text.lstrip("+-").isdigit():
        exact = Decimal(text)
        if math.isfinite(number) and exact == exact.to_integral_value():
            return int(exact)
    return number


def has_type(value: Any, shape: Shape) -> bool:
    kind = json_type(value)
    return kind in shape.types or (kind == "integer" and "number" in shape.types)


def _is_not_finite(value: Any, shape: Shape) -> bool:
    if isinstance(value, (str, bytes)) and not shape.takes_any_text:
        try:
            value = float(value)  # A lenient validator would read "nan" as this does.
        except ValueError:
            return False
    if isinstance(value, Decimal):
        return not value.is_finite()
    return isinstance(value, float) and not math.isfinite(value)


def _is_a_bare_number(value: Any, shape: Shape) -> bool:
    """Pydantic takes one for seconds, and so reads "20240115" as a day in 1970."""
    if "duration" in shape.time_formats:
        return isinstance(value, bool)
    if isinstance(value, str):
        return _NUMBER.fullmatch(value.strip()) is not None
    return isinstance(value, (int, float))


def _fields_of(instance: Any, shape: Shape) -> dict[str, Any]:
    """Return the fields under the names that the schema gives them."""
    fields = {name: getattr(instance, name, None) for name in shape.properties}
    for name, field in getattr(instance, "__pydantic_fields__", {}).items():
        if isinstance(field.validation_alias, str):
            fields[field.validation_alias] = getattr(instance, name, None)
    return fields


@functools.lru_cache(maxsize=1024)
def _has_fields(cls: Any) -> bool:
    return dataclasses.is_dataclass(cls) or is_model_class(cls)
