"""The adaptive limiter's state machine: the given rates, and a pace that throttling sets.

There is no pace until the first throttle. Each throttle marks the rate of that moment as the peak.
The pace drops below it, returns along a cubic that stays just under it for most of the time, and
then rises ever faster until it meets the limit again. TCP's CUBIC (RFC 9438) has this shape.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Final

from agentguard.algorithms.buckets import PER_SECOND, SLACK, Buckets, Demand, Rates
from agentguard.algorithms.machine import FOREVER, Undoing

DROP: Final = 0.07
SLOWEST: Final = 1 / 30

SETTLING: Final = 0.5
"""For this many seconds after slowing, throttles are put down to the calls that came before."""

# The return to the peak lasts long enough to pay for the throttle and the pause that will follow.
CALLS_FOR_A_THROTTLE: Final = 150.0
TIMES_THE_PAUSE: Final = 15.0
SHORTEST_RETURN: Final = 2.0
LONGEST_RETURN: Final = 30.0

CLIMB: Final = 4.0
"""This many seconds past the peak, the pace is e times as high. It ends after `CLIMBS` of them."""
CLIMBS: Final = 5.0

CATCH_UP: Final = 0.05
"""Seconds of lost turns that callers who wake late may make up."""


@dataclass(slots=True)
class Paced(Buckets):
    kind: ClassVar[str] = "paced"

    peak: float = 0.0
    returns_in: float = 0.0
    slowed_at: float = 0.0
    resumes_at: float = 0.0
    next_at: float = 0.0
    calls: float = 0.0
    """Those that were not throttled, since it last slowed."""
    recent: float = 0.0
    """Calls in about the second before `called_at`."""
    called_at: float = 0.0

    def take(self, now: float, rates: Rates, demand: Demand) -> float | None:
        calls = demand[PER_SECOND]
        if calls and self.next_at > now + SLACK:
            return Paced.wait_for(self, now, rates, demand)
        if (wait := Buckets.take(self, now, rates, demand)) is None:
            self.recent = self.recent * math.exp(min(0.0, self.called_at - now)) + calls
            self.calls, self.called_at = self.calls + calls, now
            if pace := self._pace(now):
                self.next_at = max(self.next_at, now - CATCH_UP) + calls / pace
        return wait

    def wait_for(self, now: float, rates: Rates, demand: Demand) -> float:
        wait = Buckets.wait_for(self, now, rates, demand)
        if demand[PER_SECOND] and (pace := self._pace(now)):
            return max(wait, max(0.0, self.next_at - now) + (demand[PER_SECOND] - 1) / pace)
        return wait

    def cancel(self, now: float, rates: Rates, order: tuple[Demand, float]) -> None:
        """Take back an admission, and its turn."""
        self.give_back(now, rates, order)
        calls = order[0][PER_SECOND]
        self.calls, self.recent = max(0.0, self.calls - calls), max(0.0, self.recent - calls)
        if pace := self._pace(now):
            self.next_at = max(self.resumes_at, self.next_at - calls / pace)

    def slow_down(self, now: float, rates: Rates, order: tuple[Demand, float, float]) -> None:
        """Hear that a call was throttled: what it left unused, when it began, and the pause."""
        unused, began_at, pause = order
        self.give_back(now, rates, (unused, began_at))
        self.calls, self.recent = max(0.0, self.calls - 1), max(0.0, self.recent - 1)
        if not self.peak or began_at > self.slowed_at + SETTLING:
            self._mark_peak(now, pause)
        if pause:
            self.resumes_at = max(self.resumes_at, now + pause)
        turn = 1 / (self.peak * (1 - DROP))  # Each throttle costs one, up to a point.
        latest = now + max(turn, SETTLING)
        self.next_at = max(self.resumes_at, min(max(self.next_at, now) + turn, latest))

    def keep_until(self, now: float, rules: Rates) -> float:
        ends = self.resumes_at + self.returns_in + CLIMB * CLIMBS if self.peak else 0.0
        return max(Buckets.keep_until(self, now, rules), ends, self.called_at + CLIMB)

    @staticmethod
    def undoing(argument: Demand, reply: None, at: float) -> Undoing:
        return Paced.cancel, (argument, at)

    def _mark_peak(self, now: float, pause: float) -> None:
        pace, elapsed = self._pace(now), max(0.0, now - self.resumes_at)
        if not pace or elapsed > self.returns_in:  # The callers may not have kept up with it.
            pace = min(pace or FOREVER, max(self.recent, self.peak if pace else 1.0))
        elif self.calls >= 10 and elapsed:  # What got through shows how far the limit has fallen.
            pace = min(pace, (1.5 if pause else 1.1) * self.calls / (elapsed + pause))
        elif self.calls < 1:
            pace /= 2
        self.peak = max(pace, SLOWEST)
        worthwhile = max(CALLS_FOR_A_THROTTLE / self.peak, TIMES_THE_PAUSE * pause)
        self.returns_in = min(max(worthwhile, SHORTEST_RETURN), LONGEST_RETURN)
        self.slowed_at, self.resumes_at, self.calls = now, max(self.resumes_at, now), 0.0

    def _pace(self, now: float) -> float:
        """Return the calls a second that are allowed now, or 0 if there is no limit."""
        past = max(0.0, now - self.resumes_at) - self.returns_in
        if not self.peak or past >= CLIMB * CLIMBS:
            return 0.0
        if past < 0:
            return self.peak * (1 + DROP * math.pow(past / self.returns_in, 3))
        return self.peak * math.exp(math.pow(past / CLIMB, 2))
