"""The one lock for the library's short critical sections, and clean-up after `fork`."""

import functools
import os
import threading
import time
from collections.abc import Callable

# One lock makes a decision over several states atomic, and leaves no lock order to get wrong.
# It is re-entrant because the garbage collector may close a guarded stream while it is held.
LOCK = threading.RLock()

# For the paths that every call takes, where `with LOCK` would be twice as slow:
#
#     try:
#         if not try_acquire():
#             acquire_in_turn()
#         ...
#     finally:
#         release()
#
# Acquiring inside the `try` means that a KeyboardInterrupt cannot leave the lock held.
try_acquire, release = functools.partial(LOCK.acquire, False), LOCK.release

_clean_ups: list[Callable[[], None]] = []


def acquire_in_turn() -> None:
    """Let the holder run, rather than block on the lock.

    A blocked thread would get the lock while it still waits for the interpreter. The running
    thread would then block too, and from there on every call would cost a switch of threads.
    """
    while not try_acquire():
        time.sleep(0)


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
