"""Decides whose fault an error is. Retry, breaker, fallback and at-most-once all ask here."""

import enum
from typing import NamedTuple, TypeGuard

from agentguard._support import frameworks
from agentguard._support.redaction import describe_error
from agentguard.core import http_errors
from agentguard.core.call import STARTED, ToolCall
from agentguard.errors import (
    AgentGuardError,
    AnomalousResponseError,
    ApprovalRequired,
    CircuitOpenError,
    ConcurrencyLimitError,
    ConfigurationError,
    ModelRetry,
    RateLimitError,
    ToolTimeoutError,
    UnexpectedModelBehavior,
    ValidationError,
)


class Outcome(enum.Enum):
    FAILED = "failed"
    """The tool, or what it depends on, is not working."""
    DECLINED = "declined"
    """The tool works, and its answer is an error: a 404, an `ignore=` type, `ModelRetry`."""
    REFUSED = "refused"
    """A guard stopped the call before its body ran."""
    INTERRUPTED = "interrupted"
    """No verdict on the tool: cancellation, control flow, or a fault in the program's set-up."""


class Verdict(NamedTuple):
    outcome: Outcome
    may_have_acted: bool = False
    """A timeout or a rejected response: only an idempotent tool may be tried again."""
    did_not_act: bool = False
    """If the body raised this, it surely had no effect."""


class CarriedStopIteration(Exception):
    """Carries a tool's `StopIteration`, which would become a `RuntimeError` in a coroutine."""

    def __init__(self, error: StopIteration) -> None:
        self.error = error


def original(error: BaseException) -> BaseException:
    """Return the error as the tool raised it."""
    return error.error if isinstance(error, CarriedStopIteration) else error


def classify(error: BaseException, call: ToolCall) -> Verdict:
    """Judge the error that ended the call's latest attempt."""
    error = original(error)
    if not isinstance(error, Exception) or isinstance(error, ConfigurationError):
        return Verdict(Outcome.INTERRUPTED)
    if frameworks.is_control_flow(error):
        outcome = Outcome.DECLINED if frameworks.is_feedback(error) else Outcome.INTERRUPTED
        return Verdict(outcome, did_not_act=frameworks.stops_before_acting(error))
    if isinstance(error, AgentGuardError) and not isinstance(error, ExceptionGroup):
        return _classify_ours(error)
    if call.stage == STARTED:  # The body has answered, so this comes from a validator or a layer.
        return Verdict(Outcome.INTERRUPTED, may_have_acted=True)
    # The tool may have caught a timeout or a rejected result, and raised something else.
    in_doubt = http_errors.timed_out(error) or any(map(_is_rejection, http_errors.causes(error)))
    if isinstance(error, (ModelRetry, *call.tool.ignore)) or _is_a_bad_call(error, call):
        return Verdict(Outcome.DECLINED, in_doubt, did_not_act=not in_doubt)
    if isinstance(error, ExceptionGroup):
        return _classify_group(error, call)
    if (status := http_errors.status_of(error)) is None:
        return Verdict(
            Outcome.FAILED, in_doubt, not in_doubt and http_errors.never_connected(error)
        )
    return Verdict(
        Outcome.FAILED if status >= 500 or status in (408, 429) else Outcome.DECLINED,
        in_doubt,
        did_not_act=not in_doubt and status < 500 and status not in (408, 409),
    )


def ending_of(error: BaseException, call: ToolCall) -> tuple[Outcome, str]:
    """Return how to report the error that ended a call: its outcome, and its code or type."""
    error = original(error)
    outcome, may_have_acted, _ = classify(error, call)
    has_crashed = outcome is Outcome.INTERRUPTED and may_have_acted  # In a validator or a layer.
    code = error.code if isinstance(error, AgentGuardError) else type(error).__name__
    return Outcome.FAILED if has_crashed else outcome, code


def is_failure(error: BaseException, call: ToolCall) -> bool:
    return classify(error, call).outcome is Outcome.FAILED


def calls_for_fallback(error: BaseException, call: ToolCall) -> bool:
    """Whether a fallback may serve. It never gets around validation, approval or a budget."""
    if call.has_yielded or (call.tool.has_approval and not call.is_approved):
        return False
    is_overload = isinstance(error, CircuitOpenError | RateLimitError | ConcurrencyLimitError)
    waited_too_long = isinstance(error, ToolTimeoutError)
    return is_overload or waited_too_long or is_failure(error, call)


def feedback_for(error: BaseException) -> str:
    """Return what to tell the model about any error of a tool call.

    A guard's error gives its `feedback`, and `ModelRetry` its message. Anything else is cut down
    to its type and first line, with credentials and file paths redacted.
    """
    if isinstance(error, AgentGuardError):
        return error.feedback
    if isinstance(error, ModelRetry) or frameworks.is_feedback(error):
        return str(error)
    advice = (
        "It may have taken effect, so check before you repeat it."
        if http_errors.timed_out(error)
        else "Change the call or try another way; if nothing works, tell the user."
    )
    return f"The tool failed: {describe_error(error).rstrip('.')}. {advice}"


def signal_in(error: BaseException) -> BaseException | None:
    """Return what is meant for the program rather than the model, also from an exception group.

    That is `ApprovalRequired`, a `ConfigurationError`, or a framework's control flow.
    """
    if isinstance(error, BaseExceptionGroup):
        return next((s for s in map(signal_in, error.exceptions) if s is not None), None)
    steers = frameworks.is_control_flow(error) and not frameworks.is_feedback(error)
    return error if steers or isinstance(error, ApprovalRequired | ConfigurationError) else None


def _is_a_bad_call(error: Exception, call: ToolCall) -> bool:
    """Whether the arguments did not fit the signature, as can happen with validation off."""
    if isinstance(error, TypeError):
        try:
            call.tool.parameters.bind(*call.args, **call.kwargs)
        except TypeError:
            return True
    return False


def _is_rejection(error: BaseException) -> TypeGuard[AnomalousResponseError | ValidationError]:
    is_output = isinstance(error, ValidationError) and error.stage == "output"
    return is_output or isinstance(error, AnomalousResponseError)


def _classify_ours(error: AgentGuardError) -> Verdict:
    if _is_rejection(error) or (isinstance(error, ToolTimeoutError) and error.started):
        return Verdict(Outcome.FAILED if error.is_failure else Outcome.DECLINED, True)
    if isinstance(error, UnexpectedModelBehavior):
        return Verdict(Outcome.FAILED, may_have_acted=True)
    return Verdict(Outcome.REFUSED)


def _classify_group(group: ExceptionGroup[Exception], call: ToolCall) -> Verdict:
    verdicts = [classify(member, call) for member in group.exceptions]
    outcomes = {verdict.outcome for verdict in verdicts}
    gravest = (Outcome.INTERRUPTED, Outcome.FAILED, Outcome.DECLINED, Outcome.REFUSED)
    return Verdict(
        next(outcome for outcome in gravest if outcome in outcomes),
        may_have_acted=any(verdict.may_have_acted for verdict in verdicts),
    )
