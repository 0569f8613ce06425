"""Finds the line of a baseline file on which a value stands."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

_TOKENS = re.compile(r'("(?:[^"\\]|\\.)*")\s*(:)?|[{}\[\],]|[^\s{}\[\],"]+').finditer

Place = tuple[str | int, ...]


def line_of(text: str, place: Sequence[str | int]) -> int:
    """Return the line of the value at this place, or of the nearest one around it."""
    lines = dict(_places(text))
    wanted = tuple(place)
    while wanted and wanted not in lines:
        wanted = wanted[:-1]
    return text.count("\n", 0, lines.get(wanted, 0)) + 1


def repeated_key(text: str) -> Place | None:
    """Return the place of a key that is given twice, of which JSON would keep only the last."""
    seen = set()
    for place, _ in _places(text):
        if place in seen:
            return place
        seen.add(place)
    return None


def _places(text: str) -> Iterator[tuple[Place, int]]:
    """Yield the place and the offset of each value in valid JSON."""
    path: list[Any] = []
    for token in _TOKENS(text):
        if token[2]:
            path[-1] = json.loads(token[1])
        elif token[0] in "}]":
            path.pop()
        elif token[0] == ",":
            if isinstance(path[-1], int):
                path[-1] += 1
        else:
            yield tuple(path), token.start()
            if token[0] in "{[":
                path.append("" if token[0] == "{" else 0)
