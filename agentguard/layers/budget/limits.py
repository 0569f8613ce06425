"""A budget's settings."""

import functools
from collections.abc import Hashable
from dataclasses import replace
from datetime import UTC, tzinfo
from decimal import Decimal
from typing import Any, Literal

from agentguard import kit
from agentguard.algorithms.calendars import UNITS, Calendar
from agentguard.algorithms.ledger import UNLIMITED, Allowance, Ledger
from agentguard.algorithms.machine import DAY
from agentguard.errors import ConfigurationError
from agentguard.kit import (
    RUNTIME,
    Amounts,
    Cell,
    Per,
    Remaining,
    Session,
    Share,
    StatefulLayer,
    Store,
    ToolCall,
    Usage,
    lost_sessions,
    settings,
)

SESSION_IDLE = 30 * DAY
"""A session's spend is forgotten after this long without a call."""

_MAX_WAIT = 60.0
_NO_LIMITS = Allowance(idle=SESSION_IDLE)


class Budget(StatefulLayer):
    """Raises `BudgetExceededError` instead of starting an attempt that would pass a limit.

    The budget is the limit; the price is the tool's `cost=`.

    Args:
        max_cost: In US dollars.
        max_cost_per_call: The most that one attempt may reserve, in US dollars.
        max_tool_calls: Attempts of tools.
        max_requests: Attempts of model calls.
        max_input_tokens: Tokens sent to models.
        max_output_tokens: Tokens that models write.
        max_total_tokens: Both together.
        period: Starts afresh with each calendar `"day"`, `"week"` (on Monday) or `"month"`, or in
            fixed UTC windows of this many seconds.
        timezone: That calendar's: an IANA name or a `tzinfo`.
        max_wait: The longest that a call waits for running calls' reservations, in seconds.
        alert_threshold: Emits `budget_alert`, once, at this share of a limit.
        name: Finds its spend by this name, also in other processes.
        store: Keeps its spend here rather than in the default store.
        per: `"all"`, `"tool"`, `"session"`, `"tenant"` or `key(call)`: who shares one total. By
            default all do, but a budget given to a session is that session's own.
    """

    machine = Ledger
    rules: Allowance
    _latest_own: tuple[object, Cell] | None = None

    @settings.checked
    def __init__(
        self,
        max_cost: float | Decimal | None = None,
        *,
        max_cost_per_call: float | Decimal | None = None,
        max_tool_calls: int | None = None,
        max_requests: int | None = None,
        max_input_tokens: int | None = None,
        max_output_tokens: int | None = None,
        max_total_tokens: int | None = None,
        period: settings.Duration | Literal["day", "week", "month"] | None = None,
        timezone: str | tzinfo = "UTC",
        max_wait: settings.Duration = _MAX_WAIT,
        alert_threshold: float = 0.8,
        name: str | None = None,
        store: Any = None,
        per: Per | None = None,
    ) -> None:
        counts = max_tool_calls, max_requests, max_input_tokens, max_output_tokens, max_total_tokens
        money = max_cost, max_cost_per_call
        given = per == "session", *money, period, timezone, max_wait, alert_threshold, *counts
        try:
            terms = _terms(*given)
        except TypeError:  # One cannot be hashed, and so is not a number either.
            terms = _terms.__wrapped__(*given)
        rules, self._own_rules, self.limits, self.limit_per_call, self.reach, self.max_wait = terms
        super().__init__(rules, name, store, per)
        if rules.period:
            self.key_suffix = f"/{rules.period:.15g}s"
        elif rules.calendar:  # Without its zone, so that a change of zone wipes no spend.
            self.key_suffix = f"/{rules.calendar.unit}"
        self.is_a_sessions_own = per is None or per == "session"
        """Whether, given to a session, it is for that session alone."""
        self.keeps_the_sessions_total = period is None and store is None
        if not self.is_a_sessions_own:
            with kit.LOCK:
                RUNTIME.shared_budgets.add(self)

    @property
    def usage(self) -> Usage:
        """What is spent or reserved in this period.

        Inside a session it is that session's or tenant's share, if that is the budget's scope.
        Outside, it is the sum of all shares, or for a session's own budget, its latest session's.
        """
        amounts = [cell.apply(Ledger.read) for cell in self.visible_cells()]
        return Usage.of(Amounts(*map(sum, zip(*amounts, strict=True))))

    @property
    def remaining(self) -> Remaining:
        """What is left of each limit in this period, after spend, reservations and credit.

        Raises:
            ConfigurationError: It has many shares, and neither `of()` nor a session says which.
        """
        return Remaining.of(self.rules.bounds, self._one_cell("remaining").apply(Ledger.net))

    def credit(self, cost: float | Decimal) -> None:
        """Raise `remaining` by this many dollars, until the period ends. `usage` stays as it is.

        Raises:
            ConfigurationError: As `remaining` does, or there is no `max_cost` to raise.
        """
        if self.limits.cost == UNLIMITED:
            raise ConfigurationError("a credit raises max_cost, and this Budget has none")
        self._adjust("credit()", 0, kit.to_picos("a credit", cost))

    def charge(self, cost: float | Decimal) -> None:
        """Count this many dollars that were spent elsewhere, even if that passes the limit.

        Raises:
            ConfigurationError: As `remaining` does.
        """
        self._adjust("charge()", kit.to_picos("a charge", cost), 0)

    def _adjust(self, action: str, spent: int, credit: int) -> None:
        for cell in self._with_twins([self._one_cell(action)]):
            cell.apply(Ledger.adjust, (spent, credit))
            kit.wake_first(cell.id)

    def reset(self) -> None:
        """Forget spend and credit: the current session's or tenant's share, or else all."""
        for cell in self._with_twins(self.visible_cells()):
            cell.apply(Ledger.reset)
            kit.wake_first(cell.id)

    def _with_twins(self, cells: list[Cell]) -> list[Cell]:
        """One that has no name, and that tools and sessions both have, keeps a total for each."""
        whole = self if self.share is None else self._whole
        if (
            not (vars(whole).get("_is_on_sessions") and whole.scopes)
            or self.name
            or self.per == "tool"
        ):
            return cells
        store = self.own_store or kit.default_store()
        keys = [self.stem(store, None, False) + cell.key.split(":", 2)[2] for cell in cells]
        return [*cells, *(store.cell(Ledger, key, self.rules) for key in keys)]

    def _one_cell(self, action: str) -> Cell:
        cells, current = self.visible_cells(), kit.current_session()
        is_known = (
            self.share is not None
            or self.per in (None, "all")
            or (self.per == "session" and (current or self._latest_own))
            or (self.per == "tenant" and current and current.tenant)
        )
        if not is_known or len(cells) != 1:
            whose = "key" if callable(self.per) else self.per or "tool"
            raise ConfigurationError(
                f"this Budget has a share for each {whose}; use budget.of({whose}=...).{action}"
            )
        return cells[0]

    @property
    def caps_cost(self) -> bool:
        """Whether it can hold only if prices are known."""
        return min(self.limits.cost, self.limit_per_call) != UNLIMITED

    @property
    def caps_output(self) -> bool:
        """Whether it can hold only if a model's output has a cap."""
        tokens = min(self.limits.output_tokens, self.limits.total_tokens)
        return self.caps_cost or tokens != UNLIMITED

    def cell_of_session(self, session: Session) -> Cell:
        """Return the ledger of a session that this budget was given to as its own.

        It does not depend on this object: a session is entered again with a new, equal budget.
        """
        self._require_whole()
        store = self._own_store and self.own_store
        cell = session_cell(session, self._own_rules, self.key_suffix, store)
        self._latest_own = RUNTIME.era, cell
        return cell

    async def shared_cells(self, call: ToolCall, session: Session) -> list[Cell]:
        """Return the ledgers of a budget that was given to a session, and that others share.

        Unnamed budgets of one scope and period are one total, whichever object stands for it. One
        that a tool has too also counts towards that tool's total.
        """
        self._is_on_sessions = True
        per, key = self.per, ""
        if callable(per):
            key, per = await kit.scope_key(call, per), None
        elif per == "tool":
            key, per = kit.key_part(call.tool_name), None
        cells = [self.cell(per, session, key=key, store=self.own_store or kit.default_store())]
        if self.name is None and self.per != "tool":
            cells += [self.cell(per, session, scope.tool, key=key) for scope in self.scopes[:1]]
        return cells

    def store(self, default: Store | None = None) -> Store:
        """One that no tool has, and that sessions share, is in the default store itself."""
        if self._scopes != () or self.is_a_sessions_own:
            return super().store(default)
        return self.own_store or default or kit.default_store()

    def cells_of(self, share: Share) -> list[Cell]:
        session = share.session
        is_given = isinstance(session, Session) and self in session.budgets
        if self.is_a_sessions_own and session is not None and (is_given or not self.scopes):
            # A named one that tools elsewhere have is found by its name, below.
            by_name = super().cells_of(share) if self.per and self.name and not is_given else []
            if by_name and by_name[0].key in by_name[0].store.keys(by_name[0].key):
                return by_name
            share.require("Budget", "session", {"tenant"})
            store = self.own_store
            return [session_cell(share.as_session(), self._own_rules, self.key_suffix, store)]
        if self.per == "tool" and not self.scopes:  # As sessions share it.
            share.require("Budget", "tool", set())
            by_session = self.cell(None, None, key=kit.key_part(share.tool or ""))
            if self.name is None or by_session.key in by_session.store.keys(by_session.key):
                return [by_session]
        return super().cells_of(share)

    def visible_cells(self) -> list[Cell]:
        if self.share is not None:
            return super().visible_cells()
        current = kit.current_session()
        for session in current.outwards() if current and self.is_a_sessions_own else ():
            if self in session.budgets:
                return [self.cell_of_session(session)]
        if self._latest_own and self._latest_own[0] is RUNTIME.era and not self.scopes:
            return [self._latest_own[1]]
        return super().visible_cells()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_latest_own": None}


