"""The user's own checks, on the call and on its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentguard.core.call import ToolCall
from agentguard.core.callbacks import invoke, require_callable_from
from agentguard.core.layer import Handler, ResultCheck
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError, ModelRetry, ValidationError


@dataclass(frozen=True)
class ValidationResult:
    """A validator's answer.

    Attributes:
        valid: False rejects the call or the result.
        message: What was wrong and what to do instead. The model reads it.
        details: Becomes the error's `details`.
    """

    valid: bool
    message: str = ""
    details: Mapping[str, Any] | None = None


class CustomValidators:
    def __init__(self, checks: Sequence[Callable[..., Any]]) -> None:
        self._checks = checks

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        require_callable_from(tool, "a validator", *self._checks)

        async def run(call: ToolCall) -> Any:
            for check in self._checks:
                await run_validator(call, "input", check, call)
            return await inner(call)

        return run


class OutputValidators(ResultCheck):
    def __init__(self, checks: Sequence[Callable[..., Any]]) -> None:
        self._checks = checks

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        require_callable_from(tool, "an output validator", *self._checks)
        return super().wrap(inner, tool)

    async def check(self, call: ToolCall, value: Any, elapsed: float | None) -> Any:
        for check in self._checks:
            await run_validator(call, "output", check, call, value)
        return value


async def run_validator(
    call: ToolCall, stage: str, check: Callable[..., Any], *given: Any, may_change: bool = False
) -> Any:
    """Return the last thing that a validator is given, or what it changes that to, if it may.

    Raises:
        ValidationError: The validator rejects it.
    """
    is_failure = stage == "output"
    try:
        answer = await invoke(call, "a validator", check, *given)
    except ModelRetry as advice:
        answer, is_failure = ValidationResult(False, advice.message), False
    name = getattr(check, "__name__", type(check).__name__)
    if answer is False:
        answer = ValidationResult(False)
    elif answer is None or answer is True:
        return given[-1]
    if not isinstance(answer, ValidationResult):
        if may_change or answer is given[-1]:
            return answer
        raise ConfigurationError(
            f"validator '{name}' of '{call.tool_name}' returned {type(answer).__name__}; return "
            "None, True, False or a ValidationResult, or raise ModelRetry"
        )
    if not answer.valid:
        subject = "call" if stage == "input" else "result"
        raise ValidationError(
            answer.message or f"validator '{name}' rejected the {subject}",
            tool_name=call.tool_name,
            errors=[dict(answer.details or {})],
            stage=stage,
            is_failure=is_failure,
        )
    return given[-1]
