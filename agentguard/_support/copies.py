"""Copies results that are kept, so that a caller who changes one changes nobody else's."""

import copy
import math
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from agentguard._support.values import NO_VALUE, SCALARS


def is_immutable(value: Any) -> bool:
    unseen, seen = [value], set()
    while unseen:
        part = unseen.pop()
        if type(part) in (tuple, frozenset):
            if id(part) not in seen:
                seen.add(id(part))
                unseen += part
        elif type(part) not in SCALARS:
            return False
    return True


def private_copy(value: Any) -> Any:
    """Return a deep copy, or `NO_VALUE` if there can be none, as of an iterator or a socket.

    A part that is shared or circular is copied once, and stays so.
    """
    try:
        return value if type(value) in SCALARS else _copy(value, {})
    except Exception:
        return NO_VALUE


def size_as_tree(value: Any) -> float:
    """Return a lower bound on the length of the value's JSON, which repeats every shared part."""
    try:
        return _size(value, {})
    except RecursionError:
        return math.inf


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Several times as fast as deepcopy on JSON-like data, which most results are."""
    cls = type(value)
    if cls is not dict and cls is not list:
        if isinstance(value, Iterator | AsyncIterator):
            raise TypeError("an iterator can be read only once")
        return copy.deepcopy(value, copies)
    if (twin := copies.get(id(value))) is None:
        twin = copies[id(value)] = value.copy()
        for place, item in value.items() if cls is dict else enumerate(value):
            if type(item) not in SCALARS:
                twin[place] = _copy(item, copies)
    return twin


def _size(value: Any, sizes: dict[int, tuple[float, Any]]) -> float:
    if type(value) in SCALARS:
        return 1 + len(value) if isinstance(value, str | bytes) else 1
    if id(value) not in sizes:
        sizes[id(value)] = 0, value  # A cycle is the serializer's to refuse, or to leave out.
        sizes[id(value)] = 1 + sum(_size(part, sizes) for part in _parts(value)), value
    return sizes[id(value)][0]


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    fields = getattr(value, "__pydantic_fields__", getattr(value, "__dataclass_fields__", ()))
    return [getattr(value, name, None) for name in fields]
