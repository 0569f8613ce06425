"""Running totals and live state, for a health endpoint."""

from collections.abc import Callable
from typing import Any

from agentguard._support.locking import LOCK
from agentguard.algorithms.circuit import Circuit
from agentguard.algorithms.ledger import RESOURCES, UNLIMITED, Ledger
from agentguard.core.runtime import RUNTIME, Tally
from agentguard.core.tool import Tool
from agentguard.core.usage import to_dollars
from agentguard.errors import StoreUnavailableError
from agentguard.kit import StatefulLayer
from agentguard.layers.budget import Budget
from agentguard.layers.circuit_breaker import CircuitState
from agentguard.stores.base import Cell
from agentguard.stores.opening import expected_store

UNKNOWN = "unknown"
MAX_SHARES = 1000
"""The most states of one scoped layer that are read, each perhaps a round trip to a store."""

_WORST_LAST = [CircuitState.CLOSED, UNKNOWN, CircuitState.HALF_OPEN, CircuitState.OPEN]


def stats() -> dict[str, Any]:
    """Return what the guards have done in this process, and how they stand now, as JSON data.

    `"tools"` maps each tool's name to its `calls`, `failures`, `refusals` by code, `retries`,
    `cost` in dollars, `circuit` and `budgets`. `"budgets"` lists those that several sessions
    share. Circuits and budgets are read from their store; if it is down they are `"unknown"`.
    """
    with LOCK:
        alive = [chain.tool for chain in RUNTIME.chains]
        tallies = {tool.name: Tally() for tool in alive}
        tallies |= {name: tally for name, tally in RUNTIME.tallies.copy().items() if tally.calls}
        tools = {name: _totals(tally) for name, tally in tallies.items()}
        in_use = {tool.options.get("circuit_breaker") for tool in alive}
        in_use.update(RUNTIME.shared_budgets, *(tool.options.get("budget") or () for tool in alive))
    layers = {
        layer: [(scope.tool, scope.per_tool) for scope in layer.scopes] for layer in in_use if layer
    }
    reader = _Reader()
    of_sessions = []
    for layer, owners in layers.items():
        if isinstance(layer, Budget) and not owners and not layer.is_a_sessions_own:
            of_sessions.append(reader.budget(layer, None, False))
        for tool, per_tool in {tool.name: (tool, per_tool) for tool, per_tool in owners}.values():
            if (figures := tools.get(tool.name)) is None:
                continue
            if isinstance(layer, Budget):
                figures["budgets"].append(reader.budget(layer, tool, per_tool))
            else:
                states = [reader.circuit(layer, tool, per_tool), figures["circuit"]]
                figures["circuit"] = max(filter(None, states), key=_WORST_LAST.index)
    for budgets in (of_sessions, *(figures["budgets"] for figures in tools.values())):
        budgets[:] = {str(budget): budget for budget in sorted(budgets, key=str)}.values()
    return {"tools": dict(sorted(tools.items())), "budgets": of_sessions}


def _totals(tally: Tally) -> dict[str, Any]:
    return {
        "calls": tally.calls,
        "failures": tally.failures,
        "refusals": dict(tally.refusals),
        "retries": tally.retries,
        "cost": to_dollars(tally.cost),
        "circuit": None,
        "budgets": [],
    }


class _Reader:
    """Reads each state once, and does not wait twice for a store that is down."""

    def __init__(self) -> None:
        self._cells: dict[StatefulLayer, list[Cell]] = {}
        self._states: dict[str, Any] = {}
        self._down: set[str] = set()

    def circuit(self, breaker: StatefulLayer, tool: Tool, per_tool: bool) -> str:
        states = self._read(breaker, tool, per_tool, Circuit.read)
        if states is None:
            return UNKNOWN
        return str(max(states, key=_WORST_LAST.index, default=CircuitState.CLOSED))

    def budget(self, budget: Budget, tool: Tool | None, per_tool: bool) -> dict[str, Any]:
        shares = self._read(budget, tool, per_tool, Ledger.net)
        limits, left = {}, {}
        for index, (resource, limit) in enumerate(zip(RESOURCES, budget.limits, strict=True)):
            if limit != UNLIMITED:
                used = max((share[index] for share in shares or ()), default=0)
                convert = to_dollars if resource == "cost" else int
                limits[resource], left[resource] = convert(limit), convert(max(limit - used, 0))
        return {
            "name": budget.name,
            "per": "key" if callable(budget.per) else budget.per or "all",
            "limits": limits,
            "left": UNKNOWN if shares is None else left,
        }

    def _read(
        self, layer: StatefulLayer, tool: Tool | None, per_tool: bool, read: Callable[..., Any]
    ) -> list[Any] | None:
        store = layer.store(expected_store())
        if store.id in self._down:
            return None
        try:
            if layer not in self._cells:
                self._cells[layer] = layer.visible_cells()
            stem = layer.stem(store, tool, per_tool)
            cells = [cell for cell in self._cells[layer] if cell.key.startswith(stem)]
            if store.is_shared and len(cells) > MAX_SHARES:
                return None
            for cell in cells:
                if cell.id not in self._states:
                    self._states[cell.id] = cell.apply(read)
        except StoreUnavailableError:
            self._down.add(store.id)
            return None
        return [self._states[cell.id] for cell in cells]
