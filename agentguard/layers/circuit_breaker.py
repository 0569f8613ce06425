"""Stops calling a tool that keeps failing, and lets one call through to see if it is back."""

import enum
import logging
from typing import Any

from agentguard.algorithms import circuit
from agentguard.algorithms.circuit import CLOSED, Circuit, CircuitRules, ProbeTerms, Result, Ticket
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.events import emit
from agentguard.core.layer import Handler
from agentguard.core.outcomes import is_failure
from agentguard.core.settings import Duration
from agentguard.core.tool import Tool
from agentguard.core.unfinished import when_finished
from agentguard.core.waiting import round_up
from agentguard.errors import CircuitOpenError, ConfigurationError
from agentguard.stores.base import Cell
from agentguard.stores.placement import Per, StatefulLayer

_MIN_PATIENCE = 1.0
_EVENTS = {
    circuit.OPEN: ("circuit_opened", logging.WARNING),
    circuit.HALF_OPEN: ("circuit_half_opened", logging.INFO),
    circuit.CLOSED: ("circuit_closed", logging.INFO),
}


class CircuitState(enum.StrEnum):
    CLOSED = circuit.CLOSED
    HALF_OPEN = circuit.HALF_OPEN
    OPEN = circuit.OPEN


class CircuitBreaker(StatefulLayer):
    """Raises `CircuitOpenError` instead of calling a tool that keeps failing.

    Args:
        failure_threshold: Opens after this many failures in a row.
        recovery_timeout: Seconds from opening until one call is let through as a probe.
        success_threshold: Closes after this many probes succeed.
        failure_rate: Also opens when this share of the last `window` calls has failed.
        window: How many calls the failure rate looks back over.
        min_calls: How many calls it needs first; by default half of `window`.
        name: Finds its state by this name, also in other processes.
        store: Keeps its state here rather than in the default store.
        per: `"all"`, `"tool"`, `"session"`, `"tenant"` or `key(call)`: who shares one state.
    """

    machine = Circuit
    rules: CircuitRules

    @settings.checked
    def __init__(
        self,
        failure_threshold: int = 5,
        recovery_timeout: Duration = 60,
        success_threshold: int = 1,
        failure_rate: float | None = None,
        *,
        window: int | None = None,
        min_calls: int | None = None,
        name: str | None = None,
        store: Any = None,
        per: Per | None = None,
    ) -> None:
        if failure_rate is not None:
            failure_rate = settings.number("failure_rate", failure_rate, at_most=1)
        elif window is not None or min_calls is not None:
            raise ConfigurationError("window and min_calls have no effect without failure_rate")
        window = settings.count("window", 20 if window is None else window)
        min_calls = settings.count("min_calls", -(-window // 2) if min_calls is None else min_calls)
        if min_calls > window:
            raise settings.invalid("min_calls", f"at most window ({window})", min_calls)
        rules = CircuitRules(
            settings.count("failure_threshold", failure_threshold),
            settings.seconds("recovery_timeout", recovery_timeout, zero=True),
            settings.count("success_threshold", success_threshold),
            failure_rate,
            window,
            min_calls,
        )
        super().__init__(rules, name, store, per)

    @property
    def state(self) -> CircuitState:
        """The state for the current session or tenant, or else the worst of all that it keeps."""
        states = [CircuitState(cell.apply(Circuit.read)) for cell in self.visible_cells()]
        return max(states, key=list(CircuitState).index, default=CircuitState.CLOSED)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        placement = self.place(tool, per_tool=self in tool.policy_layers and self._is_unscoped)
        # A model's open stream can still fail after the call has returned.
        always_records = self.rules.failure_rate is not None or tool.price.is_model_call
        patience = max(tool.attempt_limit + _MIN_PATIENCE, self.rules.recovery_timeout)

        async def run(call: ToolCall) -> Any:
            state = placement.local
            if state is None or state.phase != CLOSED:
                return await _run_with_ticket(call, await placement.find(call), inner, patience)
            # A closed circuit in memory is only read, until there is something to record.
            generation = state.generation
            try:
                value = await inner(call)
            except BaseException as error:
                await _record(call, await placement.find(call), Ticket(generation), error)
                raise
            if state.failures > 0 or always_records:
                await _record_success(call, await placement.find(call), Ticket(generation))
            return value

        return run

    @property
    def _is_unscoped(self) -> bool:
        return self.name is None and self.per != "all"


async def _run_with_ticket(call: ToolCall, cell: Cell, inner: Handler, patience: float) -> Any:
    lease = cell.store.lease
    ticket = await cell.ask(call, Circuit.admit, ProbeTerms(lease, patience), _free_probe)
    if ticket.wait:
        recovery_in = round_up(ticket.wait)
        call.refuse(
            CircuitOpenError(
                f"the circuit of '{call.tool_name}' is open; next probe in {recovery_in:g} s",
                tool_name=call.tool_name,
                recovery_in=recovery_in,
            )
        )
        return await inner(call)
    stop_renewing = (
        cell.keep_renewing(Circuit.renew, (ticket.probe, lease)) if ticket.probe else None
    )
    try:
        _announce(call, cell, ticket.changed_to)
        value = await inner(call)
    except BaseException as error:
        await _record(call, cell, ticket, error)
        raise
    finally:
        if stop_renewing:
            stop_renewing()
    await _record_success(call, cell, ticket)
    return value


async def _record_success(call: ToolCall, cell: Cell, ticket: Ticket) -> None:
    await when_finished(call, lambda _, error: _record(call, cell, ticket, error))


async def _record(call: ToolCall, cell: Cell, ticket: Ticket, error: BaseException | None) -> None:
    failed: bool | None = None  # Unless the call says something about the tool's health.
    if error is not None and is_failure(error, call):
        failed = True
    elif error is None and (ticket.success_matters or not cell.store.is_shared):
        failed = False  # A success that changes nothing is not worth a round trip.
    if failed is not None or ticket.probe:
        result = Result(ticket.generation, ticket.probe, failed)
        _announce(call, cell, await cell.tell(call, Circuit.record, result))


def _free_probe(ticket: Ticket) -> tuple[Any, Result] | None:
    return (Circuit.record, Result(ticket.generation, ticket.probe, None)) if ticket.probe else None


def _announce(call: ToolCall, cell: Cell, phase: str | None) -> None:
    if phase:
        name, level = _EVENTS[phase]
        emit(name, call, level, circuit=cell.key)
