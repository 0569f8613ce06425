"""Stops a session that goes round in circles."""

from agentguard.layers.loop_detection.detector import LoopDetector, LoopGuard, as_loop_if_repeated

__all__ = ["LoopDetector", "LoopGuard", "as_loop_if_repeated"]
