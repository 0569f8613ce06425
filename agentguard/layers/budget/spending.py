"""Works out which ledgers a call is charged to."""

from collections.abc import Sequence
from dataclasses import replace

from agentguard.algorithms.ledger import UNLIMITED, Ledger, entries_of
from agentguard.errors import ConfigurationError
from agentguard.kit import Cell, Request, Requester, Session, Tool, ToolCall
from agentguard.layers.budget.charges import Charge
from agentguard.layers.budget.limits import Budget, free_calls_cell, session_cell


class Spending(Requester):
    """Charges one tool's attempts to its own budgets and to those of the sessions around it."""

    varies_by_session = True

    def __init__(self, budgets: Sequence[Budget], tool: Tool) -> None:
        for budget in budgets:
            _require_price(budget, tool)
        self._scopes = [(budget, budget.scope(tool)) for budget in budgets]
        self._tool = tool
        self._is_free = tool.price.is_free
        self._order = tool.price.fixed and (entries_of(tool.price.fixed.amounts), True)
        self.varies_by_call = any(callable(budget.per) for budget in budgets)

    async def requests(self, call: ToolCall) -> Sequence[Request]:
        charges = await self._of_the_tool(call) if self._scopes else []
        session = call.session
        while session is not None:
            is_counted = False
            for budget in session.budgets:
                if budget.is_a_sessions_own:
                    cell = budget.cell_of_session(session)
                    charges.append(self._charge(cell, budget, session))
                    is_counted = is_counted or budget.keeps_the_sessions_total
                else:
                    cells = await budget.shared_cells(call, session)
                    charges += [self._charge(cell, budget, session) for cell in cells]
            if not is_counted:
                charges += await self._keeping_count(call, session)
            session = session.parent
        return charges if len(charges) < 2 else _each_ledger_once(charges)

    def is_settled_for(self, call: ToolCall) -> bool:
        session = call.session
        while session is not None:
            for budget in session.budgets:
                if callable(budget.per):
                    return False
            session = session.parent
        return not self.varies_by_call

    async def _of_the_tool(self, call: ToolCall) -> list[Charge]:
        charges = []
        for budget, scope in self._scopes:
            cells = [await scope.cell(call)]
            if budget.per == "session" and call.session is not None:
                _, *outer = call.session.outwards()
                cells += [budget.cell("session", session, call.tool) for session in outer]
            charges += [self._charge(cell, budget) for cell in cells]
        for charge in charges if call.tool.observing else ():
            charge.limit_by(replace(charge.cell.rules, enforced=False))
        return charges

    async def _keeping_count(self, call: ToolCall, session: Session) -> list[Charge]:
        """A named session with no budget leaves nothing in the store until it spends something."""
        total = self._charge(session_cell(session), None, session)
        if session.id is None or session.budgets:
            return [total]
        if self._is_free:
            total.operation = Ledger.count
            return [total, self._charge(free_calls_cell(session), None, session)]
        if so_far := entries_of(free_calls_cell(session).apply(Ledger.read)):
            await total.cell.ask(call, Ledger.open, so_far)
        return [total]

    def _charge(self, cell: Cell, budget: Budget | None, session: Session | None = None) -> Charge:
        if budget is None or (session is not None and budget.is_a_sessions_own):
            scope = "session"
        else:
            scope = "key" if callable(budget.per) else budget.per or "all"
        return Charge(
            cell, self._tool, self._order, budget, scope, session.key if session else None
        )


def _each_ledger_once(charges: list[Charge]) -> list[Charge]:
    distinct: dict[str, Charge] = {}
    for charge in charges:
        known = distinct.get(cell_id := charge.cell.id)
        distinct[cell_id] = charge if known is None else known.merged(charge)
    return list(distinct.values())


def _require_price(budget: Budget, tool: Tool) -> None:
    """A limit that the tool's own budget could never reach is a mistake, not a free pass."""
    if tool.inherits(budget):
        return
    if tool.options.get("cost") is None and budget.caps_cost:
        raise ConfigurationError(
            f"'{tool.name}' has a budget that limits cost, but no price; add cost=, which may be 0"
        )
    counts_nothing = not budget.caps_cost and budget.limits.tool_calls == UNLIMITED
    if counts_nothing and not tool.price.is_model_call:
        raise ConfigurationError(
            f"the budget of '{tool.name}' limits only requests or tokens, which it cannot count "
            "without cost=LLMCost()"
        )
