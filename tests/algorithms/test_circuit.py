from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from agentguard.algorithms.circuit import Circuit, CircuitRules, ProbeTerms, Result, Ticket
from agentguard.algorithms.machine import FOREVER

RECOVERY, PATIENCE, WINDOW, MIN_CALLS = 10, 15, 6, 4


class CircuitModel(RuleBasedStateMachine):
    """Checks the machine against a model that keeps every result since the last transition."""

    @initialize(
        failures=st.integers(1, 4), successes=st.integers(1, 3), rate=st.sampled_from([None, 0.5])
    )
    def start(self, failures, successes, rate):
        self.rules = CircuitRules(failures, RECOVERY, successes, rate, WINDOW, MIN_CALLS)
        self.circuit, self.now, self.in_flight = Circuit(), 0, []
        self.become("closed")

    def become(self, phase):
        self.phase, self.since, self.results, self.probe = phase, self.now, [], None
        self.era = object()

    @rule(seconds=st.sampled_from([1, 9, 10, 15]))
    def wait(self, seconds):
        self.now += seconds

    @rule()
    def call(self):
        ticket = self.circuit.admit(self.now, self.rules, ProbeTerms(FOREVER, PATIENCE))
        ticket = ticket or Ticket(0)
        if self.phase == "open" and self.now >= self.since + RECOVERY:
            self.become("half_open")
        wait = 0
        if self.phase == "open":
            wait = self.since + RECOVERY - self.now
        elif self.probe:
            wait = max(0, self.probe[1] + PATIENCE - self.now)
        assert ticket.wait == wait
        if not wait:
            self.in_flight.append((ticket, self.era))
            if self.phase == "half_open":
                self.probe = ticket, self.now

    @precondition(lambda self: self.in_flight)
    @rule(which=st.integers(0, 9), failed=st.sampled_from([True, True, False, None]))
    def finish(self, which, failed):
        ticket, era = self.in_flight.pop(which % len(self.in_flight))
        self.circuit.record(self.now, self.rules, Result(ticket.generation, ticket.probe, failed))
        if era is not self.era:
            return
        if self.probe and self.probe[0] is ticket:
            self.probe = None
        if failed is None:
            return
        self.results.append(failed)
        rules, recent = self.rules, self.results[-WINDOW:]
        in_a_row = self.results[-rules.failure_threshold :] == [True] * rules.failure_threshold
        by_rate = rules.failure_rate and len(recent) >= MIN_CALLS and 2 * sum(recent) >= len(recent)
        if failed if self.phase == "half_open" else in_a_row or by_rate:
            self.become("open")
        elif self.phase == "half_open" and len(self.results) == rules.success_threshold:
            self.become("closed")

    @invariant()
    def agrees(self):
        assert self.circuit.phase == self.phase


TestCircuit = CircuitModel.TestCase
