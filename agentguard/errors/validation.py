"""Errors about a call's arguments, or the shape of its result."""

from collections.abc import Sequence
from typing import Any

from agentguard.errors.base import AgentGuardError


class ValidationError(AgentGuardError):
    """The arguments, or the result, did not pass validation.

    Attributes:
        details: The first problem.
        errors: Every problem.
        stage: `"input"` if the tool did not run, `"output"` if its result was rejected.
        is_failure: Whether it counts against the tool, as a result of the wrong shape does.
    """

    code = "validation_failed"
    _figures = ("details", "errors", "stage")

    def __init__(
        self,
        message: str,
        *,
        tool_name: str = "",
        errors: Sequence[dict[str, Any]] = (),
        stage: str = "input",
        is_failure: bool = False,
        advice: str | None = None,
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.errors = list(errors)
        self.details = self.errors[0] if self.errors else {}
        self.stage = stage
        self.is_failure = is_failure
        self._advice = advice or message

    @property
    def feedback(self) -> str:
        advice = self._advice if self._advice.endswith((".", "!", "?")) else f"{self._advice}."
        if self.stage == "input":
            return f"'{self.tool_name}' did not run: {advice} Correct the call and try again."
        return f"The result of '{self.tool_name}' was rejected: {advice} Do not rely on it."
