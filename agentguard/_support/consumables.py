"""Finds the files and iterators among arguments, and puts them back as they were."""

import contextlib
import inspect
import io
import itertools
import operator
import types
import typing
from collections.abc import AsyncIterator, Iterator
from typing import Any

from agentguard._support.values import SCALARS

_MAX_DEPTH = 4
_MAX_PARTS = 1000
_CONTAINERS = (list, tuple, set, frozenset)


def is_plain_data(hint: Any) -> bool:
    """Whether a value that fits this hint can hold no file or iterator."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return is_plain_data(parts[0])
    if origin in (*_CONTAINERS, dict, typing.Union, types.UnionType):
        return bool(parts) and all(part is ... or is_plain_data(part) for part in parts)
    return origin is typing.Literal or (isinstance(hint, type) and hint in SCALARS)


def consumables_in(value: Any) -> Iterator[Any]:
    """Yield the files and iterators in a value, as far down as a quick look goes."""
    level, allowance = [value], _MAX_PARTS
    for _ in range(_MAX_DEPTH + 1):
        inside: list[Any] = []
        for part in level:
            if type(part) in SCALARS:
                continue
            if type(part) not in (dict, list) and _is_consumable(part):
                yield part
            else:
                inside += itertools.islice(_parts_of(part), allowance - len(inside))
        if not inside:
            return
        level, allowance = inside, allowance - len(inside)


def _is_consumable(value: Any) -> bool:
    if isinstance(value, io.IOBase | Iterator | AsyncIterator):
        return True
    with contextlib.suppress(Exception):  # A proxy's `__getattr__` may raise anything.
        return all(inspect.isroutine(getattr(value, n, None)) for n in ("read", "seek", "tell"))
    return False


def _parts_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _CONTAINERS):
        return value
    cls = type(value)
    names = getattr(cls, "__pydantic_fields__", getattr(cls, "__dataclass_fields__", ()))
    if cls.__name__ in ("UploadFile", "FileStorage"):  # A web framework's upload.
        names = ("file", "stream")
    if names:
        return [getattr(value, name, None) for name in names]
    # Any other object may be a client, whose log, sockets and counters are not what is sent.
    return filter(_is_a_file_to_read, tuple(getattr(value, "__dict__", {}).values()))


def _is_a_file_to_read(value: Any) -> bool:
    return isinstance(value, io.IOBase) and not value.closed and value.readable()


def place_of(value: Any) -> Any:
    """Return something that changes as the value is read, or None if nothing shows that."""
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED or None
    with contextlib.suppress(Exception):
        if hasattr(value, "tell"):
            return None if inspect.iscoroutinefunction(value.tell) else value.tell()
        return operator.length_hint(value) or None
    return None


def go_back(value: Any, place: Any) -> bool:
    """Return whether it is now as it was at that place."""
    if place is None:
        return False
    if place_of(value) == place:
        return True
    try:
        if not getattr(value, "readable", lambda: True)():  # What was written cannot be unwritten.
            return False
        value.seek(place)
    except Exception:
        return False
    return True
