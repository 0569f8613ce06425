"""What a tool's responses have held at each path, and how that is learned."""

import re
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from agentguard.verification.scale import Scale
from agentguard.verification.values import (
    LIST,
    MAX_FIELDS,
    NULL,
    NUMBER,
    OBJECT,
    STRING,
    UNREAD,
    classify,
)

MAX_PATHS = 3000
MAX_KEY_LENGTH = 80
MAX_VARIANTS = 64
MAP_KEYS = 16
"""Distinct keys from which an object whose keys seldom recur is taken for a map."""

VARIANT_KEYS = frozenset({"type", "kind", "object", "event", "event_type", "__typename", "@type"})
"""Fields that by convention say which sort of record this is."""

_IS_ID = re.compile(r"[\W\d_]*$|(?:\D*\d){4}|.+@|.*/|.*[`\x00-\x1f\x7f-\x9f]").match
_NAMES_AN_ID = re.compile(r"(?:^|_)(?i:ids?)$|[a-z](?:Id|ID)s?$").search


@dataclass(slots=True, eq=False)
class Shape:
    """One path. Evidence is counted in responses, because the records of one are alike.

    `kinds` and `required` are replaced, never changed, so that comparing needs no lock.
    """

    path: str = ""
    seen: int = 0
    """Responses that had something other than null here."""
    since: int = 0
    """Responses that had the enclosing object before this field first came."""
    kinds: frozenset[str] = frozenset()
    fields: dict[str, "Shape"] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    """Fields that have never been absent since they first came."""
    items: "Shape | None" = None
    entries: "Shape | None" = None
    """The values under keys that are ids and not names."""
    is_map: bool = False
    scale: Scale = field(default_factory=Scale)
    variants: frozenset[int] = frozenset()
    """Checksums of the values, for a field that says which sort of record this is."""
    is_declared: bool = False
    """Whether it was loaded from a baseline, whose word holds however little it has seen."""

    def field_path(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def is_id(self) -> bool:
        return _NAMES_AN_ID(self.path.removesuffix("[]").rpartition(".")[2]) is not None

    def has_fixed_keys(self) -> bool:
        """Whether some field has been there from the first response on."""
        return any(not child.since for key in self.required if (child := self.fields.get(key)))

    def is_new_variant(self, label: Any) -> bool:
        return (
            type(label) is str
            and len(self.variants) < MAX_VARIANTS
            and _checksum(label) not in self.variants
        )

    def size(self) -> int:
        children = (*self.fields.values(), self.items, self.entries)
        return 1 + sum(child.size() for child in children if child)


def is_name(key: Any) -> bool:
    """Whether a key reads as the name of a field. Any other key is data, and is not kept."""
    return isinstance(key, str) and len(key) <= MAX_KEY_LENGTH and not _IS_ID(key)


def _checksum(label: str) -> int:
    return crc32(label[:MAX_KEY_LENGTH].encode(errors="replace"))


class Lesson:
    """Widens a shape until it admits one response, given as a copy in built-in types."""

    def __init__(self, room: int) -> None:
        self.room = room
        """Paths that may still be added."""
        self._visited: set[Shape] = set()

    def teach(self, shape: Shape, value: Any) -> None:
        self._absorb(shape, value)
        for visited in self._visited:
            visited.seen += 1

    def _grow(self, path: str, since: int = 0) -> Shape | None:
        if self.room <= 0:
            return None
        self.room -= 1
        return Shape(path, since=since)

    def _absorb(self, shape: Shape | None, value: Any) -> None:
        if shape is None or value is UNREAD:
            return
        kind, value = classify(value)
        is_first = kind not in shape.kinds
        if is_first:
            shape.kinds |= {kind}
        if kind is NUMBER:
            shape.scale.add(value)
        elif kind is OBJECT:
            self._absorb_object(shape, value, is_first)
        elif kind is LIST and value:
            shape.items = shape.items or self._grow(f"{shape.path}[]")
            for item in value:
                self._absorb(shape.items, item)
        if kind is not NULL:
            self._visited.add(shape)

    def _absorb_object(self, shape: Shape, record: dict[Any, Any], is_first: bool) -> None:
        if not shape.is_map and (len(record) > MAX_FIELDS or _keys_seldom_recur(shape)):
            self.room += sum(child.size() for child in shape.fields.values())
            shape.is_map, shape.required, shape.fields = True, frozenset(), {}
        required = record.keys() & shape.required
        for key, value in record.items():
            child = shape.fields.get(key)
            if child is None and (shape.is_map or not is_name(key)):
                child = shape.entries = shape.entries or self._grow(shape.field_path("*"))
            elif child is None and len(shape.fields) < MAX_FIELDS:
                child = self._grow(shape.field_path(key), 0 if is_first else max(shape.seen, 1))
                if child:
                    shape.fields[key] = child
                    required.add(key)
            self._absorb(child, value)
            if (
                key in VARIANT_KEYS
                and child
                and STRING in child.kinds
                and child.is_new_variant(value)
            ):
                child.variants |= {_checksum(value)}
        shape.required = frozenset(required)


def _keys_seldom_recur(shape: Shape) -> bool:
    """Tell a map keyed by words (users, tickers) from a record: no key is usually there."""
    if len(shape.fields) < MAP_KEYS or shape.seen < 4 or shape.has_fixed_keys():
        return False
    children = shape.fields.values()
    return sum(child.seen for child in children) < 0.3 * shape.seen * len(children)
