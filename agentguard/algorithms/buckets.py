"""The rate limiter's state machine. Each rate is a strict window or an evenly refilling bucket.

In a window, what is spent comes back one period later. To bound the memory, spends that are close
together are filed as one slice, which comes back with its last. That is late, and never early.
"""

import math
from dataclasses import dataclass, field
from typing import ClassVar, Final, TypeAlias

from agentguard.algorithms.machine import FOREVER, Machine, Undoing

PER_SECOND: Final = 0
PER_MINUTE: Final = 1
PER_HOUR: Final = 2
MODEL_TOKENS: Final = 3
PER_DAY: Final = 4
BUCKETS: Final = 5

# Rounding in a refill must not refuse a caller who has slept for exactly the time that we gave.
SLACK: Final = 1e-9

SLICES_IN_A_PERIOD: Final = 10
_SLICES_IN_A_COUNT: Final = 128
CLOCK_ERROR: Final = 1e-3

Rate: TypeAlias = tuple[int, float, float, float, float]
"""Which bucket it is, its size, its refill per second or 0, its period, and its largest slice."""
Rates: TypeAlias = tuple[Rate, ...]

Demand: TypeAlias = tuple[float, float, float, float, float]
"""How much to take from each bucket."""


def window(bucket: int, count: float, period: float) -> Rate:
    """A count that is not whole is rounded up, and its period stretched to keep the rate."""
    size = float(math.ceil(count))
    return bucket, size, 0.0, period * (size / count), float(math.ceil(size / _SLICES_IN_A_COUNT))


def even(bucket: int, size: float, refill: float) -> Rate:
    return bucket, float(size), refill, FOREVER, FOREVER


def demand_of(calls: float, model_tokens: float) -> Demand:
    return calls, calls, calls, model_tokens, calls


@dataclass(slots=True)
class Buckets(Machine):
    kind: ClassVar[str] = "rate"

    used: list[float] = field(default_factory=lambda: [0.0] * BUCKETS)
    """How far each bucket is below full. What is not yet filed was spent by `updated`."""
    updated: float = 0.0
    slices: list[list[float]] = field(default_factory=lambda: [[] for _ in range(BUCKETS)])
    """For each window, oldest first: when a slice comes back, and then its amount."""
    filed: list[float] = field(default_factory=lambda: [0.0] * BUCKETS)
    """The sum of each window's slices."""
    file_at: float = 0.0

    def take(self, now: float, rates: Rates, demand: Demand) -> float | None:
        """Take from every bucket, or take nothing and return the time to wait."""
        used, is_tight = self.used, now >= self.file_at
        for bucket, size, refill, _, grain in rates:
            level = used[bucket]
            if refill and now > self.updated:  # A shared store's clock can be set back.
                level -= (now - self.updated) * refill
                level = level if level > 0.0 else 0.0
            used[bucket] = level = level + demand[bucket]
            if level > size or level - self.filed[bucket] > grain:
                is_tight = True
        if is_tight:
            return self._take_with_care(now, rates, demand)
        self.updated = now
        return None

    def wait_for(self, now: float, rates: Rates, demand: Demand) -> float:
        """Return the time until enough will have come back to serve `demand`."""
        self._catch_up(now, rates)
        return self._wait(now, rates, demand)

    def give_back(self, now: float, rates: Rates, order: tuple[Demand, float]) -> None:
        """Return what was taken at that time and not used. A negative amount takes more."""
        demand, taken_at = order
        self._catch_up(now, rates)
        for bucket, _, refill, period, _ in rates:
            if refill or demand[bucket] <= 0:
                self.used[bucket] = max(0.0, self.used[bucket] - demand[bucket])
            elif (due := min(taken_at, now) + period) > now:
                self._unfile(bucket, demand[bucket], due - CLOCK_ERROR)
                self.used[bucket] = self.filed[bucket]

    def keep_until(self, now: float, rules: Rates) -> float:
        longest = 0.0
        for bucket, _, refill, period, _ in rules:
            if self.used[bucket]:
                longest = max(longest, self.used[bucket] / refill if refill else period)
        return self.updated + longest

    @staticmethod
    def refuses(reply: float) -> bool:
        return True

    @staticmethod
    def undoing(argument: Demand, reply: None, at: float) -> Undoing:
        return Buckets.give_back, (argument, at)

    def _take_with_care(self, now: float, rates: Rates, demand: Demand) -> float | None:
        for bucket, *_ in rates:
            self.used[bucket] = max(0.0, self.used[bucket] - demand[bucket])
        self._file(now, rates)
        if wait := self._wait(now, rates, demand):
            return wait
        for bucket, *_ in rates:
            self.used[bucket] += demand[bucket]
        return None

    def _catch_up(self, now: float, rates: Rates) -> None:
        elapsed = max(0.0, now - self.updated)
        for bucket, _, refill, _, _ in rates:
            self.used[bucket] = max(0.0, self.used[bucket] - elapsed * refill)
        self._file(now, rates)

    def _file(self, now: float, rates: Rates) -> None:
        """Make a slice of what has been spent lately, and drop those that have come back."""
        self.file_at = FOREVER
        for bucket, _, refill, period, grain in rates:
            if refill:
                self.slices[bucket], self.filed[bucket] = [], 0.0
                continue
            slices, width = self.slices[bucket], period / SLICES_IN_A_PERIOD
            self.file_at = min(self.file_at, (math.floor(now / width) + 1) * width)
            amount, due = self.used[bucket] - self.filed[bucket], self.updated + period
            if amount < 0:  # An older version has refilled it.
                self._unfile(bucket, -amount, 0.0)
            elif amount > 0:
                self.filed[bucket] += amount
                is_near = slices and math.floor(slices[-2] / width) >= math.floor(due / width)
                if is_near and slices[-1] + amount <= grain:
                    amount += slices.pop()
                    due = max(due, slices.pop())
                slices += due, amount
            while slices and slices[0] <= now + SLACK:
                self.filed[bucket] -= slices[1]
                del slices[:2]
            if slices and slices[0] > now + period:  # The clock has been set back.
                slices[:] = now + period, self.filed[bucket]
            self.used[bucket] = self.filed[bucket] = self.filed[bucket] if slices else 0.0
        self.updated = now

    def _unfile(self, bucket: int, amount: float, earliest: float) -> None:
        slices, place = self.slices[bucket], 0
        while amount > 0 and place < len(slices):
            part = min(amount, slices[place + 1]) if slices[place] >= earliest else 0.0
            amount -= part
            self.filed[bucket] -= part
            slices[place + 1] -= part
            if slices[place + 1] > 0:
                place += 2
            else:
                del slices[place : place + 2]

    def _wait(self, now: float, rates: Rates, demand: Demand) -> float:
        longest = 0.0
        for bucket, size, refill, period, _ in rates:
            lack = self.used[bucket] + demand[bucket] - size
            if lack <= SLACK or not demand[bucket]:
                continue
            if refill:
                longest = max(longest, lack / refill)
                continue
            rounds = math.ceil(demand[bucket] / size) - 1  # A queue may need several periods.
            slices, lack, due = self.slices[bucket], lack - rounds * size, now
            for place in range(0, len(slices), 2):
                if lack <= SLACK:
                    break
                due, lack = max(due, slices[place]), lack - slices[place + 1]
            longest = max(longest, due - now + rounds * period)
        return longest
