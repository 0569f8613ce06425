"""The concurrency limit's state machine. Its rule is the number of slots."""

from dataclasses import dataclass, field
from typing import ClassVar

from agentguard.algorithms.machine import Holder, Machine, Undoing


@dataclass(slots=True)
class Slots(Machine):
    kind: ClassVar[str] = "slots"

    leases: dict[str, float] = field(default_factory=dict)
    """When each holder's lease ends."""

    def acquire(self, now: float, size: int, holder: Holder) -> bool:
        if len(self.leases) >= size and self.read(now, size) >= size:
            return False
        self.leases[holder.id] = now + holder.lease
        return True

    def renew(self, now: float, size: int, holder: Holder) -> None:
        if holder.id in self.leases:
            self.leases[holder.id] = now + holder.lease

    def release(self, now: float, size: int, holder: Holder) -> None:
        self.leases.pop(holder.id, None)

    def read(self, now: float, size: int, _: None = None) -> int:
        """Return how many slots are taken."""
        self.leases = {holder: ends for holder, ends in self.leases.items() if ends > now}
        return len(self.leases)

    def reset(self, now: float, size: int, _: None = None) -> None:
        self.drop_holders()

    def keep_until(self, now: float, rules: int) -> float:
        return max(self.leases.values(), default=now)

    def drop_holders(self) -> None:
        self.leases = {}

    @staticmethod
    def undoing(argument: Holder, reply: bool, at: float) -> Undoing:
        return Slots.release, argument
