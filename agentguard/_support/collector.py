"""Keeps clean-up out of the cycle collector, which interrupts code at any point.

That code may hold a lock, or be half-way through setting a context variable.
"""

import _thread
import collections
import contextlib
import contextvars
import gc
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from agentguard._support.locking import after_fork
from agentguard._support.signals import errors_ignored

# The latest phase goes to the end. A callback in Python would swallow a Ctrl-C that came during
# a collection.
_phases = collections.OrderedDict.fromkeys(("start", "stop"))
gc.callbacks.append(_phases.move_to_end)  # type: ignore[arg-type]

_put_off: collections.deque[Callable[[], object]] = collections.deque()
_catching_up = threading.RLock()
_in_hand: list[Callable[[], object]] = []


def is_running() -> bool:
    return next(reversed(_phases)) == "start"


def is_closing_us() -> bool:
    """Whether the caller is a generator or a coroutine that the collector is closing."""
    return isinstance(sys.exception(), GeneratorExit) and is_running()


def put_off(work: Callable[[], object]) -> None:
    """Do the work once the collector has finished."""
    _put_off.append(work)
    if len(_put_off) == 1:
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            _thread.start_new_thread(_catch_up_soon, ())  # `threading` would take its own locks.


def safely(work: Callable[[], object]) -> None:
    """Do the work now, unless the collector is closing the caller."""
    if is_closing_us():
        put_off(work)
    else:
        work()


def catch_up() -> bool:
    """Finish what was put off. Return whether there was anything."""
    if not _put_off:
        return False
    with _catching_up:
        if _in_hand:  # That work itself has led here.
            return False
        for _ in range(len(_put_off)):
            # It stays in the queue meanwhile, so that other threads know to wait for it.
            _in_hand.append(_put_off[0])
            try:
                with errors_ignored():  # There is no caller left to raise it to.
                    _in_hand[0]()
            finally:
                _put_off.popleft()
                _in_hand.clear()
    return True


def _catch_up_soon() -> None:
    while _put_off:
        if is_running():
            time.sleep(0.001)
        else:
            catch_up()


@after_fork
def _leave_it_to_the_parent() -> None:
    global _catching_up
    _catching_up = threading.RLock()
    _put_off.clear()
    _in_hand.clear()


def reset(token: contextvars.Token[Any]) -> None:
    """Put a context variable back, unless the code that set it is being closed from elsewhere."""
    if not is_closing_us():
        try:  # noqa: SIM105 - every error passes here, and suppress() is slow.
            token.var.reset(token)
        except (ValueError, RuntimeError):
            pass
