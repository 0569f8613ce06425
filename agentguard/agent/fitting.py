"""Cuts a long result to its beginning and its end, at whole lines or items."""

import re

_STRING_OR_MARK = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{},]', re.DOTALL)
_SHARE_OF_THE_END = 0.4


def fit(text: str, limit: int, advice: str = "") -> str:
    """Return at most `limit` characters that any API accepts, and say what is missing.

    `advice` tells the model how to get the rest.
    """
    if len(text) > limit:
        text = _cut(text, limit, advice)
    return text if text.isascii() else text.encode(errors="replace").decode()


def _cut(text: str, limit: int, advice: str) -> str:
    def note(count: int, unit: str) -> str:
        return f"\n[truncated: {count:,} {unit} omitted, cut from {size:,} characters{advice}]\n"

    size = len(text)
    room = max(0, limit - len(note(size, "characters")))
    start = size - int(room * _SHARE_OF_THE_END)
    end = room - (size - start)
    whole = _at_lines(text, end, start) or _at_items(text, end, start)
    end, start, count, unit = whole or (end, start, start - end, "characters")
    return (text[:end] + note(count, unit) + text[start:])[:limit]


def _at_lines(text: str, end: int, start: int) -> tuple[int, int, int, str] | None:
    """A line that is longer than most of the room is cut inside, lest nothing be left."""
    last, first = text.rfind("\n", 0, end + 1), text.find("\n", start - 1)
    if last < 0 or first < 0 or last + len(text) - first < (end + len(text) - start) // 4:
        return None
    if first + 1 == len(text) and start < len(text):
        return None
    return last, first + 1, text.count("\n", last, first), "lines"


def _at_items(text: str, end: int, start: int) -> tuple[int, int, int, str] | None:
    """Cut JSON between the items of the outermost list or object that spans the gap."""
    if not text.startswith(("[", "{")):
        return None
    # For each open container: its last comma before the gap, and its commas since.
    around: list[list[int]] = []
    best = None
    for token in _STRING_OR_MARK.finditer(text):
        mark, at = token[0], token.start()
        if mark in ("[", "{"):
            around.append([0, 0])
        elif mark in ("]", "}"):
            del around[-1:]
        elif mark == "," and around:
            if at < end:
                around[-1][0] = at + 1
            elif around[-1][0]:
                around[-1][1] += 1
                if at + 1 >= start:  # An inner container comes first, and keeps more.
                    best = best or (around[-1][0], at + 1, around[-1][1], "items")
    return best if best and best[0] >= end // 4 else None
