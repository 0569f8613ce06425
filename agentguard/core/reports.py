"""Counts each call's ending, and shows the call to those who listen or watch."""

import functools
import logging
from typing import Any

from agentguard._support import log
from agentguard._support.locking import LOCK
from agentguard._support.redaction import describe_error
from agentguard.core.call import ToolCall
from agentguard.core.events import emit, is_heard
from agentguard.core.layer import Handler
from agentguard.core.runtime import RUNTIME
from agentguard.core.sync import original
from agentguard.core.verdicts import ending_of
from agentguard.errors import AgentGuardError
from agentguard.failures import Outcome

_ENDINGS = {
    "failed": ("call_failed", logging.WARNING),
    "declined": ("call_declined", logging.INFO),
    "refused": ("call_refused", logging.INFO),
    "interrupted": ("call_interrupted", logging.DEBUG),
}


def observed(handler: Handler, call: ToolCall) -> Any:
    """Run the chain inside the watchers, and tell the listeners if it succeeds."""
    if is_heard(call):
        handler = functools.partial(_announced, handler)
    for watcher in RUNTIME.watchers:
        handler = functools.partial(watcher, proceed=handler)
    return handler(call)


def report_error(call: ToolCall, error: BaseException) -> None:
    """Count and announce the error that ended a call."""
    outcome, code = ending_of(call, error)
    tally = RUNTIME.tallies[call.tool.name]
    with LOCK:
        if outcome is Outcome.REFUSED:
            tally.refusals[code] += 1
        elif outcome is Outcome.FAILED:
            tally.failures += 1
    name, level = _ENDINGS[outcome.value]
    if is_heard(call) or log.wants(level):
        described = describe_error(original(error))
        emit(name, call, level, code=code, error=described, attempts=_attempts(call))


def report_bad_arguments(error: AgentGuardError) -> None:
    """Count and announce a model's call whose arguments were refused before it reached a guard."""
    tally = RUNTIME.tallies[error.tool_name]
    with LOCK:
        tally.calls += 1
        tally.refusals[error.code] += 1
    emit("arguments_refused", None, logging.INFO, tool=error.tool_name, code=error.code)


async def _announced(handler: Handler, call: ToolCall) -> Any:
    began = RUNTIME.clock.now()
    value = await handler(call)
    elapsed = RUNTIME.clock.now() - began
    emit("call_succeeded", call, logging.DEBUG, elapsed=elapsed, attempts=_attempts(call))
    return value


def _attempts(call: ToolCall) -> int:
    return len(call._later) + 1
