"""Judges an error in the light of how far its attempt got."""

from agentguard._support.frameworks import is_control_flow
from agentguard.core.attempt import RAISED, STARTED, Attempt
from agentguard.core.call import ToolCall, fallback_of
from agentguard.core.runtime import RUNTIME
from agentguard.core.sync import original
from agentguard.errors import (
    AgentGuardError,
    CircuitOpenError,
    ConcurrencyLimitError,
    ConfigurationError,
    RateLimitError,
    ToolTimeoutError,
)
from agentguard.failures import Effect, Outcome, Verdict, judge

_CRASHED = Verdict(Outcome.INTERRUPTED, Effect.POSSIBLE)
_NEVER_BEGAN = Verdict(Outcome.DECLINED, Effect.NONE)


def note_raised(call: ToolCall, attempt: Attempt, error: BaseException) -> None:
    """Record that the tool's body has raised. The verdict is given once, for all layers."""
    is_a_bad_call = isinstance(error, TypeError) and not _fits(call)
    attempt.verdict = _NEVER_BEGAN if is_a_bad_call else _judge(call, error)
    attempt.error, attempt.stage = error, RAISED


def verdict_on(call: ToolCall, error: BaseException) -> Verdict:
    """Return the verdict on an error that has come out of the rest of the chain."""
    error = original(error)
    if call._first is None and call._fallback is None:
        return _judge(call, error)
    fallback = fallback_of(call)
    attempts = call.attempts + (fallback.attempts if fallback else ())
    for attempt in attempts:
        if attempt.error is error and attempt.verdict is not None:
            return attempt.verdict
    has_answered = (call.attempt or attempts[-1]).stage == STARTED
    is_known = isinstance(error, AgentGuardError | ConfigurationError) or is_control_flow(error)
    if has_answered and isinstance(error, Exception) and not is_known:
        return _CRASHED  # So it comes from a validator or a layer.
    return _judge(call, error)


def ending_of(call: ToolCall, error: BaseException) -> tuple[Outcome, str]:
    """Return how to report the error that ended a call: its outcome, and its code or type."""
    error = original(error)
    verdict = verdict_on(call, error)
    code = error.code if isinstance(error, AgentGuardError) else type(error).__name__
    return Outcome.FAILED if verdict is _CRASHED else verdict.outcome, code


def calls_for_fallback(call: ToolCall, error: BaseException) -> bool:
    """Whether a fallback may serve. It never gets around validation, approval or a budget."""
    attempts = call.attempts + (call._fallback.attempts if call._fallback else ())
    awaits_approval = not attempts and call.tool.options.get("approval")
    if awaits_approval or any(attempt.has_yielded for attempt in attempts):
        return False
    is_overload = isinstance(error, CircuitOpenError | RateLimitError | ConcurrencyLimitError)
    waited_too_long = isinstance(error, ToolTimeoutError)
    return is_overload or waited_too_long or verdict_on(call, error).suits_fallback


def _judge(call: ToolCall, error: BaseException) -> Verdict:
    tool = call.tool
    return judge(error, RUNTIME.clock.wall(), tool.ignore, asks_a_model=tool.price.is_model_call)


def _fits(call: ToolCall) -> bool:
    """Whether the arguments fit the signature, as they may not with validation off."""
    try:
        call.tool.parameters.bind(*call.args, **call.kwargs)
    except TypeError:
        return False
    return True
