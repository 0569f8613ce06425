"""Time limits: `timeout` for one attempt, and `deadline` for the whole call."""

from agentguard.layers.timeout.layer import Deadline, Timeout

__all__ = ["Deadline", "Timeout"]
