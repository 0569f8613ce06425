"""Budgets: reserved before each attempt, and settled after it."""

from agentguard.layers.budget.limits import Budget, usage_of
from agentguard.layers.budget.spending import Spending

__all__ = ["Budget", "Spending", "usage_of"]
