"""Reserves each attempt's price before it runs, and settles it once on every exit."""

from collections.abc import Sequence
from typing import Any

from agentguard.algorithms.ledger import UNLIMITED, Entries, charge, entries_of
from agentguard.core.call import WAITING, ToolCall
from agentguard.core.layer import Handler
from agentguard.core.pricing import FREE, Quote
from agentguard.core.tool import Tool
from agentguard.core.unfinished import run_then
from agentguard.errors import ConfigurationError
from agentguard.layers.budget.accounts import Account, accounts_of, books_of, negated, refuse
from agentguard.layers.budget.limits import Budget
from agentguard.stores.registry import STORES


class _Plan:
    """Where a tool's calls are charged. It is reused for as long as that stays the same."""

    def __init__(self, accounts: Sequence[Account], version: int) -> None:
        self.version = version
        self.accounts = [account for account in accounts if account.budget is not None]
        self.books = books_of(accounts)
        budgets = [account.budget for account in accounts if account.budget is not None]
        self.limit_per_call = min((budget.limit_per_call for budget in budgets), default=UNLIMITED)
        self.is_reusable = not any(callable(budget.per) for budget in budgets)

    def reserve_at_once(
        self, call: ToolCall, cost: int, order: tuple[Entries, bool]
    ) -> list[float] | None:
        """Like `reserve`, for ledgers that are all in memory. Otherwise it returns None."""
        if len(self.books) != 1 or cost > self.limit_per_call:
            return None
        receipt = self.books[0].cell.at_once(charge, order)
        if receipt is None:
            return None
        moment, notices = receipt
        if notices:
            self.books[0].act_on(call, notices, order[0])
        return None if moment is None else [moment]

    async def reserve(
        self, call: ToolCall, quote: Quote, order: tuple[Entries, bool]
    ) -> list[float]:
        """Charge every store or none. Return when each was charged."""
        self._check_size(call, quote)
        charged_at: list[float] = []
        try:
            for books in self.books:
                moment, notices = await books.charge(call, order)
                if moment is not None:
                    charged_at.append(moment)
                books.act_on(call, notices, order[0])
        except BaseException:
            await self.correct(call, negated(order[0]), charged_at)
            raise
        return charged_at

    async def correct(self, call: ToolCall, differences: Entries, charged_at: list[float]) -> None:
        for books, moment in zip(self.books, charged_at, strict=False):
            await books.correct(call, differences, moment)

    def _check_size(self, call: ToolCall, quote: Quote) -> None:
        for account in self.accounts:
            assert account.budget is not None
            if quote.unbounded and account.budget.caps_output and account.cell.rules.enforced:
                raise ConfigurationError(quote.unbounded)
            if (price := quote.amounts.cost) > (limit := account.budget.limit_per_call):
                refuse(call, account, "cost_per_call", price, limit, price)


class Spending:
    """Charges one tool's attempts to its own budgets and to those of the sessions around it."""

    def __init__(self, budgets: Sequence[Budget], tool: Tool) -> None:
        for budget in budgets:
            _require_price(budget, tool)
        self._placements = [budget.place(tool) for budget in budgets]
        self._outside_sessions: dict[Any, Any] = {}

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        if tool.price.fixed is None:
            return lambda call: self._run_with_bill(call, inner)
        quote = tool.price.fixed
        cost, order = quote.amounts.cost, (entries_of(quote.amounts), True)
        outside_sessions, tally = self._outside_sessions, tool.tally

        # A fixed price needs no settling, so a call that runs makes one write, not two.
        async def run(call: ToolCall) -> Any:
            plan = (outside_sessions if call.session is None else call.session.state).get(self)
            if plan is None or plan.version != STORES.version:
                plan = await self._make_plan(call)
            charged_at = plan.reserve_at_once(call, cost, order)
            if charged_at is None:
                charged_at = await plan.reserve(call, quote, order)
            try:
                return await inner(call)
            finally:
                if call.stage == WAITING:
                    await plan.correct(call, negated(order[0]), charged_at)
                elif cost:
                    call.cost += cost
                    tally.cost += cost

        return run

    async def _run_with_bill(self, call: ToolCall, inner: Handler) -> Any:
        plan = self._plans_of(call).get(self)
        if plan is None or plan.version != STORES.version:
            plan = await self._make_plan(call)
        bill = await call.tool.price.open_bill(call)
        reserved = bill.quote.amounts
        charged_at = await plan.reserve(call, bill.quote, (entries_of(reserved), False))
        _count_cost(call, reserved.cost)

        async def settle(value: Any, error: BaseException | None) -> None:
            used = await bill.settle(value, error)
            _count_cost(call, used.cost - reserved.cost)
            differences = [actual - held for actual, held in zip(used, reserved, strict=True)]
            await plan.correct(call, entries_of(differences), charged_at)

        return await run_then(call, inner, settle)

    async def _make_plan(self, call: ToolCall) -> _Plan:
        version = STORES.version
        plan = _Plan(await accounts_of(call, self._placements), version)
        if plan.is_reusable:
            self._plans_of(call)[self] = plan
        return plan

    def _plans_of(self, call: ToolCall) -> dict[Any, Any]:
        return self._outside_sessions if call.session is None else call.session.state


def _count_cost(call: ToolCall, picos: int) -> None:
    call.cost += picos
    call.tool.tally.cost += picos


def _require_price(budget: Budget, tool: Tool) -> None:
    """A limit that the tool's own budget could never reach is a mistake, not a free pass."""
    if budget in tool.policy_layers:
        return
    if tool.price is FREE and budget.caps_cost:
        raise ConfigurationError(
            f"'{tool.name}' has a budget that limits cost, but no price; add cost=, which may be 0"
        )
    counts_nothing = not budget.caps_cost and budget.limits.tool_calls == UNLIMITED
    if counts_nothing and not tool.price.is_model_call:
        raise ConfigurationError(
            f"the budget of '{tool.name}' limits only requests or tokens, which it cannot count "
            "without cost=LLMCost()"
        )
