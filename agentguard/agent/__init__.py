"""A toolbox that answers whatever a model sends, and a small bounded agent loop."""

from agentguard.agent.approvals import PendingApprovals
from agentguard.agent.dispatch import model_retries
from agentguard.agent.loop import RunResult, arun_agent, run_agent
from agentguard.agent.metering import Model
from agentguard.agent.models.anthropic import anthropic_model
from agentguard.agent.models.openai import openai_model
from agentguard.agent.models.text import text_model
from agentguard.agent.observation import Observation
from agentguard.agent.replies import ModelReply, ToolRequest
from agentguard.agent.toolbox import Toolbox
from agentguard.agent.transcript import Message
from agentguard.errors.models import GatewayError

__all__ = [
    "GatewayError",
    "Message",
    "Model",
    "ModelReply",
    "Observation",
    "PendingApprovals",
    "RunResult",
    "ToolRequest",
    "Toolbox",
    "anthropic_model",
    "arun_agent",
    "model_retries",
    "openai_model",
    "run_agent",
    "text_model",
]
