"""The budget's state machine.

A reservation is charged outright and corrected later, so that one whose holder dies stays spent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Final, NamedTuple, TypeAlias

from agentguard.algorithms.machine import FOREVER, Machine, Undoing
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

    resource: int
    used: int
    is_alert: bool


class Statement(NamedTuple):
    """What there is to say about a charge."""

    is_refused: bool
    notices: Sequence[Notice]


@dataclass(slots=True)
class Ledger(Machine):
    kind: ClassVar[str] = "budget"
    on_calendar: ClassVar[bool] = True

    used: list[int] = field(default_factory=([0] * len(RESOURCES)).copy)
    alerted: list[int] = field(default_factory=([-1] * len(RESOURCES)).copy)
    """The mark that each resource last raised an alert for."""
    since: float = 0.0
    ends: float = 0.0

    def charge(self, now: float, rules: Allowance, order: tuple[Entries, bool]) -> Statement | None:
        """Add the entries, unless that would pass a limit. Only a final price raises alerts."""
        entries, is_final = order
        if now >= self.ends:
            self._begin(now, rules)
        elif rules.idle and not rules.period:
            self.ends = now + rules.idle
        used, marks, is_near_a_limit = self.used, rules.marks, False
        for resource, amount in entries:
            used[resource] = total = used[resource] + amount
            if total >= marks[resource]:
                is_near_a_limit = True
        return self._review(rules, entries, is_final) if is_near_a_limit else None

    def count(self, now: float, rules: Allowance, order: tuple[Entries, bool]) -> None:
        """Like `charge` with no limits, but only if the ledger is being kept already."""
        if now < self.ends:
            self.charge(now, rules, order)

    def open(self, now: float, rules: Allowance, entries: Entries) -> None:
        """Begin to keep the ledger, with what `count` has left out so far."""
        if now >= self.ends:
            self.charge(now, rules, (entries, False))

    def correct(self, now: float, rules: Allowance, order: tuple[Entries, float]) -> list[Notice]:
        """Add the differences between a charge, made at the given time, and what was used."""
        differences, charged_at = order
        if now >= self.ends and any(amount > 0 for _, amount in differences):
            self._begin(now, rules)
        for resource, amount in differences:
            # A refund belongs to the period that was charged. Extra spend is never dropped.
            if amount > 0 or charged_at >= self.since:
                self.used[resource] = max(0, self.used[resource] + amount)
        return self._alerts(rules) if now < self.ends else []

    def cancel(self, now: float, rules: Allowance, order: tuple[Entries, float, list[int]]) -> None:
        """Take back a charge whose attempt did not run, and its alerts, which nobody has heard."""
        entries, charged_at, alerted = order
        if charged_at >= self.since:
            for resource, amount in entries:
                self.used[resource] = max(0, self.used[resource] - amount)
            for resource in alerted:
                self.alerted[resource] = -1

    def read(self, now: float, rules: Allowance, _: None = None) -> Amounts:
        return Amounts(*self.used) if now < self.ends else Amounts()

    def reset(self, now: float, rules: Allowance, _: None = None) -> None:
        self.used = [0] * len(RESOURCES)
        self.alerted = [-1] * len(RESOURCES)
        self.since, self.ends = now, 0.0

    def keep_until(self, now: float, rules: Allowance) -> float:
        return self.ends

    @staticmethod
    def refuses(reply: Statement) -> bool:
        return reply.is_refused

    @staticmethod
    def undoing(argument: tuple[Entries, bool], reply: Statement | None, at: float) -> Undoing:
        alerted = [notice.resource for notice in reply.notices if notice.is_alert] if reply else []
        return Ledger.cancel, (argument[0], at, alerted)

    def _begin(self, now: float, rules: Allowance) -> None:
        """Start a period, or the life of a ledger that has none."""
        if self.ends:
            self.reset(now, rules)
        self.since = now
        if rules.period:
            self.ends = (now // rules.period + 1) * rules.period
        else:
            self.ends = now + rules.idle if rules.idle else FOREVER

    def _review(self, rules: Allowance, entries: Entries, is_final: bool) -> Statement | None:
        passed = [
            Notice(resource, self.used[resource] - amount, False)
            for resource, amount in entries
            if self.used[resource] > rules.limits[resource]
        ]
        if passed and rules.enforced:
            for resource, amount in entries:
                self.used[resource] -= amount
            return Statement(True, passed)
        notices = passed + (self._alerts(rules) if is_final else [])
        return Statement(False, notices) if notices else None

    def _alerts(self, rules: Allowance) -> list[Notice]:
        alerts = []
        for resource, mark in enumerate(rules.marks):
            used = self.used[resource]
            if used >= mark and used and self.alerted[resource] != mark:
                self.alerted[resource] = mark
                alerts.append(Notice(resource, used, True))
        return alerts
