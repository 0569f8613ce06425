"""How a call ended, in the words that spans, traces and captured calls share."""

from agentguard.core.call import WAITING, ToolCall
from agentguard.core.errors import AgentGuardError
from agentguard.core.outcomes import Outcome, classify, original

SUCCEEDED = "succeeded"
OUTCOMES = (SUCCEEDED, *(outcome.value for outcome in Outcome))

BY_FALLBACK = "fallback"
REUSED = "reused"
"""The answer came from the cache, or from an earlier call with the same key."""

IMPLIED_EVENTS = frozenset(
    {"call_succeeded", "call_failed", "call_declined", "call_refused", "call_interrupted"}
)
"""Events that say no more than the call's ending does."""


def ending_of(call: ToolCall, error: BaseException | None) -> tuple[str, str]:
    """Return the outcome, and a code for the error or for who answered in the tool's place."""
    if error is None:
        if call.stand_in is not None:
            return SUCCEEDED, BY_FALLBACK
        return SUCCEEDED, "" if call.stage else REUSED
    error = original(error)
    code = error.code if isinstance(error, AgentGuardError) else type(error).__name__
    return classify(error, call).outcome.value, code


def attempts_of(call: ToolCall) -> int:
    """Return how often the tool's body began."""
    return call.retry + (call.stage != WAITING)


def session_of(call: ToolCall) -> tuple[str, str]:
    """Return the tenant, and the id of the nearest named session or else of the outermost one.

    An agent's run opens anonymous sessions inside the user's, which is the one they look for.
    """
    session = call.session
    if session is None:
        return "", ""
    tenant = session.tenant or ""
    while session.id is None and session.parent is not None:
        session = session.parent
    return tenant, session.id or session.key
