"""Works out which ledgers a call is charged to, and charges them all or none."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from agentguard.algorithms import ledger
from agentguard.algorithms.ledger import RESOURCES, Allowance, Entries, Ledger, Notice, Receipt
from agentguard.core.call import ToolCall
from agentguard.core.events import emit
from agentguard.core.session import Session, key_part
from agentguard.core.usage import Usage, to_dollars
from agentguard.errors import BudgetExceededError
from agentguard.layers.budget.limits import Budget, session_cell
from agentguard.stores.base import Cell
from agentguard.stores.placement import Placement, scope_key


class Account(NamedTuple):
    """A ledger, and what to say when it refuses."""

    cell: Cell
    scope: str
    budget: Budget | None = None
    session_key: str | None = None
    """The session that the budget was given to, if it was given to one."""


def usage_of(session: Session) -> Usage:
    return Usage.of(session_cell(session).apply(Ledger.read))


async def accounts_of(call: ToolCall, placements: Sequence[Placement]) -> list[Account]:
    """Return the accounts of the tool's budgets, and of every session around the call."""
    sessions = list(call.session.outwards()) if call.session else []
    accounts = []
    for placement in placements:
        budget = placement.layer
        assert isinstance(budget, Budget)
        cells = [await placement.find(call)]
        if budget.per == "session":
            cells += [budget.cell("session", outer, call.tool) for outer in sessions[1:]]
        if call.tool.observing:
            cells = [_with_rules(c, dataclasses.replace(c.rules, enforced=False)) for c in cells]
        accounts += [Account(cell, _scope_of(budget), budget) for cell in cells]
    for session in sessions:
        for budget in session.budgets:
            cell = await _cell_of_session_budget(call, session, budget)
            scope = "session" if budget.is_a_sessions_own else _scope_of(budget)
            accounts.append(Account(cell, scope, budget, session_key=session.key))
        accounts.append(Account(session_cell(session), "session"))
    return accounts


class Books:
    """The accounts of one call that can be charged in one atomic step."""

    def __init__(self, accounts: Sequence[Account]) -> None:
        self.accounts = accounts
        self.cell = accounts[0].cell.store.group([account.cell for account in accounts])

    async def charge(self, call: ToolCall, order: tuple[Entries, bool]) -> Receipt:
        def undo(receipt: Receipt) -> tuple[Any, Any] | None:
            return None if receipt[0] is None else (ledger.correct, (negated(order[0]), receipt[0]))

        return await self.cell.ask(call, ledger.charge, order, undo)

    async def correct(self, call: ToolCall, differences: Entries, charged_at: float) -> None:
        alerts = await self.cell.tell(call, ledger.correct, (differences, charged_at))
        self.act_on(call, alerts or ())

    def act_on(self, call: ToolCall, notices: Iterable[Notice], entries: Entries = ()) -> None:
        """Emit the alerts, and refuse the call if it would pass a limit."""
        for notice in notices:
            account = self.accounts[notice.book]
            rules, resource = account.cell.rules, RESOURCES[notice.resource]
            spent, limit = notice.used, rules.limits[notice.resource]
            if notice.is_alert:
                figures = _figures(resource, spent, limit)
                emit("budget_alert", call, logging.WARNING, **figures, scope=account.scope)
            else:
                refuse(call, account, resource, spent, limit, dict(entries)[notice.resource])


def books_of(accounts: Sequence[Account]) -> list[Books]:
    """Group the accounts by store, memory first, with each ledger charged only once."""
    distinct: dict[str, Account] = {}
    for account in accounts:
        known = distinct.get(account.cell.id)
        distinct[account.cell.id] = account if known is None else _merged(known, account)
    by_store: dict[str, list[Account]] = {}
    for account in distinct.values():
        store = account.cell.store
        by_store.setdefault(store.id if store.is_shared else "", []).append(account)
    return [Books(by_store[store_id]) for store_id in sorted(by_store)]


def refuse(
    call: ToolCall, account: Account, resource: str, spent: int, limit: int, needed: int
) -> None:
    figures = _figures(resource, spent, limit)
    used, allowed, asked = (_shown(resource, amount) for amount in (spent, limit, needed))
    name = account.budget.name if account.budget else None
    whose = f"the budget '{name}'" if name else _WHOSE.get(account.scope, "its budget")
    if resource == "cost_per_call":
        problem = f"may cost {asked}, and {whose} allows {allowed} a call"
    else:
        unit = "" if resource == "cost" else f" {resource.replace('_', ' ')}"
        problem = f"does not fit {whose}: {used} of {allowed}{unit} is used, and it needs {asked}"
    error = BudgetExceededError(
        f"'{call.tool_name}' {problem}",
        tool_name=call.tool_name,
        scope=account.scope,
        session_key=account.session_key,
        **figures,
    )
    if account.cell.rules.enforced:
        raise error
    call.refuse(error)


def negated(entries: Entries) -> Entries:
    return tuple([(resource, -amount) for resource, amount in entries])


_WHOSE = {"session": "the session's budget", "tenant": "the tenant's budget"}


async def _cell_of_session_budget(call: ToolCall, session: Session, budget: Budget) -> Cell:
    if budget.is_a_sessions_own:
        return budget.cell_of_session(session)
    if callable(budget.per):
        return budget.cell(None, None, key=await scope_key(call, budget.per))
    if budget.per == "tool":
        return budget.cell(None, None, key=key_part(call.tool_name))
    return budget.cell(budget.per, session)


def _merged(first: Account, second: Account) -> Account:
    """One ledger under two sets of limits obeys the tighter of each."""
    if second.budget is None or not second.cell.rules.enforced:
        return first
    if first.budget is None or not first.cell.rules.enforced:
        return second
    mine, theirs = first.cell.rules, second.cell.rules
    limits = tuple(map(min, mine.limits, theirs.limits))
    marks = tuple(map(min, mine.marks, theirs.marks))
    cell = _with_rules(first.cell, dataclasses.replace(mine, limits=limits, marks=marks))
    return first._replace(cell=cell, session_key=second.session_key or first.session_key)


def _with_rules(cell: Cell, rules: Allowance) -> Cell:
    return cell.store.cell(Ledger, cell.key, rules, pinned=cell.local is not None)


def _scope_of(budget: Budget) -> str:
    return "key" if callable(budget.per) else budget.per or "all"


def _figures(resource: str, spent: int, limit: int) -> dict[str, Any]:
    convert = to_dollars if resource.startswith("cost") else int
    return {"resource": resource, "spent": convert(spent), "limit": convert(limit)}


def _shown(resource: str, amount: int) -> str:
    return f"${to_dollars(amount):.10g}" if resource.startswith("cost") else str(amount)
