"""Make an AI agent's tool calls safe to run in production."""

import importlib
from typing import TYPE_CHECKING

from agentguard.arguments import ValidationResult
from agentguard.configuration import configure
from agentguard.core.call import ToolCall, current_call
from agentguard.core.events import Event
from agentguard.core.layer import Handler, Layer
from agentguard.core.origin import called_by_model
from agentguard.core.pricing import Cost
from agentguard.core.session import Session
from agentguard.core.tool import Tool
from agentguard.core.trust import trust_prompt
from agentguard.core.types import (
    AgentGuardError,
    AnomalousResponseError,
    ApprovalDeniedError,
    ApprovalRequired,
    BudgetExceededError,
    CircuitOpenError,
    ConcurrencyLimitError,
    ConfigurationError,
    FallbackExceptionGroup,
    HallucinationError,
    LoopDetectedError,
    ModelRetry,
    OutcomeUnknownError,
    PermissionDeniedError,
    RateLimitError,
    StoreUnavailableError,
    TimeoutError,
    ToolTimeoutError,
    UnexpectedModelBehavior,
    UnknownToolError,
    ValidationError,
)
from agentguard.core.usage import Usage
from agentguard.core.waiting import sleep
from agentguard.failures import Failure, feedback_for, register_client, signal_in
from agentguard.guard import ensure_guarded, guard, tool_of
from agentguard.layers.approval import Approval
from agentguard.layers.at_most_once import AtMostOnce
from agentguard.layers.budget import Budget
from agentguard.layers.cache import Cache
from agentguard.layers.circuit_breaker import CircuitBreaker, CircuitState
from agentguard.layers.concurrency_limit import ConcurrencyLimiter
from agentguard.layers.loop_detection import LoopDetector
from agentguard.layers.permissions import Hosts, OneOf, Trusted, Within
from agentguard.layers.rate_limit import RateLimiter
from agentguard.layers.retry import Retry
from agentguard.policy import Policy
from agentguard.sessions import current_session, session

__version__ = "0.1.0"

# The larger parts load when they are first named, which keeps `import agentguard` quick.
_LAZY = {
    "approval_check": "agentguard.adapting",
    "argument_checker": "agentguard.adapting",
    "error_lines": "agentguard.adapting",
    "read_arguments": "agentguard.adapting",
    "repaired_name": "agentguard.adapting",
    "result_content": "agentguard.adapting",
    "with_cautions": "agentguard.adapting",
    "model_session": "agentguard.adapting",
    "ModelMeter": "agentguard.agent.model_meter",
    "Recorder": "agentguard.observability.recorder",
    "Observation": "agentguard.agent",
    "Toolbox": "agentguard.agent",
    "RunResult": "agentguard.agent",
    "run_agent": "agentguard.agent",
    "arun_agent": "agentguard.agent",
    "LLMCost": "agentguard.spend",
    "ModelRequest": "agentguard.spend",
    "TokenUsage": "agentguard.spend",
    "stats": "agentguard.observability.stats",
    "HallucinationResult": "agentguard.verification",
    "ResponseVerifier": "agentguard.verification",
}

if TYPE_CHECKING:
    from agentguard.adapting import (
        approval_check,
        argument_checker,
        error_lines,
        model_session,
        read_arguments,
        repaired_name,
        result_content,
        with_cautions,
    )
    from agentguard.agent import Observation, RunResult, Toolbox, arun_agent, run_agent
    from agentguard.agent.model_meter import ModelMeter
    from agentguard.observability.recorder import Recorder
    from agentguard.observability.stats import stats
    from agentguard.spend import LLMCost, ModelRequest, TokenUsage
    from agentguard.verification import HallucinationResult, ResponseVerifier
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'agentguard' has no attribute '{name}'")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "AgentGuardError",
    "AnomalousResponseError",
    "Approval",
    "ApprovalDeniedError",
    "ApprovalRequired",
    "AtMostOnce",
    "Budget",
    "BudgetExceededError",
    "Cache",
    "CircuitBreaker",
    "CircuitOpenError",
    "CircuitState",
    "ConcurrencyLimitError",
    "ConcurrencyLimiter",
    "ConfigurationError",
    "Cost",
    "Event",
    "Failure",
    "FallbackExceptionGroup",
    "HallucinationError",
    "HallucinationResult",
    "Handler",
    "Hosts",
    "LLMCost",
    "Layer",
    "LoopDetectedError",
    "LoopDetector",
    "ModelMeter",
    "ModelRequest",
    "ModelRetry",
    "Observation",
    "OneOf",
    "OutcomeUnknownError",
    "PermissionDeniedError",
    "Policy",
    "RateLimitError",
    "RateLimiter",
    "Recorder",
    "ResponseVerifier",
    "Retry",
    "RunResult",
    "Session",
    "StoreUnavailableError",
    "TimeoutError",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolTimeoutError",
    "Toolbox",
    "Trusted",
    "UnexpectedModelBehavior",
    "UnknownToolError",
    "Usage",
    "ValidationError",
    "ValidationResult",
    "Within",
    "approval_check",
    "argument_checker",
    "arun_agent",
    "called_by_model",
    "configure",
    "current_call",
    "current_session",
    "ensure_guarded",
    "error_lines",
    "feedback_for",
    "guard",
    "model_session",
    "read_arguments",
    "register_client",
    "repaired_name",
    "result_content",
    "run_agent",
    "session",
    "signal_in",
    "sleep",
    "stats",
    "tool_of",
    "trust_prompt",
    "with_cautions",
]
