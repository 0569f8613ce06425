"""A toolbox that answers whatever a model sends, and a small bounded agent loop."""

from agentguard.agent.approvals import PendingApprovals
from agentguard.agent.observation import Observation
from agentguard.agent.toolbox import Toolbox

__all__ = ["Observation", "PendingApprovals", "Toolbox"]
