"""The rate limiter's state machine: a token bucket for each rate, which all hold at once."""

from dataclasses import dataclass, field
from typing import ClassVar, Final, TypeAlias

from agentguard.algorithms.machine import Machine, Undoing

PER_SECOND: Final = 0
PER_MINUTE: Final = 1
PER_HOUR: Final = 2
MODEL_TOKENS: Final = 3

# Rounding in a refill must not refuse a caller who has slept for exactly the time that we gave.
SLACK: Final = 1e-9

Rates: TypeAlias = tuple[tuple[int, float, float], ...]
"""For each bucket: which one it is, its size, and its refill per second."""

Demand: TypeAlias = tuple[float, float, float, float]
"""How much to take from each bucket."""


def demand_of(calls: float, model_tokens: float) -> Demand:
    return calls, calls, calls, model_tokens


@dataclass(slots=True)
class Buckets(Machine):
    kind: ClassVar[str] = "rate"

    used: list[float] = field(default_factory=lambda: [0.0] * 4)
    """How far each bucket is below full."""
    updated: float = 0.0

    def take(self, now: float, rates: Rates, demand: Demand) -> float | None:
        """Take from every bucket, or take nothing and return the time to wait."""
        elapsed = now - self.updated
        if elapsed < 0.0:  # A shared store's clock can be set back.
            elapsed = 0.0
        self.updated = now
        used, wait = self.used, None
        for bucket, size, refill in rates:
            level = used[bucket] - elapsed * refill
            used[bucket] = level = demand[bucket] if level < 0.0 else level + demand[bucket]
            if level > size and level > size + SLACK and demand[bucket]:
                wait = max(wait or 0.0, (level - size) / refill)
        if wait is not None:
            self._put_back(rates, demand)
        return wait

    def wait_for(self, now: float, rates: Rates, demand: Demand) -> float:
        """Return the time until the buckets will have refilled by enough to serve `demand`."""
        wait = self.take(now, rates, demand)
        if wait is None:
            self._put_back(rates, demand)
        return wait or 0.0

    def give_back(self, now: float, rates: Rates, demand: Demand) -> None:
        """Return what was taken and not used. A negative amount takes more, even into debt."""
        self.take(now, rates, demand_of(0, 0))
        self._put_back(rates, demand)

    def reset(self, now: float, rates: Rates, _: None = None) -> None:
        self.used = [0.0] * 4

    def keep_until(self, now: float, rules: Rates) -> float:
        refills = (self.used[bucket] / refill for bucket, _, refill in rules)
        return self.updated + max(refills, default=0.0)

    @staticmethod
    def refuses(reply: float) -> bool:
        return True

    @staticmethod
    def undoing(argument: Demand, reply: None, at: float) -> Undoing:
        return Buckets.give_back, argument

    def _put_back(self, rates: Rates, demand: Demand) -> None:
        for bucket, _, _ in rates:
            self.used[bucket] = max(0.0, self.used[bucket] - demand[bucket])
