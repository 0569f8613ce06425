"""The time, as the library reads it. `agentguard.testing` swaps these for a fake clock."""

import time
from collections.abc import Callable

now: Callable[[], float] = time.monotonic
"""Drives breakers, buckets and caches."""

wall: Callable[[], float] = time.time
"""UTC, for budget periods and for timestamps."""

ticks: Callable[[], float] = time.monotonic
"""Drives timeouts and deadlines, which must run out even while a fake clock stands still."""

sleep: Callable[[float], None] = time.sleep


async def async_sleep(seconds: float) -> None:
    import asyncio  # Slow to load, and already loaded wherever this runs.

    await asyncio.sleep(seconds)
