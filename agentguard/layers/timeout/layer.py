"""Sets the moments at which a call runs out of time, and enforces them on each attempt."""

from typing import Any

from agentguard.core import clock
from agentguard.core.call import RAISED, ToolCall
from agentguard.core.layer import Handler
from agentguard.core.tool import Tool
from agentguard.errors import ToolTimeoutError
from agentguard.layers.timeout.threads import abandon_when_late


class Deadline:
    """Starts the clock for all of a call's attempts and waits."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            call.deadline = self._seconds
            call.deadline_at = clock.ticks() + self._seconds
            try:
                return await inner(call)
            finally:
                # A task that the tool left running is not bound by it. An abandoned thread is.
                if call.unfinished is None or tool.is_async:
                    call.deadline_at = None

        return run


class Timeout:
    """Ends an attempt, or the wait for a stream's item, at the timeout or the deadline."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        if not tool.is_async:
            return abandon_when_late(inner, tool, self._start, self._expire)
        from agentguard.layers.timeout.alarms import cancel_when_late  # It loads asyncio.

        return cancel_when_late(inner, self._start, self._expire)

    def _start(self, call: ToolCall) -> float:
        """Return the moment at which the attempt is late."""
        now = clock.ticks()
        deadline_at = call.deadline_at
        if deadline_at is not None and deadline_at <= now:
            if not call.has_yielded:
                raise call.out_of_time("its turn")
            error = self._expire(call)
            error.is_failure = False
            raise error
        if self._seconds is None:
            assert deadline_at is not None
            return deadline_at
        call.attempt_ends_at = ends_at = now + self._seconds
        return ends_at if deadline_at is None or ends_at < deadline_at else deadline_at

    def _expire(self, call: ToolCall) -> ToolTimeoutError:
        call.stage = RAISED
        ends_at, deadline_at = call.attempt_ends_at, call.deadline_at
        if deadline_at is not None and (ends_at is None or deadline_at <= ends_at):
            limit, seconds = "deadline", call.deadline
        else:
            limit, seconds = "timeout", self._seconds
        assert seconds is not None
        return ToolTimeoutError(
            f"'{call.tool_name}' did not answer within its {limit} of {seconds:g} s",
            tool_name=call.tool_name,
            timeout=seconds,
        )
