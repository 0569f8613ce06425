"""Helpers for testing code that uses guarded tools."""

from agentguard.testing.clock import FakeClock
from agentguard.testing.isolation import isolated_state

__all__ = ["FakeClock", "isolated_state"]
