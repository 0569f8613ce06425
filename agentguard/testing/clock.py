"""A clock that moves only when told to."""

import asyncio
import time
from typing import Self

from agentguard._support.locking import LOCK
from agentguard.core import settings
from agentguard.core.runtime import RUNTIME, Clock
from agentguard.core.settings import Duration

_NEW_YEAR_2030 = 1_893_456_000.0


class FakeClock:
    """Inside `with FakeClock() as clock:`, the library's waits take no time and move this clock.

    It drives breakers, buckets, caches, budget periods and backoff. Timeouts and deadlines still
    run out in real time, and also count what this clock skips. Redis keeps its own time.

    Args:
        start: The UTC time at first, in seconds since the epoch. By default it is a midnight.

    Attributes:
        elapsed: Seconds that it has moved.
        sleeps: The length of each wait that it has skipped.
    """

    def __init__(self, start: float = _NEW_YEAR_2030) -> None:
        self.elapsed = 0.0
        self.sleeps: list[float] = []
        self._start = start
        self._replaced: list[Clock] = []

    def advance(self, seconds: Duration) -> None:
        """Move the clock on."""
        with LOCK:
            self.elapsed += settings.seconds("seconds", seconds, zero=True)

    def __enter__(self) -> Self:
        origin = float(int(RUNTIME.clock.now()) + 1)  # Whole, so that small steps add up exactly.
        fake = Clock(
            now=lambda: origin + self.elapsed,
            wall=lambda: self._start + self.elapsed,
            ticks=lambda: time.monotonic() + self.elapsed,
            sleep=self._sleep,
            async_sleep=self._async_sleep,
        )
        self._replaced.append(RUNTIME.clock)
        RUNTIME.clock = fake
        return self

    def __exit__(self, *exc_info: object) -> None:
        RUNTIME.clock = self._replaced.pop()

    def _sleep(self, seconds: float) -> None:
        self.sleeps.append(seconds)
        self.advance(seconds)

    async def _async_sleep(self, seconds: float) -> None:
        self.sleeps.append(seconds)
        wakes_at = self.elapsed + seconds
        await asyncio.sleep(0)  # Tasks that sleep side by side share the time.
        with LOCK:
            self.elapsed = max(self.elapsed, wakes_at)
