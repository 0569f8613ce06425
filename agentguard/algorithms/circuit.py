"""The circuit breaker's state machine."""

from dataclasses import dataclass
from typing import ClassVar, Final, NamedTuple

from agentguard.algorithms.machine import DAY, FOREVER, Machine, Undoing

CLOSED: Final = "closed"
OPEN: Final = "open"
HALF_OPEN: Final = "half_open"

ON_TIME: Final = 1e-6
"""Rounding must not refuse a caller who has waited for exactly the recovery timeout."""


@dataclass(frozen=True, slots=True)
class CircuitRules:
    failure_threshold: int
    recovery_timeout: float
    success_threshold: int
    failure_rate: float | None
    window: int
    min_calls: int


class ProbeTerms(NamedTuple):
    """What a caller gets if it is chosen as the probe, in seconds."""

    lease: float
    patience: float
    """After this long the probe counts as hung, however often it renews its lease."""


class Ticket(NamedTuple):
    """The answer to a caller, who hands it back with the result."""

    generation: int
    wait: float = 0.0
    """Above 0, the call is refused, and this is the time until the next probe."""
    probe: int = 0
    """Which probe this call is, or 0 if it is none."""
    success_matters: bool = False
    """Whether a success would change the state as it stood, so that it is worth reporting."""
    changed_to: str = ""

    @property
    def is_held(self) -> bool:
        return self.wait > FOREVER / 2


class Result(NamedTuple):
    generation: int
    probe: int
    failed: bool | None
    """None if the call says nothing about the tool's health."""


@dataclass(slots=True)
class Circuit(Machine):
    """Each transition starts a new generation, and results from an earlier one are ignored."""

    kind: ClassVar[str] = "circuit"

    phase: str = CLOSED
    generation: int = 0
    failures: int = 0
    successes: int = 0
    recent: str = ""
    """The sliding window, oldest first: "x" for a failure, "." for a success."""
    opened_at: float = 0.0
    probe: int = 0
    probe_lease_ends: float = 0.0
    probe_hangs_at: float = 0.0

    @property
    def is_held(self) -> bool:
        return self.phase == OPEN and self.opened_at == FOREVER

    def hold(self, now: float, rules: CircuitRules, _: None = None) -> None:
        """Open until a reset. As a time that never comes, older versions obey it too."""
        self._open(FOREVER)

    def check_hold(self, now: float, rules: CircuitRules, _: None = None) -> Ticket | None:
        return Ticket(self.generation, FOREVER) if self.is_held else None

    def admit(self, now: float, rules: CircuitRules, terms: ProbeTerms) -> Ticket | None:
        """None stands for `Ticket(0)`, which is what a circuit with no history gives."""
        if self.phase == CLOSED:
            if self.failures or rules.failure_rate is not None:
                return Ticket(self.generation, success_matters=True)
            return Ticket(self.generation) if self.generation else None
        changed_to = ""
        if self.phase == OPEN:
            if (wait := self.opened_at + rules.recovery_timeout - now) > ON_TIME:
                return Ticket(self.generation, wait)
            changed_to = self._become(HALF_OPEN)
        if (wait := min(self.probe_lease_ends, self.probe_hangs_at) - now) > 0:
            return Ticket(self.generation, wait)
        self.probe += 1
        self.probe_lease_ends = now + terms.lease
        self.probe_hangs_at = now + terms.patience
        return Ticket(self.generation, 0.0, self.probe, True, changed_to)

    def record(self, now: float, rules: CircuitRules, result: Result) -> str:
        """Take a call's result. Return the new phase, or "" if it is unchanged."""
        if result.generation != self.generation or self.phase == OPEN:
            return ""
        if self.phase == HALF_OPEN:
            return self._record_probe(now, rules, result)
        if result.failed is None:
            return ""
        self.failures = self.failures + 1 if result.failed else 0
        if self.failures >= rules.failure_threshold or self._rate_is_reached(rules, result.failed):
            return self._open(now)
        return ""

    def renew(self, now: float, rules: CircuitRules, renewal: tuple[int, float]) -> None:
        probe, lease = renewal
        if probe == self.probe and self.probe_lease_ends:
            self.probe_lease_ends = now + lease

    def read(self, now: float, rules: CircuitRules, _: None = None) -> str:
        is_due = self.phase == OPEN and self.opened_at + rules.recovery_timeout - now <= ON_TIME
        return HALF_OPEN if is_due else self.phase

    def reset(self, now: float, rules: CircuitRules, _: None = None) -> None:
        self._become(CLOSED)

    def keep_until(self, now: float, rules: CircuitRules) -> float:
        if self.is_held:
            return FOREVER
        is_fresh = not (self.generation or self.failures or self.recent)
        return now if is_fresh else now + rules.recovery_timeout + DAY

    def drop_holders(self) -> None:
        self.probe_lease_ends = 0.0

    @staticmethod
    def refuses(reply: Ticket) -> bool:
        return reply.wait > 0

    @staticmethod
    def undoing(argument: ProbeTerms, reply: Ticket | None, at: float) -> Undoing:
        if reply is None or not reply.probe:
            return None
        return Circuit.record, Result(reply.generation, reply.probe, None)

    def _record_probe(self, now: float, rules: CircuitRules, result: Result) -> str:
        if result.probe == self.probe:
            self.probe_lease_ends = 0.0
        if result.failed is None:
            return ""
        if result.failed:
            return self._open(now)
        self.successes += 1
        return self._become(CLOSED) if self.successes >= rules.success_threshold else ""

    def _rate_is_reached(self, rules: CircuitRules, failed: bool) -> bool:
        if rules.failure_rate is None:
            return False
        self.recent = (self.recent + ("x" if failed else "."))[-rules.window :]
        calls = len(self.recent)
        return calls >= rules.min_calls and self.recent.count("x") / calls >= rules.failure_rate

    def _open(self, now: float) -> str:
        self.opened_at = now
        return self._become(OPEN)

    def _become(self, phase: str) -> str:
        self.phase = phase
        self.generation += 1
        self.failures = self.successes = 0
        self.recent = ""
        self.probe_lease_ends = 0.0
        return phase
