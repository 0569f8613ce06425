"""The one lock for the library's short critical sections, and clean-up after `fork`."""

import os
import threading
from collections.abc import Callable

# One lock makes a decision over several states atomic, and leaves no lock order to get wrong.
# It is re-entrant because the garbage collector may close a guarded stream while it is held.
LOCK = threading.RLock()

# For the paths that every call takes: `try: acquire() ... finally: release()` is twice as fast as
# `with`. With `acquire` inside the `try`, a KeyboardInterrupt cannot leave the lock held.
acquire, release = LOCK.acquire, LOCK.release

_clean_ups: list[Callable[[], None]] = []


def after_fork(clean_up: Callable[[], None]) -> Callable[[], None]:
    """Run `clean_up` in every forked child, where the parent's other threads do not exist."""
    _clean_ups.append(clean_up)
    return clean_up


def _start_child() -> None:
    LOCK.release()
    for clean_up in _clean_ups:
        clean_up()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_start_child
    )
