"""The price of a model call: reserved from its request, and settled from its response."""

from agentguard.llm.cost import LLMCost
from agentguard.llm.figures import ModelRequest, TokenUsage

__all__ = ["LLMCost", "ModelRequest", "TokenUsage"]
