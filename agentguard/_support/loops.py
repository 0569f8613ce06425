"""Finds the running event loop without loading asyncio, which is slow to import."""

import sys
from typing import Any


def running_loop() -> Any:
    """Return this thread's running asyncio loop, or None."""
    if (asyncio := sys.modules.get("asyncio")) is None:
        return None
    try:
        return asyncio.get_running_loop()
    except (RuntimeError, AttributeError):  # The latter while another thread imports asyncio.
        return None


def running_task() -> Any:
    """Return the running asyncio task, or None."""
    return None if (loop := running_loop()) is None else sys.modules["asyncio"].current_task(loop)
