"""Cancels an async attempt that is late.

Most attempts end in time, so they share one timer for each event loop. Only those that are still
running when it rings get a timer of their own.
"""

import asyncio
import contextvars
import math
import threading
from collections.abc import Callable
from typing import Any

from agentguard.core.attempt import Attempt
from agentguard.core.call import ToolCall, attempt_of, own_time_left
from agentguard.core.layer import Handler
from agentguard.core.runtime import RUNTIME
from agentguard.core.waiting import needs_asyncio
from agentguard.errors import ToolTimeoutError

_this_thread = threading.local()


class _Alarms:
    """The attempts that are running on one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.rings_at = math.inf
        self.sharing: dict[Attempt, tuple[ToolCall, asyncio.Task[Any]]] = {}
        self.own_timers: dict[Attempt, asyncio.TimerHandle] = {}
        self._timer: asyncio.TimerHandle | None = None

    def ring_at(self, moment: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.rings_at = moment
        # An empty context, so that the timer does not keep this call's session alive.
        self._timer = self.loop.call_later(
            moment - RUNTIME.clock.ticks(), self._ring, context=contextvars.Context()
        )

    def stop_own_timer(self, attempt: Attempt) -> bool:
        """Return False if there is none, because it has gone off."""
        timer = self.own_timers.pop(attempt, None)
        if timer is not None:
            timer.cancel()
        return timer is not None

    def _ring(self) -> None:
        self.rings_at = math.inf
        while self.sharing:
            attempt, (call, task) = self.sharing.popitem()
            self._check(call, attempt, task)

    def _check(self, call: ToolCall, attempt: Attempt, task: asyncio.Task[Any]) -> None:
        if time_left := own_time_left(call, attempt):  # It began later, or its clock was stopped.
            self.own_timers[attempt] = self.loop.call_later(
                time_left, self._check, call, attempt, task
            )
        else:
            self.own_timers.pop(attempt, None)
            task.cancel()


def cancel_when_late(
    inner: Handler,
    start: Callable[[ToolCall, Attempt], float],
    expire: Callable[[ToolCall, Attempt], ToolTimeoutError],
) -> Handler:
    async def run(call: ToolCall) -> Any:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise needs_asyncio(call.tool.name) from None
        task = asyncio.current_task(loop)
        assert task is not None
        alarms = getattr(_this_thread, "alarms", None)
        if alarms is None or alarms.loop is not loop:
            alarms = _this_thread.alarms = _Alarms(loop)
        attempt = attempt_of(call)
        late_at = start(call, attempt) + RUNTIME.clock.ticks()
        if late_at < alarms.rings_at:
            alarms.ring_at(late_at)
        cancellations = task.cancelling()
        alarms.sharing[attempt] = call, task
        try:
            value = await inner(call)
        except BaseException as error:
            in_time = alarms.sharing.pop(attempt, None) or alarms.stop_own_timer(attempt)
            # If someone else has cancelled the task too, it stays a cancellation.
            only_ours = not in_time and task.uncancel() <= cancellations
            if only_ours and isinstance(error, asyncio.CancelledError | Exception):
                raise expire(call, attempt) from error
            raise
        else:
            if not (alarms.sharing.pop(attempt, None) or alarms.stop_own_timer(attempt)):
                task.uncancel()  # The tool caught our cancellation and answered after all.
            return value
        finally:
            attempt.ends_at = None

    return run
