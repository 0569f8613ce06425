"""The orders of magnitude that a number has had."""

from dataclasses import dataclass
from math import inf, log10

SETTLED = 3
"""Times that a range must have widened to be a sample, and not one record seen over and over."""


@dataclass(slots=True)
class Scale:
    """The smallest and largest magnitude seen, zero aside.

    Means and deviations say little about counts, sizes and prices, whose tails are heavy. The
    spread in decades does: a number is out of scale when it lies beyond the range by a fixed
    margin and by more than the range's own width.
    """

    low: float = inf
    high: float = 0.0
    widened: int = 0
    has_zero: bool = False

    def add(self, number: float) -> None:
        size = abs(number)
        if not size:
            self.has_zero = True
        elif not self.low <= size <= self.high:
            self.widened += self.high > 0
            self.low, self.high = min(self.low, size), max(self.high, size)

    def decades_out(self, number: float, margin: float = 2.0) -> float:
        """Return by how many powers of ten a number is too large (or small: negative), else 0."""
        if not number or not self.high:
            return 0.0
        size, low, high = log10(abs(number)), log10(self.low), log10(self.high)
        allowed = margin + 1.5 * (high - low)
        # A count that starts from nothing, or a number that hardly moved, has shown no ceiling.
        is_open = self.has_zero or self.widened < SETTLED
        if is_open or self.low == 1:
            allowed = max(allowed, 3 * margin)
        if size - high > allowed:
            return size - high
        return size - low if low - size > allowed and not is_open else 0.0
