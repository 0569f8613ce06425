"""Says what really happened to a failed call. `judge` gives the verdict, from `clients`' table."""

from agentguard.failures.advice import feedback_for, signal_in
from agentguard.failures.chains import causes
from agentguard.failures.clients import note, register_client
from agentguard.failures.judging import Ignore, judge
from agentguard.failures.verdict import Effect, Failure, Outcome, Verdict

__all__ = [
    "Effect",
    "Failure",
    "Ignore",
    "Outcome",
    "Verdict",
    "causes",
    "feedback_for",
    "judge",
    "note",
    "register_client",
    "signal_in",
]
