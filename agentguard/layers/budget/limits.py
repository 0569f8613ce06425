"""A budget's settings."""

from decimal import Decimal
from typing import Any

from agentguard._support.entries import current_session
from agentguard.algorithms.ledger import UNLIMITED, Allowance, Ledger
from agentguard.algorithms.machine import DAY
from agentguard.core import settings
from agentguard.core.lost_sessions import LIMITS_COST, LIMITS_MODEL_CALLS, LIMITS_TOOL_CALLS
from agentguard.core.session import Session
from agentguard.core.settings import Duration
from agentguard.core.usage import Amounts, Usage, to_picos
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Cell
from agentguard.stores.placement import Per, StatefulLayer, anonymous_store
from agentguard.stores.registry import STORES

SESSION_IDLE = 30 * DAY
"""A session's spend is forgotten after this long without a call."""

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
        period: Starts afresh in fixed UTC windows of this many seconds.
        alert_threshold: Emits `budget_alert`, once, at this share of a limit.
        name: Finds its spend by this name, also in other processes.
        store: Keeps its spend here rather than in the default store.
        per: `"all"`, `"tool"`, `"session"`, `"tenant"` or `key(call)`: who shares one total. By
            default all do, but a budget given to a session is that session's own.
    """

    machine = Ledger
    rules: Allowance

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
        period: Duration | None = None,
        alert_threshold: float = 0.8,
        name: str | None = None,
        store: Any = None,
        per: Per | None = None,
    ) -> None:
        self.limits = Amounts(
            _money("max_cost", max_cost),
            _count("max_tool_calls", max_tool_calls),
            _count("max_requests", max_requests),
            _count("max_input_tokens", max_input_tokens),
            _count("max_output_tokens", max_output_tokens),
            _count("max_total_tokens", max_total_tokens),
        )
        self.limit_per_call = _money("max_cost_per_call", max_cost_per_call)
        if min(self.limit_per_call, *self.limits) == UNLIMITED:
            raise ConfigurationError("a Budget needs a limit, such as max_cost=")
        threshold = settings.number("alert_threshold", alert_threshold, at_most=1)
        share, whole = Decimal(repr(threshold)).as_integer_ratio()
        rules = Allowance(
            tuple(self.limits),
            tuple(n if n == UNLIMITED else -(-n * share // whole) for n in self.limits),
            period=0.0 if period is None else settings.seconds("period", period),
            idle=SESSION_IDLE if per == "session" else 0.0,
        )
        super().__init__(rules, name, store, per)
        self.key_suffix = f"/{rules.period:.15g}s" if rules.period else ""
        self._latest_own: Cell | None = None
        self.reach = (
            LIMITS_COST * self.caps_cost
            | LIMITS_TOOL_CALLS * (self.limits.tool_calls != UNLIMITED)
            | LIMITS_MODEL_CALLS * (min(self.limits[2:]) != UNLIMITED)
        )

    @property
    def usage(self) -> Usage:
        """What is spent or reserved in this period.

        Inside a session it is that session's or tenant's share, if that is the budget's scope.
        Outside, it is the sum of all shares, or for a session's own budget, its latest session's.
        """
        amounts = [cell.apply(Ledger.read) for cell in self.visible_cells()]
        return Usage.of(Amounts(*map(sum, zip(*amounts, strict=True))))

    @property
    def caps_cost(self) -> bool:
        """Whether it can hold only if prices are known."""
        return min(self.limits.cost, self.limit_per_call) != UNLIMITED

    @property
    def caps_output(self) -> bool:
        """Whether it can hold only if a model's output has a cap."""
        tokens = min(self.limits.output_tokens, self.limits.total_tokens)
        return self.caps_cost or tokens != UNLIMITED

    @property
    def is_a_sessions_own(self) -> bool:
        """Whether, given to a session, it is for that session alone."""
        return self.per in (None, "session")

    def cell_of_session(self, session: Session) -> Cell:
        """Return the ledger of a session that this budget was given to as its own.

        It does not depend on this object: a session is entered again with a new, equal budget.
        """
        rules = self.rules
        own = Allowance(rules.limits, rules.marks, rules.period, SESSION_IDLE)
        self._latest_own = session_cell(session, own, self.key_suffix, self._store)
        return self._latest_own

    def visible_cells(self) -> list[Cell]:
        current = current_session()
        if self.is_a_sessions_own:
            for session in current.outwards() if current else ():
                if self in session.budgets:
                    return [self.cell_of_session(session)]
        if self._latest_own is not None and not self.placements:
            return [self._latest_own]
        return super().visible_cells()

    def forget(self) -> None:
        super().forget()
        self._latest_own = None


def session_cell(
    session: Session, rules: Allowance = _NO_LIMITS, suffix: str = "", store: Any = None
) -> Cell:
    """Return a session's ledger, which is kept whether or not the session has a budget."""
    key = f"{Ledger.kind}:{suffix}:session={session.key}"
    if session.id is None:
        return anonymous_store(session).cell(Ledger, key, rules, pinned=True)
    return (store or STORES.default()).cell(Ledger, key, rules)


def _money(name: str, dollars: float | Decimal | None) -> int:
    return UNLIMITED if dollars is None else to_picos(name, dollars)


def _count(name: str, value: int | None) -> int:
    return UNLIMITED if value is None else settings.count(name, value, minimum=0)
