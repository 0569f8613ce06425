"""Stops calling a tool that keeps failing, and lets one call through to see if it is back."""

import enum
import logging
import math
from collections.abc import Sequence
from typing import Any

from agentguard import kit
from agentguard.algorithms import circuit
from agentguard.algorithms.circuit import Circuit, CircuitRules, ProbeTerms, Result, Ticket
from agentguard.errors import CircuitOpenError, ConfigurationError
from agentguard.kit import (
    BlockGate,
    Cell,
    Gate,
    Per,
    Permit,
    Request,
    Requester,
    Scope,
    Step,
    Tool,
    ToolCall,
    settings,
)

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


class CircuitBreaker(BlockGate):
    """Raises `CircuitOpenError` instead of calling a tool that keeps failing.

    It also guards a block, as `with breaker:` or `async with breaker:`.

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
        cells = self.visible_cells() + self._switches()
        states = [CircuitState(cell.apply(Circuit.read)) for cell in cells]
        return max(states, key=list(CircuitState).index, default=CircuitState.CLOSED)

    def open(self) -> None:
        """Refuse every call until `reset()`: the current session's or tenant's, or else all.

        Raises:
            StoreUnavailableError: The shared store did not answer, so other workers do not know.
        """
        if self.name is None and not self.scopes and self.store().is_shared:
            raise ConfigurationError("this CircuitBreaker has no name and no tool to be known by")
        switches = self._switches() if self._is_seen_whole() else []
        cells = switches if switches and self._asks_switch() else switches + self.visible_cells()
        for cell in {cell.id: cell for cell in cells}.values():
            cell.apply(Circuit.hold)
            kit.emit("circuit_opened", None, logging.WARNING, circuit=cell.key)

    def reset(self) -> None:
        super().reset()
        for switch in self._switches() if self._is_seen_whole() else ():
            switch.apply(Circuit.reset)

    def requester(self, tool: Tool) -> Requester:
        own = super().requester(tool)
        return _WithSwitch(self, own) if self._asks_switch() else own

    def _asks_switch(self) -> bool:
        return self.per not in (None, "all")

    def _switches(self) -> list[Cell]:
        """With many states, one more stands for all, also for those that have yet to be made."""
        if not self._asks_switch() and (self.name is not None or self.store().is_shared):
            return []
        tools: list[Tool | None] = [scope.tool for scope in self.scopes]
        whole = self if self.share is None else self._whole
        cells = [whole.cell(None, None, tool) for tool in tools or [None]]
        return list({cell.id: cell for cell in cells}.values())

    def _is_seen_whole(self) -> bool:
        session = kit.current_session()
        return self.share is None and not (
            session and (self.per == "session" or (self.per == "tenant" and session.tenant))
        )

    def scope(self, tool: Tool, *, per_tool: bool = False) -> Scope:
        """A policy's breaker is for each tool alone, unless it says otherwise."""
        is_unscoped = self.name is None and self.per != "all"
        return super().scope(tool, per_tool=per_tool or (is_unscoped and tool.inherits(self)))

    def request(self, cell: Cell, tool: Tool) -> Request:
        if not (self._asks_switch() or cell.store.is_shared):
            # A policy's tools have a state each. One that is made after `open()` begins held.
            switch = self.cell(None, None, tool)
            if switch.key != cell.key and switch.apply(Circuit.check_hold):
                cell.apply(Circuit.hold)
        patience = max(tool.time_limit + _MIN_PATIENCE, self.rules.recovery_timeout)
        request = _Pass(cell, Circuit.admit, ProbeTerms(cell.store.lease, patience), tool)
        request.failures = self._failures
        return request


class _WithSwitch(Requester):
    def __init__(self, breaker: Gate, own: Requester) -> None:
        self._breaker = breaker
        self._own = own
        self.varies_by_session, self.varies_by_call = own.varies_by_session, own.varies_by_call

    async def requests(self, call: ToolCall) -> Sequence[Request]:
        cell = self._breaker.cell(None, None, call.tool)
        return [_Check(cell, Circuit.check_hold, None, call.tool), *await self._own.requests(call)]


class _Check(Request):
    def refusal(self, permit: Permit) -> CircuitOpenError:
        name, recovery_in = permit.call.tool_name, kit.round_up(permit.reply.wait)
        problem = f"is open; next probe in {recovery_in:g} s"
        if permit.reply.is_held:
            problem, recovery_in = "is held open until it is reset", math.inf
        message = f"the circuit of '{name}' {problem}"
        return CircuitOpenError(message, tool_name=name, recovery_in=recovery_in)


class _Pass(_Check):
    """Asks to pass, and reports how the attempt went if that can change anything."""

    settles_at_failure = True
    failures: kit.Failures

    def is_plain_yes(self, reply: Ticket) -> bool:
        return not (reply.wait or reply.success_matters)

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
