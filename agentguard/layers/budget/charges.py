"""What one attempt asks of one ledger, and what is said when it does not fit."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from agentguard import kit
from agentguard.algorithms.ledger import RESOURCES, Entries, Ledger, Notice, entries_of
from agentguard.errors import BudgetExceededError, ConfigurationError
from agentguard.kit import Cell, Permit, Request, Step, Tool
from agentguard.layers.budget.limits import Budget

_WHOSE = {"session": "the session's budget", "tenant": "the tenant's budget"}


class Charge(Request):
    """Reserves an attempt's price outright, and corrects it if the attempt came to another.

    Attributes:
        budgets: Those that limit the ledger. There are none if it only keeps count.
        scope: Whose ledger it is, for messages.
        session_key: The session that a budget was given to, if one was.
    """

    def __init__(
        self,
        cell: Cell,
        tool: Tool,
        order: tuple[Entries, bool] | None,
        budget: Budget | None,
        scope: str,
        session_key: str | None,
    ) -> None:
        self.cell = cell
        self.operation = Ledger.charge
        self.argument = order
        self.is_binding = True
        self.budgets: tuple[Budget, ...] = () if budget is None else (budget,)
        self.scope = scope
        self.session_key = session_key
        fixed = tool.price.fixed
        if fixed is None or (budget is not None and fixed.amounts.cost > budget.limit_per_call):
            self.varies = True

    def merged(self, other: "Charge") -> "Charge":
        """One ledger under two sets of limits obeys the tighter of each."""
        mine, theirs = self.cell.rules, other.cell.rules
        if not (other.budgets and theirs.enforced):
            return other if self.operation is Ledger.count else self
        if not (self.budgets and mine.enforced):
            return other
        limits = tuple(map(min, mine.limits, theirs.limits))
        self.limit_by(replace(mine, limits=limits, marks=tuple(map(min, mine.marks, theirs.marks))))
        self.budgets += other.budgets
        self.varies = self.varies or other.varies
        self.session_key = other.session_key or self.session_key
        return self

    def limit_by(self, rules: Any) -> None:
        self.cell = self.cell.with_rules(rules)
        self.is_binding = rules.enforced

    def prepare(self, permit: Permit) -> tuple[Entries, bool]:
        bill, call = permit.attempt.bill, permit.call
        quote = bill.quote if bill else call.tool.price.fixed
        assert quote is not None
        price = quote.amounts.cost
        for budget in self.budgets:
            if quote.unbounded and budget.caps_output and self.is_binding:
                raise ConfigurationError(quote.unbounded)
            if price > budget.limit_per_call:
                limit = budget.limit_per_call
                permit.objection = self._error(permit, "cost_per_call", price, limit, price)
        return entries_of(quote.amounts), bill is None

    def refusal(self, permit: Permit) -> BudgetExceededError:
        return self._over_limit(permit, permit.reply.notices[0])

    def granted(self, permit: Permit) -> None:
        self._report(permit, permit.reply.notices)

    def release(self, permit: Permit, error: BaseException | None) -> Step | None:
        attempt, reserved = permit.attempt, permit.argument[0]
        if not attempt.started:
            return Step(self.cell, Ledger.cancel, (reserved, permit.at, []))
        if attempt.bill is None:
            return None  # A fixed price needs no settling.
        pairs = zip(attempt.bill.used, attempt.bill.quote.amounts, strict=True)
        differences = entries_of([used - held for used, held in pairs])
        return Step(self.cell, Ledger.correct, (differences, permit.at))

    def released(self, permit: Permit, reply: list[Notice] | None) -> None:
        self._report(permit, reply or ())

    def _report(self, permit: Permit, notices: Iterable[Notice]) -> None:
        for notice in notices:
            if notice.is_alert:
                limit = self.cell.rules.limits[notice.resource]
                figures = _figures(RESOURCES[notice.resource], notice.used, limit)
                kit.emit("budget_alert", permit.call, logging.WARNING, **figures, scope=self.scope)
            else:
                permit.call.refuse(self._over_limit(permit, notice))

    def _over_limit(self, permit: Permit, notice: Notice) -> BudgetExceededError:
        index = notice.resource
        limit, needed = self.cell.rules.limits[index], dict(permit.argument[0])[index]
        return self._error(permit, RESOURCES[index], notice.used, limit, needed)

    def _error(
        self, permit: Permit, resource: str, spent: int, limit: int, needed: int
    ) -> BudgetExceededError:
        used, allowed, asked = (_shown(resource, amount) for amount in (spent, limit, needed))
        name, tool_name = self.budgets[0].name, permit.call.tool_name
        whose = f"the budget '{name}'" if name else _WHOSE.get(self.scope, "its budget")
        if resource == "cost_per_call":
            problem = f"may cost {asked}, and {whose} allows {allowed} a call"
        else:
            unit = "" if resource == "cost" else f" {resource.replace('_', ' ')}"
            problem = (
                f"does not fit {whose}: {used} of {allowed}{unit} is used, and it needs {asked}"
            )
        return BudgetExceededError(
            f"'{tool_name}' {problem}",
            tool_name=tool_name,
            scope=self.scope,
            session_key=self.session_key,
            **_figures(resource, spent, limit),
        )


def _figures(resource: str, spent: int, limit: int) -> dict[str, Any]:
    convert = kit.to_dollars if resource.startswith("cost") else int
    return {"resource": resource, "spent": convert(spent), "limit": convert(limit)}


def _shown(resource: str, amount: int) -> str:
    return f"${kit.to_dollars(amount):.10g}" if resource.startswith("cost") else str(amount)
