"""Checks arguments and results: by type hints, by a JSON Schema, or by the user's validators."""

from agentguard.layers.validation.arguments import ValidateArguments
from agentguard.layers.validation.json_schema import ValidateBySchema
from agentguard.layers.validation.output import ValidateOutput
from agentguard.layers.validation.validators import (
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
