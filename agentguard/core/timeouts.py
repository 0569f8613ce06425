"""Enforces a time limit on an attempt: an async one is cancelled, and a sync one abandoned."""

import copy
from typing import Any

from agentguard.core.attempt import STARTED, Attempt
from agentguard.core.call import ToolCall, new_call, open_attempt
from agentguard.core.deadlines import out_of_time, stopwatch_of
from agentguard.core.layer import Handler
from agentguard.core.stopwatch import Stopwatch, least
from agentguard.core.threads import abandon_when_late
from agentguard.errors import ToolTimeoutError


def under_deadline(inner: Handler, seconds: float) -> Handler:
    """Return a handler that starts the call's deadline, the first time that it runs."""

    async def run(call: ToolCall) -> Any:
        stopwatch = stopwatch_of(call)
        if stopwatch.deadline_at is None:
            stopwatch.deadline_at = stopwatch.now() + seconds
        stopwatch.under_deadline += 1
        try:
            return await inner(call)
        finally:
            # A task that the tool left running is not bound by it. An abandoned thread is.
            attempt = call.attempt
            if attempt is None or attempt.unfinished is None or call.tool.is_async:
                stopwatch.under_deadline -= 1

    return run


def continuation_of(call: ToolCall) -> ToolCall:
    """Return a call to time the reading of what this one has returned, under the same deadline."""
    later = new_call(call.tool, (), {})
    later._caller, later._stopwatch = None, copy.copy(call._stopwatch)
    open_attempt(later)
    return later


def in_time(inner: Handler, seconds: float | None, *, is_async: bool) -> Handler:
    """Return a handler that ends `inner` after this many seconds, or at the call's deadline."""

    def start(call: ToolCall, attempt: Attempt) -> float:
        """Return the seconds that the attempt has."""
        if (stopwatch := call._stopwatch) is None:
            stopwatch = call._stopwatch = Stopwatch()
        if seconds is not None and not stopwatch.under_deadline:
            attempt.ends_at = stopwatch.now() + seconds
            return seconds
        if (left := stopwatch.left()) == 0:
            if not attempt.has_yielded:
                raise out_of_time(call, "its turn")
            error = expire(call, attempt)
            error.is_failure = False
            raise error
        if seconds is not None:
            attempt.ends_at = stopwatch.now() + seconds
        return least(left, seconds) or 0.0

    def expire(call: ToolCall, attempt: Attempt) -> ToolTimeoutError:
        attempt.stage = STARTED  # Whatever it raised on being cancelled, it may have acted.
        stopwatch, ends_at = stopwatch_of(call), attempt.ends_at
        deadline_at = stopwatch.deadline_at if stopwatch.under_deadline else None
        if seconds is None or least(deadline_at, ends_at) == deadline_at is not None:
            limit, length = "deadline", call.tool.options["deadline"]
        else:
            limit, length = "timeout", seconds
        return ToolTimeoutError(
            f"'{call.tool_name}' did not answer within its {limit} of {length:g} s",
            tool_name=call.tool_name,
            timeout=length,
        )

    if not is_async:
        return abandon_when_late(inner, start, expire)
    from agentguard.core.alarms import cancel_when_late  # It loads asyncio.

    return cancel_when_late(inner, start, expire)
