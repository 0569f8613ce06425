"""Errors for a call that may not act, or that may have acted already."""

from typing import Any, ClassVar

from agentguard.errors.base import AgentGuardError


class _ApprovalError(AgentGuardError):
    _figures: ClassVar[tuple[str, ...]] = ("approval_id",)

    def __init__(
        self, message: str, *, tool_name: str = "", approval_id: str, arguments: dict[str, Any]
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.approval_id = approval_id
        self.arguments = arguments


class ApprovalRequired(_ApprovalError):
    """The call needs a person's approval.

    Attributes:
        approval_id: Lets this call pass once, inside `session(approved=[approval_id])`.
        arguments: What to show the person.
    """

    code = "approval_required"

    @property
    def feedback(self) -> str:
        return f"'{self.tool_name}' has not run: it awaits approval. Tell the user, and wait."


class ApprovalDeniedError(_ApprovalError):
    """The approver did not approve the call.

    Attributes:
        approval_id: Names this request.
        arguments: What was refused.
    """

    code = "approval_denied"

    @property
    def feedback(self) -> str:
        return (
            f"'{self.tool_name}' did not run: approval was denied. "
            "Do not retry it or work around it; tell the user."
        )


class OutcomeUnknownError(AgentGuardError):
    """An earlier call with the same key may have acted, so this one does not run.

    Attributes:
        key: Pass it to `AtMostOnce.resolve` or `AtMostOnce.release` once the truth is known.
    """

    code = "outcome_unknown"
    _figures = ("key",)

    def __init__(self, message: str, *, tool_name: str = "", key: str) -> None:
        super().__init__(message, tool_name=tool_name)
        self.key = key

    @property
    def feedback(self) -> str:
        return (
            f"An earlier call to '{self.tool_name}' may already have taken effect. "
            "Do not repeat it in any form; check the outcome, or tell the user."
        )
