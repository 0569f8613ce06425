"""Checks arguments and results: by type hints, by a JSON Schema, or by the user's validators."""

from agentguard.arguments.arguments import ValidateArguments
from agentguard.arguments.json_schema import ValidateBySchema
from agentguard.arguments.output import ValidateOutput
from agentguard.arguments.validators import (
    CustomValidators,
    OutputValidators,
    ValidationResult,
)
from agentguard.core.tool import Tool

__all__ = [
    "CustomValidators",
    "OutputValidators",
    "ValidateBySchema",
    "ValidateOutput",
    "ValidationResult",
    "validation_of",
]


def validation_of(tool: Tool) -> ValidateArguments | ValidateBySchema | None:
    """Return the layer that the tool's keywords ask for."""
    if not tool.options.get("validate_input", not tool.price.is_model_call):
        return None
    if (schema := tool.options.get("schema")) is None:
        return ValidateArguments(tool.name, tool.parameters)
    return ValidateBySchema(tool.name, schema, tool.parameters.hidden)
