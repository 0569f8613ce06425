"""Count how often a change has come back, to tell a new normal from a glitch."""

from collections.abc import Hashable
from itertools import islice
from typing import Any

MEMORY = 1000
"""Responses after which a change that has not recurred is forgotten."""

MAX_CHANGES = 4000


class Recurrences:
    """The changes seen lately in one tool. `clock` counts its responses."""

    __slots__ = ("_seen", "clock")

    def __init__(self) -> None:
        self.clock = 0
        self._seen: dict[Hashable, tuple[float, int, int]] = {}

    def count(self, change: Hashable, content: int) -> float:
        """Count it. The same response twice in a row may be one fault, and counts half."""
        total, last, last_content = self._recall(change)
        is_repeat = total and content == last_content and self.clock - last <= 1
        return self._store(change, total + (0.5 if is_repeat else 1), content)

    def count_episode(self, change: Hashable) -> float:
        """Count an occurrence, unless it only continues the previous response's."""
        total, last, _ = self._recall(change)
        return self._store(change, total + (not total or self.clock - last > 1), 0)

    def _recall(self, change: Hashable) -> tuple[float, int, int]:
        seen = self._seen.pop(change, None)
        return seen if seen and self.clock - seen[1] <= MEMORY else (0, 0, 0)

    def _store(self, change: Hashable, total: float, content: int) -> float:
        if len(self._seen) >= MAX_CHANGES:
            del self._seen[next(iter(self._seen))]
        self._seen[change] = (total, self.clock, content)
        return total


def digest(copy: Any, depth: int = 3) -> int:
    """Hash the start of a response's copy: enough to tell most responses apart."""
    if isinstance(copy, dict | list):
        items = copy.values() if isinstance(copy, dict) else islice(copy, 3)
        return hash(tuple(digest(item, depth - 1) for item in items)) if depth else 0
    if isinstance(copy, str):
        return hash(copy[:200])
    return hash(copy) if isinstance(copy, int | float) else 0