def usage_of(session: Session) -> Usage:
    total = session_cell(session).apply(Ledger.read)
    return Usage.of(total if any(total) else free_calls_cell(session).apply(Ledger.read))


def session_cell(
    session: Session, rules: Allowance = _NO_LIMITS, suffix: str = "", store: Store | None = None
) -> Cell:
    """Return a session's ledger, which is kept whether or not the session has a budget."""
    key = f"{Ledger.kind}:{suffix}:session={session.key}"
    if session.id is None:
        return kit.memory_of(session).cell(Ledger, key, rules, pinned=True)
    return (store or kit.default_store()).cell(Ledger, key, rules)


def free_calls_cell(session: Session) -> Cell:
    """Return the count of a named session's free calls, which goes with the session object."""
    return kit.memory_of(session).cell(Ledger, "free calls", _NO_LIMITS, pinned=True)


@functools.lru_cache(maxsize=256, typed=True)
def _terms(
    is_per_session: bool,
    cost: Any,
    per_call: Any,
    period: Any,
    zone: Any,
    max_wait: Any,
    threshold: Any,
    *counts: Hashable,
) -> tuple[Allowance, Allowance, Amounts, int, int, float]:
    """Check a budget's figures. Programs make an equal budget for each request, so it is cached."""
    names = (f"max_{resource}" for resource in Amounts._fields[1:])
    limits = Amounts(_money("max_cost", cost), *map(_count, names, counts))
    limit_per_call = _money("max_cost_per_call", per_call)
    if min(limit_per_call, *limits) == UNLIMITED:
        raise ConfigurationError("a Budget needs a limit, such as max_cost=")
    threshold = settings.number("alert_threshold", threshold, at_most=1)
    share, whole = Decimal(repr(threshold)).as_integer_ratio()
    seconds, calendar = _period(period, zone)
    rules = Allowance(
        tuple(limits),
        tuple(n if n == UNLIMITED else -(-n * share // whole) for n in limits),
        period=seconds,
        calendar=calendar,
        idle=SESSION_IDLE if is_per_session else 0.0,
    )
    reach = (
        lost_sessions.LIMITS_COST * (min(limits.cost, limit_per_call) != UNLIMITED)
        | lost_sessions.LIMITS_TOOL_CALLS * (limits.tool_calls != UNLIMITED)
        | lost_sessions.LIMITS_MODEL_CALLS * (min(limits[2:]) != UNLIMITED)
    )
    max_wait = settings.seconds("max_wait", max_wait, zero=True)
    return rules, replace(rules, idle=SESSION_IDLE), limits, limit_per_call, reach, max_wait


def _period(period: Any, timezone: Any) -> tuple[float, Calendar | None]:
    zone = _zone(timezone)
    if not isinstance(period, str):
        if zone is not UTC:
            raise ConfigurationError('timezone= needs period="day", "week" or "month"')
        return 0.0 if period is None else settings.seconds("period", period), None
    if period not in UNITS:
        raise settings.invalid("period", '"day", "week", "month" or a duration', period)
    if period == "day" and zone is UTC:  # The same windows, so spend counted in them carries over.
        return DAY, None
    return 0.0, Calendar(period, zone)


def _zone(timezone: Any) -> tzinfo:
    if str(timezone) == "UTC":
        return UTC
    if isinstance(timezone, tzinfo):
        return timezone
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(timezone)
    except (LookupError, ValueError, TypeError, OSError):
        wanted = 'a tzinfo or an IANA name such as "Europe/Paris" (on Windows, install tzdata)'
        raise settings.invalid("timezone", wanted, timezone) from None


def _money(name: str, dollars: float | Decimal | None) -> int:
    return UNLIMITED if dollars is None else kit.to_picos(name, dollars)


def _count(name: str, value: Any) -> int:
    return UNLIMITED if value is None else settings.count(name, value, minimum=0)
