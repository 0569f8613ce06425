"""Errors for a model that does not do as it should."""

from collections.abc import Sequence
from typing import Any

from agentguard.errors.base import AgentGuardError


class UnknownToolError(AgentGuardError):
    """The model asked for a tool that does not exist.

    Attributes:
        available: The names of the tools that do.
    """

    code = "unknown_tool"
    _figures = ("available",)

    def __init__(self, message: str, *, tool_name: str = "", available: Sequence[str]) -> None:
        super().__init__(message, tool_name=tool_name)
        self.available = list(available)

    @property
    def feedback(self) -> str:
        return (
            f"{self.message} The tools are: {', '.join(self.available) or 'none'}. "
            "If none of them can help, stop and say so."
        )


class UnexpectedModelBehavior(AgentGuardError):
    """An agent's run reached a bound without an answer.

    Attributes:
        messages: The conversation so far.
    """

    code = "unexpected_model_behavior"

    def __init__(self, message: str, *, tool_name: str = "", messages: Sequence[Any] = ()) -> None:
        super().__init__(message, tool_name=tool_name)
        self.messages = list(messages)


class GatewayError(Exception):
    """A server answered a model request with status 200, and an error in the body.

    It is the provider's error rather than a guard's, and is judged by its status.

    Attributes:
        status_code: The status that the error names, or 502 if it names none.
        body: The error as it was sent.
    """

    def __init__(self, message: str, status_code: int = 502, body: Any = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.body = body
