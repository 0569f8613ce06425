"""What one attempt asks of one ledger, and what is said when it does not fit."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from agentguard import kit
from agentguard.algorithms.ledger import RESOURCES, Entries, Ledger, Notice, entries_of
from agentguard.errors import BudgetExceededError, ConfigurationError
from agentguard.kit import Cell, Permit, Request, Step, Tool
from agentguard.layers.budget import waiting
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
        if cell.rules.calendar and cell.store.is_shared:  # What is sent depends on the date.
            self.varies = True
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
        for budget in self.budgets:
            if quote.unbounded and budget.caps_output and self.is_binding:
                raise ConfigurationError(quote.unbounded)
            price, limit = quote.amounts.cost, budget.limit_per_call
            if price > limit and self.is_binding and _shrink(bill, 0, limit):
                quote = bill.quote
            elif price > limit:
                permit.objection = self._too_dear(permit, price, limit)
        if bill:
            bill.charges.append(permit)
            if self.budgets:
                waiting.note_owner(bill)
        return entries_of(quote.amounts), not (bill and call.tool.price.may_give_back)

    def refusal(self, permit: Permit) -> BudgetExceededError:
        notices = permit.reply.notices
        past_hope = (notice for notice in notices if waiting.shortfall(permit, notice) > 0)
        return self._over_limit(permit, next(past_hope, notices[0]))

    async def wait(self, permit: Permit) -> None:
        if permit.reply is None:  # It was not asked, being behind in line.
            if not await waiting.wait_for_room(permit, (), self._max_wait):
                permit.leave_line()
                permit.gives_up_at = 0.0
            return
        notices, bill = permit.reply.notices, permit.attempt.bill
        for notice in notices:
            if (excess := waiting.shortfall(permit, notice)) > 0:
                room = dict(permit.argument[0])[notice.resource] - excess
                if _shrink(bill, notice.resource, room):
                    return
                raise self.refusal(permit)
        if not await waiting.wait_for_room(permit, notices, self._max_wait):
            raise self.refusal(permit)

    @property
    def _max_wait(self) -> float:
        return min(budget.max_wait for budget in self.budgets)

    def granted(self, permit: Permit) -> None:
        self._report(permit, permit.reply.notices)

    def release(self, permit: Permit, error: BaseException | None) -> Step | None:
        attempt, (reserved, is_final) = permit.attempt, permit.argument
        if attempt.bill is not None:
            attempt.bill.charges.remove(permit)
        if not attempt.started:
            undo = Ledger.cancel if is_final else Ledger.release
            return Step(self.cell, undo, (reserved, permit.at, []))
        if attempt.bill is None:
            return None  # A fixed price needs no settling.
        pairs = zip(attempt.bill.used, attempt.bill.quote.amounts, strict=True)
        differences = entries_of([used - held for used, held in pairs])
        return Step(
            self.cell, Ledger.correct, (differences, permit.at, () if is_final else reserved)
        )

    def released(self, permit: Permit, reply: list[Notice] | None) -> None:
        kit.wake_first(self.cell.id)
        self._report(permit, reply or ())

    def _report(self, permit: Permit, notices: Iterable[Notice]) -> None:
        for notice in notices:
            if notice.is_alert:
                limit = self.cell.rules.limits[notice.resource] + notice.credit
                figures = _figures(RESOURCES[notice.resource], spent=notice.used, limit=limit)
                kit.emit("budget_alert", permit.call, logging.WARNING, **figures, scope=self.scope)
            else:
                permit.call.refuse(self._over_limit(permit, notice))

    def _over_limit(self, permit: Permit, notice: Notice) -> BudgetExceededError:
        resource, needed = RESOURCES[notice.resource], dict(permit.argument[0])[notice.resource]
        limit = self.cell.rules.limits[notice.resource] + notice.credit
        spent, reserved = notice.used - notice.reserved, notice.reserved
        unit = "" if resource == "cost" else f" {resource.replace('_', ' ')}"
        state = f"spent, running calls have reserved {_shown(resource, reserved)}"
        problem = (
            f"does not fit {self._whose}: {_shown(resource, spent)} of {_shown(resource, limit)}"
            f"{unit} is {state if reserved else 'used'}, and it needs {_shown(resource, needed)}"
        )
        figures = _figures(resource, spent=spent, reserved=reserved, limit=limit)
        return self._error(permit, problem, is_spent=spent + needed > limit, **figures)

    def _too_dear(self, permit: Permit, price: int, limit: int) -> BudgetExceededError:
        asked, allowed = _shown("cost", price), _shown("cost", limit)
        problem = f"may cost {asked}, and {self._whose} allows {allowed} a call"
        return self._error(permit, problem, **_figures("cost_per_call", spent=price, limit=limit))

    @property
    def _whose(self) -> str:
        name = self.budgets[0].name
        return f"the budget '{name}'" if name else _WHOSE.get(self.scope, "its budget")

    def _error(self, permit: Permit, problem: str, **figures: Any) -> BudgetExceededError:
        tool_name = permit.call.tool_name
        return BudgetExceededError(
            f"'{tool_name}' {problem}",
            tool_name=tool_name,
            scope=self.scope,
            session_key=self.session_key,
            **figures,
        )


def _shrink(bill: Any, resource: int, room: int) -> bool:
    """Have the attempt ask every ledger for less, if its price can be made to fit `room`."""
    smaller = bill and bill.quote.shrink and bill.quote.shrink(resource, room)
    if smaller:
        bill.quote, bill.used = smaller, smaller.amounts
        for permit in bill.charges:
            permit.argument = entries_of(smaller.amounts), permit.argument[1]
    return bool(smaller)


def _figures(resource: str, **amounts: int) -> dict[str, Any]:
    convert = kit.to_dollars if resource.startswith("cost") else int
    return {"resource": resource} | {name: convert(amount) for name, amount in amounts.items()}


def _shown(resource: str, amount: int) -> str:
    return f"${kit.to_dollars(amount):.10g}" if resource.startswith("cost") else str(amount)
