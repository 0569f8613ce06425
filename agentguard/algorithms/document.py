"""Holds the state of a machine that the store cannot run itself, as text to compare and swap."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from agentguard.algorithms.machine import Machine


class Swap(NamedTuple):
    expected: str
    text: str
    expires: float


@dataclass(slots=True)
class Document(Machine):
    kind: ClassVar[str] = "document"

    text: str = ""
    expires: float = 0.0

    def swap(self, now: float, _: None, swap: Swap) -> bool:
        """Replace the text, unless someone else has changed it since it was read."""
        if self.text != swap.expected:
            return False
        self.text, self.expires = swap.text, swap.expires
        return True

    def keep_until(self, now: float, rules: None) -> float:
        return self.expires
