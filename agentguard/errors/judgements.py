"""Errors for a response or a run that looks broken."""

from collections.abc import Sequence
from typing import Any

from agentguard._support.redaction import redact_line
from agentguard.errors.base import AgentGuardError


class AnomalousResponseError(AgentGuardError):
    """The tool returned something that looks broken.

    Attributes:
        result: The verifier's finding, a `HallucinationResult`.
        response: The rejected value.
        is_failure: False for an error payload that is an answer, such as "user not found".
        status: The HTTP status that the response shows, if any.
        retry_after: Seconds that the response asks to wait, if any.
        detail: An error payload's text, cut to its redacted first line. Only `feedback` shows it.
    """

    code = "anomalous_response"
    _figures = ("result",)

    def __init__(
        self,
        message: str,
        *,
        tool_name: str = "",
        result: Any = None,
        response: Any = None,
        is_failure: bool = True,
        status: int | None = None,
        retry_after: float | None = None,
        detail: str = "",
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.result = result
        self.response = response
        self.is_failure = is_failure
        self.status = status
        self.detail = redact_line(detail)
        self.retry_after = retry_after

    def to_dict(self) -> dict[str, Any]:
        without_detail = self.__copy__()
        without_detail.detail = ""
        return AgentGuardError.to_dict(without_detail)

    @property
    def feedback(self) -> str:
        reason = str(getattr(self.result, "reason", self.message)).rstrip(".")
        if self.detail:
            reason += f" ({self.detail})"
        if self.is_failure:
            return (
                f"'{self.tool_name}' returned a broken response: {reason}. "
                "Do not rely on it or guess the answer; use another source, or tell the user."
            )
        return (
            f"'{self.tool_name}' reported an error: {reason}. Change the request, or tell the user."
        )


class LoopDetectedError(AgentGuardError):
    """The session keeps making calls that bring nothing new.

    Attributes:
        repeats: How often the call has been made, or how many calls have failed in a row.
        cycle: The names of the tools involved, in order.
        advice: What the model can do instead. Only `feedback` shows it.
    """

    code = "loop_detected"
    _figures = ("repeats", "cycle")

    def __init__(
        self,
        message: str,
        *,
        tool_name: str = "",
        repeats: int,
        cycle: Sequence[str] = (),
        advice: str = "",
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.repeats = repeats
        self.cycle = list(cycle)
        self.advice = advice

    @property
    def feedback(self) -> str:
        return (
            f"{self.message}. Do not repeat it: try a different approach, "
            f"or tell the user what you have found. {self.advice}"
        ).rstrip()
