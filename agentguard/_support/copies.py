"""Copies results that are kept, so that a caller who changes one changes nobody else's."""

import copy
from collections.abc import AsyncIterator, Iterator
from typing import Any

from agentguard.core.call import NO_VALUE
from agentguard.core.fingerprint import SCALARS


def is_immutable(value: Any) -> bool:
    cls = type(value)
    return cls in SCALARS or (cls in (tuple, frozenset) and all(map(is_immutable, value)))


def private_copy(value: Any) -> Any:
    """Return a deep copy, or `NO_VALUE` if there can be none, as of an iterator or a socket."""
    try:
        try:
            return _copy(value)
        except RecursionError:  # Perhaps it is circular, which only deepcopy keeps track of.
            return copy.deepcopy(value)
    except Exception:
        return NO_VALUE


def _copy(value: Any) -> Any:
    """Several times as fast as deepcopy on JSON-like data, which most results are."""
    cls = type(value)
    if cls is dict:
        return {k: item if type(item) in SCALARS else _copy(item) for k, item in value.items()}
    if cls is list:
        return [item if type(item) in SCALARS else _copy(item) for item in value]
    if cls in SCALARS:
        return value
    if isinstance(value, Iterator | AsyncIterator):
        raise TypeError("an iterator can be read only once")
    return copy.deepcopy(value)
