"""The price of a model call: reserved from its request, and settled from its response."""

from agentguard.spend.cost import LLMCost
from agentguard.spend.figures import ModelRequest, TokenUsage

__all__ = ["LLMCost", "ModelRequest", "TokenUsage"]
