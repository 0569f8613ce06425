"""The budget's part of the wire format. Amounts too large for Lua go as lists of digits."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from agentguard.algorithms.calendars import Calendar
from agentguard.algorithms.ledger import UNLIMITED, Allowance, Entries, Ledger, Notice, Statement
from agentguard.algorithms.machine import DAY
from agentguard.core.runtime import RUNTIME
from agentguard.core.usage import Amounts

LIMB = 2**52
_LARGEST = 2**140  # Far above `UNLIMITED`, with room for sums in the highest limb.
_DAYS_OF_SKEW = 2


class Dated(NamedTuple):
    """A ledger's rules, with the days on which the store may be applying them."""

    rules: Allowance
    days: frozenset[float]


def dated(rules: Any) -> Any:
    """Return any machine's rules in a form whose text never changes, and so can be kept."""
    if not isinstance(rules, Allowance):
        return rules
    # Redis goes by the real time even while a test has replaced our clock.
    clocks = (RUNTIME.clock.wall, time.time) if rules.calendar else ()
    return Dated(rules, frozenset([clock() // DAY for clock in clocks]))


def rules_as_data(rules: Allowance, days: frozenset[float]) -> Any:
    calendar = rules.calendar
    return {
        "limits": _bounds(rules.limits),
        "marks": _bounds(rules.marks),
        "bounds": _entries(rules.bounds),
        "period": rules.period,
        "idle": rules.idle,
        "enforced": rules.enforced,
        "calendar": calendar is not None and [s for day in days for s in _spans(calendar, day)],
    }


def state_from(fields: dict[str, Any]) -> Ledger:
    fields |= {name: _amounts(fields[name]) for name in ("used", "alerted")}
    fields["credit"] = _from_limbs(fields.get("credit", 0))
    fields |= {name: list(map(_amounts, fields.get(name, ()))) for name in ("held", "bounds")}
    return Ledger(**fields)


@functools.lru_cache(256)
def _spans(calendar: Calendar, day: float) -> list[tuple[float, float]]:
    spans, start = [], (day - _DAYS_OF_SKEW) * DAY
    while start < (day + 1 + _DAYS_OF_SKEW) * DAY:
        spans.append((start, start := calendar.end_after(start)))
    return spans


def _to_limbs(amount: int) -> int | list[int]:
    if -LIMB < amount < LIMB:
        return amount
    rest, low = divmod(max(-_LARGEST, min(amount, _LARGEST)), LIMB)
    return [*divmod(rest, LIMB), low]


def _from_limbs(amount: int | list[int]) -> int:
    return amount if isinstance(amount, int) else (amount[0] * LIMB + amount[1]) * LIMB + amount[2]


def _amounts(amounts: list[Any]) -> list[int]:
    return list(map(_from_limbs, amounts))


def _bounds(amounts: tuple[int, ...]) -> list[Any]:
    return [amount != UNLIMITED and _to_limbs(amount) for amount in amounts]


def _entries(entries: Entries) -> Any:
    return [(resource, _to_limbs(amount)) for resource, amount in entries]


def _order(order: tuple[Any, ...]) -> Any:
    return _entries(order[0]), *order[1:]


def _notices(notices: list[Any]) -> list[Notice]:
    return [
        Notice(resource, _from_limbs(used), is_alert, *_amounts(rest))
        for resource, used, is_alert, *rest in notices
    ]


ARGUMENTS: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((Ledger.charge, Ledger.count, Ledger.cancel, Ledger.release), _order),
    Ledger.correct: lambda order: (_entries(order[0]), order[1], *map(_entries, order[2:])),
    Ledger.open: _entries,
    **dict.fromkeys((Ledger.adjust, Ledger.amend), lambda order: list(map(_to_limbs, order))),
}
REPLIES: dict[Any, Callable[[Any], Any]] = {
    Ledger.charge: lambda reply: Statement(reply[0], _notices(reply[1])),
    Ledger.correct: _notices,
    **dict.fromkeys((Ledger.read, Ledger.net), lambda reply: Amounts(*_amounts(reply))),
}
