"""Rules on what a tool may be called with."""

from agentguard.layers.permissions.folders import Within
from agentguard.layers.permissions.hosts import Hosts
from agentguard.layers.permissions.layer import Permissions
from agentguard.layers.permissions.rules import OneOf, Rule, as_rule
from agentguard.layers.permissions.trusted import Trusted, TrustResults

__all__ = ["Hosts", "OneOf", "Permissions", "Rule", "TrustResults", "Trusted", "Within", "as_rule"]
