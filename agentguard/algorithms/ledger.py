"""The budget's state machine.

A reservation is charged outright and corrected later, so that one whose holder dies stays spent.
The ledger also notes how much of its total is such reservations, which a call may wait for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Final, NamedTuple, TypeAlias

from agentguard.algorithms.calendars import Calendar
from agentguard.algorithms.machine import FOREVER, Machine, Undoing
from agentguard.core.usage import Amounts

RESOURCES: Final = Amounts._fields
UNLIMITED: Final = 1 << 120
HOLD_WINDOW: Final = 600
"""A reservation counts as spent once the window after its own has ended. Its holder may be dead."""

_COST: Final = RESOURCES.index("cost")
_COUNTS: Final = RESOURCES.index("tool_calls"), RESOURCES.index("requests")
"""An attempt that runs never gives these back."""

Entries: TypeAlias = tuple[tuple[int, int], ...]
"""Pairs of a resource's index and an amount other than 0."""
Correction: TypeAlias = tuple[Entries, float] | tuple[Entries, float, Entries]
"""Differences, when the charge was made, and its entries if it was a reservation."""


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
    calendar: Calendar | None = None
    """In place of `period`, the ledger starts afresh with each day, week or month."""
    bounds: Entries = field(init=False, compare=False)
    """The limits other than `UNLIMITED`."""

    def __post_init__(self) -> None:
        bounds = tuple([entry for entry in enumerate(self.limits) if entry[1] != UNLIMITED])
        object.__setattr__(self, "bounds", bounds)


