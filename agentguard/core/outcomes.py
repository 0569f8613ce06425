"""Judges an error in the light of how far its attempt got."""

from agentguard.core import clock
from agentguard.core.call import STARTED, ToolCall
from agentguard.errors import (
    AgentGuardError,
    CircuitOpenError,
    ConcurrencyLimitError,
    RateLimitError,
    ToolTimeoutError,
)
from agentguard.failures import Effect, Outcome, Verdict, judge


class CarriedStopIteration(Exception):
    """Carries a tool's `StopIteration`, which would become a `RuntimeError` in a coroutine."""

    def __init__(self, error: StopIteration) -> None:
        self.error = error


def original(error: BaseException) -> BaseException:
    """Return the error as the tool raised it."""
    return error.error if isinstance(error, CarriedStopIteration) else error


def classify(error: BaseException, call: ToolCall) -> Verdict:
    """Judge the error that ended the call's latest attempt."""
    error, tool = original(error), call.tool
    if isinstance(error, TypeError) and call.stage != STARTED and not _fits(call):
        return Verdict(Outcome.DECLINED, Effect.NONE)
    is_model_call = getattr(getattr(tool, "price", None), "is_model_call", False)
    verdict = judge(error, clock.wall(), tool.ignore, asks_a_model=is_model_call)
    is_foreign = not isinstance(error, AgentGuardError) and verdict.outcome is Outcome.FAILED
    if call.stage == STARTED and is_foreign:  # The body has answered; a validator has crashed.
        return Verdict(Outcome.INTERRUPTED, Effect.POSSIBLE)
    return verdict


def ending_of(error: BaseException, call: ToolCall) -> tuple[Outcome, str]:
    """Return how to report the error that ended a call: its outcome, and its code or type."""
    error = original(error)
    outcome, effect, *_ = classify(error, call)
    has_crashed = outcome is Outcome.INTERRUPTED and effect is Effect.POSSIBLE
    code = error.code if isinstance(error, AgentGuardError) else type(error).__name__
    return Outcome.FAILED if has_crashed else outcome, code


def is_failure(error: BaseException, call: ToolCall) -> bool:
    return classify(error, call).is_unwell


def calls_for_fallback(error: BaseException, call: ToolCall) -> bool:
    """Whether a fallback may serve. It never gets around validation, approval or a budget."""
    if call.has_yielded or (call.tool.has_approval and not call.is_approved):
        return False
    is_overload = isinstance(error, CircuitOpenError | RateLimitError | ConcurrencyLimitError)
    waited_too_long = isinstance(error, ToolTimeoutError)
    return is_overload or waited_too_long or classify(error, call).suits_fallback


def _fits(call: ToolCall) -> bool:
    """Whether the arguments fit the signature, as they may not with validation off."""
    try:
        call.tool.parameters.bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True
