"""Tells whether two calls, or two results, say the same thing."""

import dataclasses
import marshal
import pickle
import re
from collections import deque
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from agentguard.kit import SCALARS, identity

_MAX_COPIED = 1024
_MAX_RECORD = 128
_MAX_DEPTH = 12
_TEXT_END = 4096
"""Characters at each end of a text in which ids and times are looked for."""

_NAMES_NOISE = re.compile(
    r"(?:^|_)(?:id|uuid|guid|pid|nonce|etag|ts|time|timestamp|duration|elapsed|latency|took|ms)$"
    r"|_at$|^(?:created|updated|now)$|(?:^|_)(?:duration|elapsed|latency|time)_(?:[mun]?s|sec\w*)$"
).search
_WORD_BREAKS = re.compile(r"(?<=[a-z])(?=[A-Z])|[- ]").sub
_HAS_DIGIT = re.compile(r"\d").search
_NOISE = re.compile(
    r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|0x[0-9a-f]{6,}"
    r"|(?:\d{4}-\d\d-\d\d[t ])?\d\d?:\d\d:\d\d(?:[.,]\d+)?|1\d{9}(?:\d{3}|\.\d+)?\b"
    r"|\d+(?:\.\d+)?(?:e-\d+)? ?(?:[mun\u00b5]?s|secs?|(?:milli)?seconds?)\b"
    r"|(?:req|msg|call|run|trace)[_-](?=[a-z]*\d)\w{6,}|tmp\w{8}\b)"
    r"|(?:\b|_)(?:p?id|ts|timestamp|duration|elapsed|latency|took|time)(?:_?ms)?"
    r"(?:[\"']? ?[:=] ?[\"']?| #?)[a-z_-]{0,40}\d[\w.-]*",
    re.I,
).sub


class _Uncopied(NamedTuple):
    length: int
    container: Any


def snapshot(value: Any, allowance: int = _MAX_COPIED) -> Any:
    """Keep a value for a later comparison, in bounded time.

    Small containers are copied, because a tool may return one object that changes. Of large ones
    only the length is noted now; their contents are read if the call is ever repeated.
    """
    cls: Any = type(value)
    if cls is not dict and cls is not list:
        contents = None if cls in SCALARS or not allowance else _contents(value, allowance)
        return value if contents is None else snapshot(contents, allowance)
    if len(value) > allowance:
        return _Uncopied(len(value), value)
    for item in value.values() if cls is dict else value:
        if type(item) not in SCALARS:
            break
    else:
        return value.copy()
    share = allowance // (len(value) + 1)
    if cls is list:
        return [snapshot(item, share) for item in value]
    return {key: snapshot(item, share) for key, item in value.items()}


def _contents(value: Any, allowance: int) -> Any:
    """Return what any other object holds, as a list or a dict, or None if that cannot be seen."""
    if isinstance(value, dict | list | tuple | set | deque | bytearray):
        if len(value) > allowance:
            return None
        if isinstance(value, set):
            return [frozenset(value)]
        return dict(value) if isinstance(value, dict) else list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return dict(getattr(value, "__dict__", ())) or None


def digest_of_arguments(inputs: dict[str, Any]) -> object:
    """Return something small that is equal for equal arguments."""
    for value in inputs.values():
        if type(value) not in SCALARS:
            return digest(snapshot(inputs), exact=True) or object()
    return hash(marshal.dumps(inputs, 2))


def digest(kept: Any, *, exact: bool = False) -> int | None:
    """Hash a snapshot, without its ids, times and durations unless it is to be `exact`.

    It is None for a value that cannot be read, which is like no other.
    """
    try:
        return hash(_essence(kept, exact, _MAX_DEPTH))
    except Exception:
        return None


def _essence(value: Any, exact: bool, depth: int) -> Any:
    cls: Any = type(value)
    if cls is str:
        return value if exact or not _HAS_DIGIT(value) else _without_noise(value)
    if cls in SCALARS:
        return -1.5 if value == -1 else value  # Python hashes -1 as it does -2.
    if cls is dict and depth:
        pairs = []
        for key, item in value.items():
            cls = type(item)
            if cls in SCALARS and not exact and _is_noise_key(key):
                continue
            is_plain = (cls is int and item != -1) or (cls is str and item.isalpha())
            pairs.append((key, item if is_plain else _essence(item, exact, depth - 1)))
        return frozenset(pairs)
    if cls is list and depth:
        return tuple([_essence(item, exact, depth - 1) for item in value])
    if cls is _Uncopied:
        if depth > 1 and value.length < _MAX_RECORD:  # One record of a long list, say.
            return _essence(snapshot(value.container, _MAX_RECORD), exact, 1)
        return value.length, _as_bytes(value.container)
    if not exact and isinstance(value, datetime | timedelta | UUID):
        return None
    if cls.__hash__ not in (None, object.__hash__):
        return value
    return identity(value) if cls.__hash__ and cls.__weakrefoffset__ else _as_bytes(value)


def _as_bytes(value: Any) -> bytes:
    """Spell a large value or an array at the speed of C. It is only hashed, and never loaded."""
    if type(value) is object:
        raise TypeError("it has no contents")
    return pickle.dumps(value)


def _without_noise(text: str) -> Any:
    if len(text) <= 2 * _TEXT_END:
        return _NOISE("#", text)
    # Cut at line ends, which stay where they are when a duration gains a digit.
    start = text.find("\n", _TEXT_END // 2, _TEXT_END) + 1 or _TEXT_END
    end = text.rfind("\n", -_TEXT_END, -_TEXT_END // 2) + 1 or -_TEXT_END
    return _NOISE("#", text[:start]) + text[start:end] + _NOISE("#", text[end:])


@lru_cache(maxsize=1024)
def _is_noise_key(key: object) -> bool:
    return isinstance(key, str) and bool(_NAMES_NOISE(_WORD_BREAKS("_", key[:80]).lower()))