class Notice(NamedTuple):
    """A limit that a charge would pass, or an alert mark that it has reached."""

    resource: int
    used: int
    is_alert: bool
    reserved: int = 0
    """The part of `used` that running attempts may give back."""
    credit: int = 0
    """What has been added to the limit."""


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
    credit: int = 0
    """Raises the limit on cost until the ledger starts afresh."""
    held: list[list[int]] = field(default_factory=list)
    """The reservations within `used`. A row is a window's number, and then its amounts."""
    bounds: Entries = ()
    """The limits that were last applied, for display only."""

    def __post_init__(self) -> None:
        self.bounds = tuple([(resource, limit) for resource, limit in self.bounds])  # From JSON.

    def charge(self, now: float, rules: Allowance, order: tuple[Entries, bool]) -> Statement | None:
        """Add the entries, unless that would pass a limit.

        Only a final price raises alerts. Any other is a reservation, until `correct` or `release`.
        """
        entries, is_final = order
        if now >= self.ends:
            self._begin(now, rules)
        elif rules.idle and not rules.period and not rules.calendar:
            self.ends = now + rules.idle
        self.bounds = rules.bounds
        used, marks, is_near_a_limit = self.used, rules.marks, False
        for resource, amount in entries:
            used[resource] = total = used[resource] + amount
            if total >= marks[resource]:
                is_near_a_limit = True
        statement = self._review(now, rules, entries, is_final) if is_near_a_limit else None
        if not (is_final or (statement and statement.is_refused)):
            self._hold(now, entries)
        return statement

    def count(self, now: float, rules: Allowance, order: tuple[Entries, bool]) -> None:
        """Like `charge` with no limits, but only if the ledger is being kept already."""
        if now < self.ends:
            self.charge(now, rules, order)

    def open(self, now: float, rules: Allowance, entries: Entries) -> None:
        """Begin to keep the ledger, with what `count` has left out so far."""
        if now >= self.ends:
            self.charge(now, rules, (entries, False))
            self.held = []

    def release(
        self, now: float, rules: Allowance, order: tuple[Entries, float, list[int]]
    ) -> None:
        """Like `cancel`, for a reservation."""
        self._let_go(order[0], order[1])
        self.cancel(now, rules, order)

    def adjust(self, now: float, rules: Allowance, order: tuple[int, int]) -> None:
        """Add spend that was made elsewhere, and credit. No limit refuses either."""
        self.charge(now, rules, ((), True))
        self.amend(now, rules, order)

    def amend(self, now: float, rules: Allowance, order: tuple[int, int]) -> bool:
        """Like `adjust` for one who does not know the rules, and so cannot begin a period."""
        if now < self.ends:
            self.used[_COST] += order[0]
            self.credit += order[1]
        return now < self.ends

    def correct(self, now: float, rules: Allowance, order: Correction) -> list[Notice]:
        """Add the differences between a charge and what was used."""
        differences, charged_at = order[0], order[1]
        if len(order) == 3:
            self._let_go(order[2], charged_at)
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

    def net(self, now: float, rules: Allowance, _: None = None) -> Amounts:
        """Return what counts against the limits: what is used, less any credit."""
        used = self.read(now, rules)
        return used._replace(cost=used.cost - self.credit) if now < self.ends else used

    def reserved(self, now: float, resource: int) -> int:
        oldest = now // HOLD_WINDOW - 1
        return sum(row[resource + 1] for row in self.held if row[0] >= oldest)

    def reset(self, now: float, rules: Allowance, _: None = None) -> None:
        self.used = [0] * len(RESOURCES)
        self.alerted = [-1] * len(RESOURCES)
        self.since, self.ends = now, 0.0
        self.credit, self.held, self.bounds = 0, [], ()

    def keep_until(self, now: float, rules: Allowance) -> float:
        return self.ends

    @staticmethod
    def refuses(reply: Statement) -> bool:
        return reply.is_refused

    @staticmethod
    def undoing(argument: tuple[Entries, bool], reply: Statement | None, at: float) -> Undoing:
        alerted = [notice.resource for notice in reply.notices if notice.is_alert] if reply else []
        return Ledger.cancel if argument[1] else Ledger.release, (argument[0], at, alerted)

    def _begin(self, now: float, rules: Allowance) -> None:
        """Start a period, or the life of a ledger that has none."""
        if self.ends:
            self.reset(now, rules)
        self.since = now
        self.bounds = rules.bounds
        if rules.calendar:
            self.ends = rules.calendar.end_after(now)
        elif rules.period:
            self.ends = (now // rules.period + 1) * rules.period
        else:
            self.ends = now + rules.idle if rules.idle else FOREVER

    def _hold(self, now: float, entries: Entries) -> None:
        window = int(now // HOLD_WINDOW)
        if not self.held or self.held[-1][0] != window:
            self.held = [row for row in self.held if row[0] >= window - 1]
            self.held.append([window] + [0] * len(RESOURCES))
        row = self.held[-1]
        for resource, amount in entries:
            if resource not in _COUNTS:
                row[resource + 1] += amount

    def _let_go(self, entries: Entries, charged_at: float) -> None:
        window = charged_at // HOLD_WINDOW
        for row in self.held if charged_at >= self.since else ():
            if row[0] == window:
                for resource, amount in entries:
                    row[resource + 1] = max(0, row[resource + 1] - amount)
                return

    def _credit_for(self, resource: int) -> int:
        return self.credit if resource == _COST else 0

    def _review(
        self, now: float, rules: Allowance, entries: Entries, is_final: bool
    ) -> Statement | None:
        passed = []
        for resource, amount in entries:
            total, credit = self.used[resource], self._credit_for(resource)
            if total > rules.limits[resource] + credit:
                reserved = self.reserved(now, resource)
                passed.append(Notice(resource, total - amount, False, reserved, credit))
        if passed and rules.enforced:
            for resource, amount in entries:
                self.used[resource] -= amount
            return Statement(True, passed)
        notices = passed + (self._alerts(rules) if is_final else [])
        return Statement(False, notices) if notices else None

    def _alerts(self, rules: Allowance) -> list[Notice]:
        alerts = []
        for resource, mark in enumerate(rules.marks):
            used, credit = self.used[resource], self._credit_for(resource)
            if used >= mark + credit and used and self.alerted[resource] != mark + credit:
                self.alerted[resource] = mark + credit
                alerts.append(Notice(resource, used, True, 0, credit))
        return alerts
