"""The error tree. Each error carries its figures, and advice for the model in `feedback`."""

from agentguard.errors.base import AgentGuardError, ConfigurationError, ModelRetry
from agentguard.errors.budgets import BudgetExceededError
from agentguard.errors.judgements import AnomalousResponseError, LoopDetectedError
from agentguard.errors.limits import (
    CircuitOpenError,
    ConcurrencyLimitError,
    FallbackExceptionGroup,
    RateLimitError,
    StoreUnavailableError,
    ToolTimeoutError,
)
from agentguard.errors.models import UnexpectedModelBehavior, UnknownToolError
from agentguard.errors.side_effects import (
    ApprovalDeniedError,
    ApprovalRequired,
    OutcomeUnknownError,
    PermissionDeniedError,
)
from agentguard.errors.validation import ValidationError

__all__ = [
    "AgentGuardError",
    "AnomalousResponseError",
    "ApprovalDeniedError",
    "ApprovalRequired",
    "BudgetExceededError",
    "CircuitOpenError",
    "ConcurrencyLimitError",
    "ConfigurationError",
    "FallbackExceptionGroup",
    "HallucinationError",
    "LoopDetectedError",
    "ModelRetry",
    "OutcomeUnknownError",
    "PermissionDeniedError",
    "RateLimitError",
    "StoreUnavailableError",
    "TimeoutError",
    "ToolTimeoutError",
    "UnexpectedModelBehavior",
    "UnknownToolError",
    "ValidationError",
]

HallucinationError = AnomalousResponseError
TimeoutError = ToolTimeoutError
