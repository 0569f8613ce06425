"""Budgets: reserved before each attempt, and settled after it."""

from agentguard.layers.budget.accounts import usage_of
from agentguard.layers.budget.layer import Spending
from agentguard.layers.budget.limits import Budget

__all__ = ["Budget", "Spending", "usage_of"]
