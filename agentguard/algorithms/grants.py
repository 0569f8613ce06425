"""The state machine of one call's approvals. Its rule is how long one stays open, in seconds."""

from dataclasses import dataclass, field
from typing import ClassVar

from agentguard.algorithms.machine import Machine, Undoing


@dataclass(slots=True)
class Grants(Machine):
    kind: ClassVar[str] = "approval"

    open: list[str] = field(default_factory=list)
    """Tokens that were issued and not yet spent."""
    expires: float = 0.0

    def issue(self, now: float, ttl: float, token: str) -> str:
        """Return an open token, so that asking twice makes one request. `token` is a new one."""
        if now >= self.expires or not self.open:
            self.open = [token]
        self.expires = now + ttl
        return self.open[0]

    def spend(self, now: float, ttl: float, token: str) -> bool:
        if now >= self.expires or token not in self.open:
            return False
        self.open.remove(token)
        return True

    def restore(self, now: float, ttl: float, token: str) -> None:
        """Open a spent token again, because its call was refused before it ran."""
        self.open = [token, *self.open] if now < self.expires else [token]
        self.expires = now + ttl

    def reset(self, now: float, ttl: float, _: None = None) -> None:
        self.open = []

    def keep_until(self, now: float, rules: float) -> float:
        return self.expires if self.open else now

    @staticmethod
    def undoing(argument: str, reply: bool, at: float) -> Undoing:
        return Grants.restore, argument
