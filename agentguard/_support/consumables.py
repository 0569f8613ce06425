"""Finds the files and iterators among arguments, and puts them back as they were."""

import contextlib
import inspect
import io
import itertools
import operator
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from agentguard._support.values import SCALARS

_MAX_DEPTH = 4
_MAX_PARTS = 1000
_CONTAINERS = (list, tuple, set, frozenset)


class Bookmarks:
    """Where each file and iterator among the arguments stands now."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._marks = {id(found): (found, _place_of(found)) for _, found in _find(arguments)}

    def rewind(self, arguments: Mapping[str, Any]) -> str | None:
        """Put them back. Return the name of an argument for which that is impossible, if any."""
        for name, found in _find(arguments) if self._marks else ():
            if id(found) in self._marks and not _go_back(*self._marks[id(found)]):
                return name
        return None


def _find(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        level, allowance = [value], _MAX_PARTS
        for _ in range(_MAX_DEPTH + 1):
            inside: list[Any] = []
            for part in level:
                if type(part) in SCALARS:
                    continue
                if type(part) not in (dict, list) and _is_consumable(part):
                    yield name, part
                else:
                    inside += itertools.islice(_parts_of(part), allowance - len(inside))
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
    return [getattr(value, name, None) for name in names]


def _place_of(value: Any) -> Any:
    """Return something that changes as the value is read, or None if nothing shows that."""
    if inspect.isgenerator(value):
        return inspect.getgeneratorstate(value) == inspect.GEN_CREATED or None
    with contextlib.suppress(Exception):
        if hasattr(value, "tell"):
            return None if inspect.iscoroutinefunction(value.tell) else value.tell()
        return operator.length_hint(value) or None
    return None


def _go_back(value: Any, place: Any) -> bool:
    if place is None:
        return False
    if _place_of(value) == place:
        return True
    try:
        if not getattr(value, "readable", lambda: True)():  # What was written cannot be unwritten.
            return False
        value.seek(place)
    except Exception:
        return False
    return True
