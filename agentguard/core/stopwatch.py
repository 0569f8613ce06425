"""A call's own time, which stands still while a person decides."""

from agentguard.core.runtime import RUNTIME


class Stopwatch:
    """Only a call that has a time limit has one.

    Attributes:
        deadline_at: When its deadline runs out, once that has begun.
        under_deadline: How many runs of its layers the deadline now applies to.
    """

    deadline_at: float | None = None
    under_deadline = 0
    _pauses = 0
    _paused_at = _paused_for = 0.0

    def now(self) -> float:
        return (self._paused_at if self._pauses else RUNTIME.clock.ticks()) - self._paused_for

    def pause(self) -> None:
        if not self._pauses:
            self._paused_at = RUNTIME.clock.ticks()
        self._pauses += 1

    def resume(self) -> None:
        if self._pauses == 1:
            self._paused_for += RUNTIME.clock.ticks() - self._paused_at
        self._pauses -= 1

    def left(self, attempt_ends_at: float | None = None) -> float | None:
        """Return the seconds until the deadline, or until that moment if it is sooner."""
        moment = least(self.deadline_at if self.under_deadline else None, attempt_ends_at)
        return None if moment is None else max(0.0, moment - self.now())


def least(first: float | None, second: float | None) -> float | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)
