"""Checks arguments and results: by type hints, by a JSON Schema, or by the user's validators."""

from agentguard.arguments.arguments import ValidateArguments
from agentguard.arguments.json_schema import ValidateBySchema
from agentguard.arguments.output import ValidateOutput
from agentguard.arguments.validators import (
    CustomValidators,
    OutputValidators,
    ValidationResult,
)

__all__ = [
    "CustomValidators",
    "OutputValidators",
    "ValidateArguments",
    "ValidateBySchema",
    "ValidateOutput",
    "ValidationResult",
]
