"""How a call ended, in the words that spans, traces and captured calls share."""

from agentguard.core import verdicts
from agentguard.core.call import ToolCall, fallback_of
from agentguard.core.events import Event
from agentguard.core.session import Session
from agentguard.failures import Outcome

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
        if fallback_of(call) is not None:
            return SUCCEEDED, BY_FALLBACK
        return SUCCEEDED, "" if attempts_of(call) else REUSED
    outcome, code = verdicts.ending_of(call, error)
    return outcome.value, code


def refused_early(event: Event) -> str | None:
    """Return the tool, if this tells of a call that a toolbox or an adapter kept from any guard."""
    if event.name == "unknown_tool":
        return "(unknown)"  # A model can make up any number of names.
    return event.tool_name if event.name == "arguments_refused" else None


def attempts_of(call: ToolCall) -> int:
    """Return how often the tool's body began."""
    return sum([attempt.started for attempt in call.attempts])


def cost_of(call: ToolCall) -> int:
    """Return what its attempts have been charged, in trillionths of a dollar."""
    return sum([attempt.cost for attempt in call.attempts])


def names_of(session: Session | None) -> tuple[str, str]:
    """Return the tenant, and the id of the nearest named session or else of the outermost one.

    An agent's run opens anonymous sessions inside the user's, which is the one they look for.
    """
    if session is None:
        return "", ""
    tenant = session.tenant or ""
    while session.id is None and session.parent is not None:
        session = session.parent
    return tenant, session.id or session.key
