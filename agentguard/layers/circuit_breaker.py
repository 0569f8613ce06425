"""Stops calling a tool that keeps failing, and lets one call through to see if it is back."""

import enum
import logging
from typing import Any

from agentguard import kit
from agentguard.algorithms import circuit
from agentguard.algorithms.circuit import Circuit, CircuitRules, ProbeTerms, Result, Ticket
from agentguard.errors import CircuitOpenError, ConfigurationError
from agentguard.kit import Cell, Gate, Per, Permit, Request, Scope, Step, Tool, settings

_MIN_PATIENCE = 1.0
_NO_HISTORY = Ticket(0)
_EVENTS = {
    circuit.OPEN: ("circuit_opened", logging.WARNING),
    circuit.HALF_OPEN: ("circuit_half_opened", logging.INFO),
    circuit.CLOSED: ("circuit_closed", logging.INFO),
}


class CircuitState(enum.StrEnum):
    CLOSED = circuit.CLOSED
    HALF_OPEN = circuit.HALF_OPEN
    OPEN = circuit.OPEN


class CircuitBreaker(Gate):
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
        recovery_timeout: settings.Duration = 60,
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
        self._failures = kit.Failures()

    @property
    def state(self) -> CircuitState:
        """The state for the current session or tenant, or else the worst of all that it keeps."""
        states = [CircuitState(cell.apply(Circuit.read)) for cell in self.visible_cells()]
        return max(states, key=list(CircuitState).index, default=CircuitState.CLOSED)

    def scope(self, tool: Tool, *, per_tool: bool = False) -> Scope:
        """A policy's breaker is for each tool alone, unless it says otherwise."""
        is_unscoped = self.name is None and self.per != "all"
        return super().scope(tool, per_tool=per_tool or (is_unscoped and tool.inherits(self)))

    def request(self, cell: Cell, tool: Tool) -> Request:
        patience = max(tool.time_limit + _MIN_PATIENCE, self.rules.recovery_timeout)
        request = _Pass(cell, Circuit.admit, ProbeTerms(cell.store.lease, patience), tool)
        request.failures = self._failures
        return request


class _Pass(Request):
    """Asks to pass, and reports how the attempt went if that can change anything."""

    settles_at_failure = True
    failures: kit.Failures

    def is_plain_yes(self, reply: Ticket) -> bool:
        return not (reply.wait or reply.success_matters)

    def refusal(self, permit: Permit) -> CircuitOpenError:
        name, recovery_in = permit.call.tool_name, kit.round_up(permit.reply.wait)
        return CircuitOpenError(
            f"the circuit of '{name}' is open; next probe in {recovery_in:g} s",
            tool_name=name,
            recovery_in=recovery_in,
        )

    def granted(self, permit: Permit) -> None:
        if probe := permit.reply.probe:
            self.cell.keep_renewing(permit, Circuit.renew, (probe, self.cell.store.lease))
        self.released(permit, permit.reply.changed_to)

    def taken_back(self, permit: Permit) -> None:
        self.released(permit, permit.reply and permit.reply.changed_to)

    def release(self, permit: Permit, error: BaseException | None) -> Step | None:
        self.cell.store.stop_renewing(permit)
        ticket: Ticket = permit.reply or _NO_HISTORY
        failed: bool | None = None  # Unless the attempt says something about the tool's health.
        if error is not None and kit.verdict_on(permit.call, error).is_unwell:
            failed = True
            self.failures.count += 1
        elif error is None and (ticket.success_matters or permit.overlapped_failure):
            failed = False
        if failed is None and not ticket.probe:
            return None
        return Step(self.cell, Circuit.record, Result(ticket.generation, ticket.probe, failed))

    def released(self, permit: Permit, reply: str | None) -> None:
        if reply:
            name, level = _EVENTS[reply]
            kit.emit(name, permit.call, level, circuit=self.cell.key)

    def let_go(self, permit: Permit) -> None:
        self.cell.store.stop_renewing(permit)
        if undoing := Circuit.undoing(permit.argument, permit.reply, 0.0):
            self.cell.post(*undoing)
