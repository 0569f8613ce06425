"""Errors for a call that a limit, or the store behind one, has stopped."""

import builtins
import math
from collections.abc import Sequence
from typing import Any, Self

from agentguard._support.redaction import describe_error
from agentguard.errors.base import (
    CARRY_ON,
    MAY_HAVE_ACTED,
    AgentGuardError,
    rebuild,
    span,
    survives_pickling,
)


class CircuitOpenError(AgentGuardError):
    """The tool keeps failing, so it is not being called.

    Attributes:
        recovery_in: Seconds until the next probe. It is infinite while the breaker is held open.
    """

    code = "circuit_open"
    _figures = ("recovery_in",)

    def __init__(self, message: str, *, tool_name: str = "", recovery_in: float) -> None:
        super().__init__(message, tool_name=tool_name)
        self.recovery_in = recovery_in

    @property
    def feedback(self) -> str:
        if self.recovery_in == math.inf:
            return f"'{self.tool_name}' has been switched off. Do not call it again; {CARRY_ON}"
        return (
            f"'{self.tool_name}' is unavailable after repeated failures. "
            f"Do not call it for {span(self.recovery_in)}; {CARRY_ON}"
        )


class RateLimitError(AgentGuardError):
    """The tool is being called too fast.

    Attributes:
        retry_after: After sleeping this many seconds, a lone caller succeeds. It is infinite
            for a request that is larger than the bucket.
    """

    code = "rate_limited"
    _figures = ("retry_after",)

    def __init__(self, message: str, *, tool_name: str = "", retry_after: float) -> None:
        super().__init__(message, tool_name=tool_name)
        self.retry_after = retry_after

    @property
    def feedback(self) -> str:
        if self.retry_after == math.inf:
            return f"This request is too large for the rate limit of '{self.tool_name}'. Send less."
        return (
            f"'{self.tool_name}' is rate limited. "
            f"Wait {span(self.retry_after)} before you call it again, {CARRY_ON}"
        )


class ConcurrencyLimitError(AgentGuardError):
    """Too many calls are in progress.

    Attributes:
        max_running: How many may run at once.
        max_queued: How many may wait.
    """

    code = "concurrency_limited"
    _figures = ("max_running", "max_queued")

    def __init__(
        self, message: str, *, tool_name: str = "", max_running: int, max_queued: int = 0
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.max_running = max_running
        self.max_queued = max_queued

    @property
    def feedback(self) -> str:
        return f"'{self.tool_name}' is busy. Make fewer calls at once, and try again shortly."


class ToolTimeoutError(AgentGuardError, builtins.TimeoutError):
    """An attempt ran past `timeout`, or the call past `deadline`.

    Attributes:
        timeout: The limit that ran out, in seconds.
        started: False if the time ran out while the call was still waiting to run.
    """

    code = "timeout"
    _figures = ("timeout", "started")
    is_failure = True
    """False if a stream's reader used up the deadline, which is no fault of the tool."""

    def __init__(
        self, message: str, *, tool_name: str = "", timeout: float, started: bool = True
    ) -> None:
        super().__init__(message, tool_name=tool_name)
        self.timeout = timeout
        self.started = started

    @property
    def feedback(self) -> str:
        advice = MAY_HAVE_ACTED if self.started else f"Try again later, {CARRY_ON}"
        return f"'{self.tool_name}' timed out after {self.timeout:g} s. {advice}"


class StoreUnavailableError(AgentGuardError):
    """The shared store did not answer or has lost data, and the call cannot safely run."""

    code = "store_unavailable"

    @property
    def feedback(self) -> str:
        return f"'{self.tool_name}' cannot run just now. Try again later, {CARRY_ON}"


class FallbackExceptionGroup(AgentGuardError, ExceptionGroup[Exception]):
    """The tool and all of its fallbacks failed.

    Attributes:
        exceptions: Every error, the tool's first.
    """

    code = "fallbacks_failed"
    _figures = ("exceptions",)

    def __new__(cls, message: str, exceptions: Sequence[Exception], *, tool_name: str = "") -> Self:
        return ExceptionGroup.__new__(cls, message, exceptions)

    # ExceptionGroup's own `message` is read-only, which AgentGuardError.__init__ would trip on.
    def __init__(
        self, message: str, exceptions: Sequence[Exception], *, tool_name: str = ""
    ) -> None:
        ExceptionGroup.__init__(self, message, exceptions)
        self.tool_name = tool_name

    def derive(self, exceptions: Sequence[Exception], /) -> Self:  # type: ignore[override]
        return type(self)(self.message, exceptions, tool_name=self.tool_name)

    def __reduce__(self) -> tuple[Any, ...]:
        members = [
            e if survives_pickling(e) else Exception(describe_error(e)) for e in self.exceptions
        ]
        return rebuild, (type(self), (self.message, members)), vars(self)

    @property
    def feedback(self) -> str:
        return (
            f"'{self.tool_name}' and its fallbacks all failed "
            f"({describe_error(self.exceptions[0])}). Do not call it again now; {CARRY_ON}"
        )
