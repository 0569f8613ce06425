"""The budget's state machine. Its operations span several ledgers, all or nothing.

A reservation is charged outright and corrected later, so that one whose holder dies stays spent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Final, NamedTuple, TypeAlias

from agentguard.algorithms.machine import FOREVER, Machine
from agentguard.core.usage import Amounts

RESOURCES: Final = Amounts._fields
UNLIMITED: Final = 1 << 120

Entries: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a resource's index and an amount other than 0."""


def entries_of(amounts: Sequence[int]) -> Entries:
    return tuple([entry for entry in enumerate(amounts) if entry[1]])


@dataclass(frozen=True, slots=True)
class Allowance:
    """The rules of one ledger."""

    limits: tuple[int, ...] = (UNLIMITED,) * len(RESOURCES)
    marks: tuple[int, ...] = (UNLIMITED,) * len(RESOURCES)
    """Reaching one raises an alert. None is above its limit."""
    period: float = 0.0
    """Above 0, the ledger starts afresh at every multiple of this since the epoch."""
    idle: float = 0.0
    """Above 0, a ledger with no period starts afresh after this long without a charge."""
    enforced: bool = True


class Notice(NamedTuple):
    """A limit that a charge would pass, or an alert mark that it has reached."""

    book: int
    resource: int
    used: int
    is_alert: bool


@dataclass(slots=True)
class Ledger(Machine):
    kind: ClassVar[str] = "budget"
    on_calendar: ClassVar[bool] = True

    used: list[int] = field(default_factory=lambda: [0] * len(RESOURCES))
    alerted: list[int] = field(default_factory=lambda: [-1] * len(RESOURCES))
    """The mark that each resource last raised an alert for."""
    since: float = 0.0
    ends: float = 0.0

    def read(self, now: float, rules: Allowance, _: None = None) -> Amounts:
        return Amounts(*self.used) if now < self.ends else Amounts()

    def reset(self, now: float, rules: Allowance, _: None = None) -> None:
        self.used = [0] * len(RESOURCES)
        self.alerted = [-1] * len(RESOURCES)
        self.since, self.ends = now, 0.0

    def begin(self, now: float, rules: Allowance) -> None:
        """Start a period, or the life of a ledger that has none."""
        self.reset(now, rules)
        if rules.period:
            self.ends = (now // rules.period + 1) * rules.period
        else:
            self.ends = now + rules.idle if rules.idle else FOREVER

    def keep_until(self, now: float, rules: Allowance) -> float:
        return self.ends


Books: TypeAlias = Sequence[tuple[Ledger, Allowance]]
Receipt: TypeAlias = tuple[float | None, Sequence[Notice]]
"""When the charge was made, or None if it was refused; and what there is to say about it."""


def charge(books: Books, now: float, _: None, order: tuple[Entries, bool]) -> Receipt:
    """Add the entries to every ledger, or to none. Only a final price raises alerts."""
    entries, is_final = order
    near_a_limit = False
    for ledger, rules in books:
        if now >= ledger.ends:
            ledger.begin(now, rules)
        elif rules.idle and not rules.period:
            ledger.ends = now + rules.idle
        used = ledger.used
        for resource, amount in entries:
            used[resource] = total = used[resource] + amount
            if total >= rules.marks[resource]:
                near_a_limit = True
    if not near_a_limit:
        return now, ()
    passed = [
        Notice(book, resource, ledger.used[resource] - amount, False)
        for book, (ledger, rules) in enumerate(books)
        for resource, amount in entries
        if ledger.used[resource] > rules.limits[resource]
    ]
    if refusals := [notice for notice in passed if books[notice.book][1].enforced]:
        for ledger, _rules in books:
            for resource, amount in entries:
                ledger.used[resource] -= amount
        return None, refusals
    return now, passed + (_alerts(books) if is_final else [])


def correct(books: Books, now: float, _: None, order: tuple[Entries, float]) -> list[Notice]:
    """Add the differences between a charge, made at the given time, and what was really used."""
    differences, charged_at = order
    for ledger, rules in books:
        if now >= ledger.ends:
            ledger.begin(now, rules)
        for resource, amount in differences:
            # A refund belongs to the period that was charged. Extra spend is never dropped.
            if amount > 0 or charged_at >= ledger.since:
                ledger.used[resource] = max(0, ledger.used[resource] + amount)
    return _alerts(books)


def _alerts(books: Books) -> list[Notice]:
    alerts = []
    for book, (ledger, rules) in enumerate(books):
        for resource, mark in enumerate(rules.marks):
            used = ledger.used[resource]
            if used >= mark and used and ledger.alerted[resource] != mark:
                ledger.alerted[resource] = mark
                alerts.append(Notice(book, resource, used, True))
    return alerts
