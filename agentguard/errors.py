"""The error tree. Each error carries its figures, and advice for the model in `feedback`."""

import builtins
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from agentguard._support.entries import current_session
from agentguard._support.redaction import describe_error, redact_line

_MAY_HAVE_ACTED = "It may have taken effect, so check before you repeat it."
_CARRY_ON = "carry on without it, or tell the user."


class ConfigurationError(Exception):
    """A programmer's mistake. It stands outside the tree, so that no handler of ours hides it."""


class ModelRetry(Exception):
    """Raised by a validator or a tool to tell the model what was wrong and what to do instead."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class AgentGuardError(Exception):
    """Base of every error that a guard raises.

    Attributes:
        message: What happened, for a person.
        tool_name: The tool that was called.
        code: A stable name for the kind of error.
    """

    code: ClassVar[str] = "guard_error"
    _figures: ClassVar[tuple[str, ...]] = ()

    def __init__(self, message: str, *, tool_name: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.tool_name = tool_name

    @property
    def feedback(self) -> str:
        """What went wrong and what to do instead, for the model."""
        return self.message

    def to_dict(self) -> dict[str, Any]:
        """Return the error as JSON-safe data, without arguments, responses or messages."""
        from pydantic_core import to_jsonable_python

        names = ("code", "message", "tool_name", "feedback", *self._figures)
        data = {name: getattr(self, name) for name in names}
        safe: dict[str, Any] = to_jsonable_python(
            data, inf_nan_mode="null", bytes_mode="base64", fallback=_jsonable
        )
        return {name: None if value == math.inf else value for name, value in safe.items()}

    def __copy__(self) -> Self:
        twin: Self = _rebuild(type(self), self.args)
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value if _pickles(value) else None for name, value in vars(self).items()}
        return _rebuild, (type(self), self.args), state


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


class CircuitOpenError(AgentGuardError):
    """The tool keeps failing, so it is not being called.

    Attributes:
        recovery_in: Seconds until the next probe.
    """

    code = "circuit_open"
    _figures = ("recovery_in",)

    def __init__(self, message: str, *, tool_name: str = "", recovery_in: float) -> None:
        super().__init__(message, tool_name=tool_name)
        self.recovery_in = recovery_in

    @property
    def feedback(self) -> str:
        return (
            f"'{self.tool_name}' is unavailable after repeated failures. "
            f"Do not call it for {_span(self.recovery_in)}; {_CARRY_ON}"
        )


class BudgetExceededError(AgentGuardError):
    """The call does not fit a budget.

    Attributes:
        spent: What is spent or reserved. For `"cost_per_call"`, the price of this call.
        limit: The limit, in the same unit.
        resource: `"cost"`, `"cost_per_call"`, `"tool_calls"`, `"requests"`, `"input_tokens"`,
            `"output_tokens"` or `"total_tokens"`.
        scope: Whose budget it is: `"session"`, `"tenant"`, `"tool"`, `"key"` or `"all"`.
        session_key: The key of the session that the budget was given to, if any.
    """

    code = "budget_exceeded"
    _figures = ("spent", "limit", "resource", "scope")

    def __init__(
        self,
        message: str,
        *,
        tool_name: str = "",
        spent: float,
        limit: float,
        resource: str = "cost",
        scope: str = "all",
        session_key: str | None = None,
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.spent = spent
        self.limit = limit
        self.resource = resource
        self.scope = scope
        self.session_key = session_key

    @property
    def ends_the_run(self) -> bool:
        """Whether the spent budget is that of a session around the code that asks.

        That of a session inside a tool is not, and a limit for each call leaves room for others.
        """
        session = current_session()
        keys = [around.key for around in session.outwards()] if session else []
        return self.session_key in keys and self.resource != "cost_per_call"

    @property
    def feedback(self) -> str:
        if self.resource == "cost_per_call":
            return f"This call to '{self.tool_name}' costs too much. Ask for less, {_CARRY_ON}"
        return (
            f"'{self.tool_name}' did not run: its {self.resource.replace('_', ' ')} budget is "
            "used up. Do not call it again; answer with what you have."
        )


class RateLimitError(AgentGuardError):
    """The tool is being called too fast.

    Attributes:
        retry_after: After sleeping this many seconds, a lone caller succeeds. It is infinite
            for a request that is larger than the bucket.
    """

    code = "rate_limited"
    _figures = ("retry_after",)

    def __init__(self, message: str, *, tool_name: str = "", retry_after: float) -> None:
        super().__init__(message, tool_name=tool_name)
        self.retry_after = retry_after

    @property
    def feedback(self) -> str:
        if self.retry_after == math.inf:
            return f"This request is too large for the rate limit of '{self.tool_name}'. Send less."
        return (
            f"'{self.tool_name}' is rate limited. "
            f"Wait {_span(self.retry_after)} before you call it again, {_CARRY_ON}"
        )


class ToolTimeoutError(AgentGuardError, builtins.TimeoutError):
    """An attempt ran past `timeout`, or the call past `deadline`.

    Attributes:
        timeout: The limit that ran out, in seconds.
        started: False if the time ran out while the call was still waiting to run.
    """

    code = "timeout"
    _figures = ("timeout", "started")
    is_failure = True
    """False if a stream's reader used up the deadline, which is no fault of the tool."""

    def __init__(
        self, message: str, *, tool_name: str = "", timeout: float, started: bool = True
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.timeout = timeout
        self.started = started

    @property
    def feedback(self) -> str:
        advice = _MAY_HAVE_ACTED if self.started else f"Try again later, {_CARRY_ON}"
        return f"'{self.tool_name}' timed out after {self.timeout:g} s. {advice}"


class ConcurrencyLimitError(AgentGuardError):
    """Too many calls are in progress.

    Attributes:
        max_running: How many may run at once.
        max_queued: How many may wait.
    """

    code = "concurrency_limited"
    _figures = ("max_running", "max_queued")

    def __init__(
        self, message: str, *, tool_name: str = "", max_running: int, max_queued: int = 0
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.max_running = max_running
        self.max_queued = max_queued

    @property
    def feedback(self) -> str:
        return f"'{self.tool_name}' is busy. Make fewer calls at once, and try again shortly."


class LoopDetectedError(AgentGuardError):
    """The session keeps making calls that bring nothing new.

    Attributes:
        repeats: How often the cycle has run, or how many calls have failed in a row.
        cycle: The names of the tools involved, in order.
    """

    code = "loop_detected"
    _figures = ("repeats", "cycle")

    def __init__(
        self, message: str, *, tool_name: str = "", repeats: int, cycle: Sequence[str] = ()
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.repeats = repeats
        self.cycle = list(cycle)

    @property
    def feedback(self) -> str:
        return (
            f"{self.message}. Do not repeat it: try a different approach, "
            "or tell the user what you have found."
        )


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


class FallbackExceptionGroup(AgentGuardError, ExceptionGroup[Exception]):
    """The tool and all of its fallbacks failed.

    Attributes:
        exceptions: Every error, the tool's first.
    """

    code = "fallbacks_failed"
    _figures = ("exceptions",)

    def __new__(cls, message: str, exceptions: Sequence[Exception], *, tool_name: str = "") -> Self:
        return ExceptionGroup.__new__(cls, message, exceptions)

    # ExceptionGroup's own `message` is read-only, which AgentGuardError.__init__ would trip on.
    def __init__(
        self, message: str, exceptions: Sequence[Exception], *, tool_name: str = ""
    ) -> None:
        ExceptionGroup.__init__(self, message, exceptions)
        self.tool_name = tool_name

    def derive(self, exceptions: Sequence[Exception], /) -> Self:  # type: ignore[override]
        return type(self)(self.message, exceptions, tool_name=self.tool_name)

    def __reduce__(self) -> tuple[Any, ...]:
        members = [e if _pickles(e) else Exception(describe_error(e)) for e in self.exceptions]
        return _rebuild, (type(self), (self.message, members)), vars(self)

    @property
    def feedback(self) -> str:
        return (
            f"'{self.tool_name}' and its fallbacks all failed "
            f"({describe_error(self.exceptions[0])}). Do not call it again now; {_CARRY_ON}"
        )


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


class StoreUnavailableError(AgentGuardError):
    """The shared store did not answer, and the call cannot safely run without it."""

    code = "store_unavailable"

    @property
    def feedback(self) -> str:
        return f"'{self.tool_name}' cannot run just now. Try again later, {_CARRY_ON}"


HallucinationError = AnomalousResponseError
TimeoutError = ToolTimeoutError


def _span(seconds: float) -> str:
    whole = max(1, math.ceil(seconds))
    return "1 second" if whole == 1 else f"{whole} seconds"


def _jsonable(value: Any) -> Any:
    if isinstance(value, BaseException):
        return describe_error(value)
    return dataclasses.asdict(value) if dataclasses.is_dataclass(type(value)) else str(value)


def _rebuild(cls: type[AgentGuardError], args: tuple[Any, ...]) -> Any:
    error = cls.__new__(cls, *args)
    error.args = args
    return error


def _pickles(value: Any) -> bool:
    """Whether `value` survives pickling. An error must arrive even if its response cannot."""
    import pickle

    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True
