"""Time limits: `timeout` for one attempt, and `deadline` for the whole call."""

from agentguard import kit
from agentguard.kit import Handler, Tool


class Deadline:
    """Starts the clock for all of a call's attempts and waits."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        return kit.under_deadline(inner, self._seconds)


class Timeout:
    """Ends an attempt, or the wait for a stream's item, at the timeout or the deadline."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        return kit.in_time(inner, self._seconds, is_async=tool.is_async)
