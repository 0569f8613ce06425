"""Waits for running calls to give back what they have reserved, unless they never could."""

import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from agentguard import kit
from agentguard.algorithms.ledger import Notice
from agentguard.kit import RUNTIME, Permit

_WAITING_FOR = "other calls' reservations"
# Nothing wakes a waiter when a period ends, or when it would fit and the first in line would not.
_LOOK_AGAIN = 1.0
_LOOK_AGAIN_OUT_OF_LINE = 0.02
_UNTIDY = 32


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.bills: list[tuple[weakref.ref[Any], int]] = []
        """Those that were opened here, each with the id of the task that did it."""
        self.tidy_at = _UNTIDY


_HERE = _ThisThread()
_HELD_UP: dict[Permit, set[Permit]] = {}
"""For each waiter, the reservations that cannot be given back until it has run."""


def note_owner(bill: Any) -> None:
    bills = _HERE.bills  # A weak dictionary would cost every call several times as much.
    bills.append((weakref.ref(bill), _task_id()))
    if len(bills) > _HERE.tidy_at:
        bills[:] = [entry for entry in bills if entry[0]() is not None]
        _HERE.tidy_at = 2 * len(bills) + _UNTIDY


async def wait_for_room(permit: Permit, notices: Iterable[Notice], max_wait: float) -> bool:
    """Wait until it is worth asking again. Return False at once if it never will be."""
    now = RUNTIME.clock.ticks()
    if permit.gives_up_at is None:
        permit.gives_up_at = now + max_wait
    if (time_left := permit.gives_up_at - now) <= 0:
        return False
    own = _held_up_by(permit)
    try:
        with kit.LOCK:
            # Other waiters' callers count too, or each would wait for the other's.
            stuck = own and own.union(*_HELD_UP.values())
            if not all(_may_fit(permit, notice, stuck) for notice in notices):
                return False
            _HELD_UP[permit] = own
        await _pause(permit, time_left, holds_others_up=bool(own))
    finally:
        with kit.LOCK:
            _HELD_UP.pop(permit, None)
    return True


def shortfall(permit: Permit, notice: Notice) -> int:
    """Return by how much the request would pass the limit even if nothing were reserved."""
    limit: int = permit.request.cell.rules.limits[notice.resource] + notice.credit
    return notice.used - notice.reserved + _amount(permit, notice) - limit


def _may_fit(permit: Permit, notice: Notice, stuck: set[Permit]) -> bool:
    ledger = permit.request.cell.id
    kept = sum(_amount(other, notice) for other in stuck if other.request.cell.id == ledger)
    return shortfall(permit, notice) + min(kept, notice.reserved) <= 0


def _amount(permit: Permit, notice: Notice) -> int:
    amount: int = dict(permit.argument[0]).get(notice.resource, 0)
    return amount


def _held_up_by(permit: Permit) -> set[Permit]:
    """Return its callers' reservations, and those of its own thread's or task's open streams."""
    call, task = permit.call, _task_id()
    bills = [attempt.bill for _, attempt in kit.callers_of(call) if attempt and attempt.bill]
    bills += [ref() for ref, owner in _HERE.bills if owner == task or not call.tool.is_async]
    ledger = permit.request.cell.id
    return {
        held
        for bill in filter(None, bills)
        for held in tuple(bill.charges)
        if held.at is not None and not held.argument[1] and held.request.cell.id == ledger
    }


async def _pause(permit: Permit, seconds: float, *, holds_others_up: bool) -> None:
    call, poll = permit.call, permit.request.cell.store.poll
    if holds_others_up:  # Those ahead of it in line may be waiting for its callers.
        with kit.Place(kit.unique_id(), call) as alone:
            await alone.wait_in_time(call, _WAITING_FOR, poll or _LOOK_AGAIN_OUT_OF_LINE)
    elif (place := permit.place) is None:
        permit.join_line()  # It asks once more, since a wake-up may have come just before this.
    elif (left := kit.time_to_wait(call)) is not None and left < min(seconds, _LOOK_AGAIN):
        await place.wait_in_time(call, _WAITING_FOR, poll)
    else:
        await place.wait(min(seconds, poll if poll and place.is_first else _LOOK_AGAIN))


def _task_id() -> int:
    loop = kit.running_loop()
    return 0 if loop is None else id(sys.modules["asyncio"].current_task(loop))
