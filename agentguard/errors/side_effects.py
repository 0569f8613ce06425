"""Errors for a call that may not act, or that may have acted already."""

from typing import Any, ClassVar

from agentguard.errors.base import AgentGuardError


class _ApprovalError(AgentGuardError):
    _figures: ClassVar[tuple[str, ...]] = ("approval_id",)

    def __init__(
        self,
        message: str,
        *,
        tool_name: str = "",
        approval_id: str,
        arguments: dict[str, Any],
        breaches: tuple["PermissionDeniedError", ...] = (),
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.approval_id = approval_id
        self.arguments = arguments
        self.breaches = breaches


class ApprovalRequired(_ApprovalError):
    """The call needs a person's approval.

    Attributes:
        approval_id: Lets this call pass once, inside `session(approved=[approval_id])`.
        arguments: What to show the person.
        breaches: The rules that the call breaks, each with its value and reason.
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


class PermissionDeniedError(AgentGuardError):
    """An argument breaks its rule in `allow=`, or the session does not allow the tool.

    Attributes:
        parameter: The name in `allow=`, or None if the tool is not allowed at all.
        rule: The rule that was given for it, or None.
        reason: What is wrong with the value, in words that do not quote it.
        value: The value, as it was judged.
    """

    code = "permission_denied"
    _figures = ("parameter", "reason")

    def __init__(
        self,
        message: str,
        *,
        tool_name: str = "",
        parameter: str | None = None,
        rule: Any = None,
        reason: str = "",
        value: Any = None,
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.parameter = parameter
        self.rule = rule
        self.reason = reason
        self.value = value

    @property
    def feedback(self) -> str:
        problem = "it is not allowed here"
        if self.parameter is not None:
            problem = f"its argument '{self.parameter}' {self.reason}"
        return (
            f"'{self.tool_name}' did not run: {problem}. "
            "Do not work around this. If the user asked for it, tell them."
        )
