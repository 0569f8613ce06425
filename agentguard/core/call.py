"""One call of a guarded tool. Its private fields are for `core` alone."""

import logging
from collections.abc import Iterator
from typing import Any

from agentguard._support.entries import current_session
from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK
from agentguard._support.redaction import describe_error
from agentguard.core.attempt import WAITING, Attempt
from agentguard.core.context import CURRENT
from agentguard.core.events import emit
from agentguard.core.session import Session
from agentguard.core.stopwatch import Stopwatch, least
from agentguard.core.tool import Tool
from agentguard.errors import AgentGuardError, PermissionDeniedError


class ToolCall:
    """One call of a guarded tool, across all of its attempts.

    Attributes:
        tool: The facts about the tool.
        args: The positional arguments that the tool will get.
        kwargs: The keyword arguments that it will get.
        session: The session that the call was made in, or None.
        breaches: The rules of `allow=` that it breaks, if a person is asked about them.
    """

    # There is no __init__, which the interpreter reaches by a path twice as slow.
    __slots__ = (
        "__dict__",
        "_caller",
        "_first",
        "_later",
        "_result",
        "args",
        "kwargs",
        "session",
        "tool",
    )
    tool: Tool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    session: Session | None
    _caller: "ToolCall | Attempt | None"
    _first: Attempt | None
    _later: tuple[Attempt, ...]
    _result: Any

    breaches: tuple[PermissionDeniedError, ...] = ()
    _fallback: "ToolCall | None" = None
    _stopwatch: Stopwatch | None = None
    _id: str | None = None
    _idempotency_key: str | None = None
    _has_ended = False
    _is_off_loop = False

    @property
    def tool_name(self) -> str:
        return self.tool.name

    @property
    def call_id(self) -> str:
        """Unique to this call."""
        return self._id or vars(self).setdefault("_id", unique_id())

    @property
    def arguments(self) -> dict[str, Any]:
        """Every parameter by name, with defaults filled in, and with `**kwargs` spread out."""
        return self.tool.parameters.bind(*self.args, **self.kwargs)

    @property
    def inputs(self) -> dict[str, Any]:
        """`arguments` without `self` and a framework's injected context."""
        parameters = self.tool.parameters
        arguments = parameters.bind(*self.args, **self.kwargs)
        for name in parameters.hidden:
            del arguments[name]
        return arguments

    @property
    def deps(self) -> Any:
        """The session's `deps`, or None."""
        return None if self.session is None else self.session.deps

    @property
    def idempotency_key(self) -> str:
        """The same in every attempt, and under `at_most_once` in every duplicate too."""
        return self._idempotency_key or self.call_id

    @idempotency_key.setter
    def idempotency_key(self, key: str) -> None:
        self._idempotency_key = key

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        """Its attempts so far, those that were refused too."""
        return () if self._first is None else (self._first, *self._later)

    @property
    def attempt(self) -> Attempt | None:
        """The attempt that the running code is in, or else the latest. None before the first."""
        if not self._later:
            return self._first
        around = (attempt for call, attempt in _lineage(CURRENT.get()) if call is self)
        return next(around, self._later[-1])

    @property
    def retry(self) -> int:
        """0 in the first attempt, 1 in the second, and so on."""
        return attempt.number if (attempt := self.attempt) else 0

    @property
    def parent(self) -> "ToolCall | None":
        """The guarded call that made this one, or None."""
        return next((call for call, _ in callers_of(self)), None)

    @property
    def time_left(self) -> float | None:
        """Seconds until a timeout or deadline, of this call or one around it. None if no limit."""
        left = own_time_left(self, self.attempt)
        for call, attempt in callers_of(self):
            left = least(left, own_time_left(call, attempt))
        return left

    def outwards(self) -> Iterator["ToolCall"]:
        """Yield this call, then each one that it was made from."""
        yield self
        yield from (call for call, _ in callers_of(self))

    def refuse(self, error: AgentGuardError) -> None:
        """Raise `error`, or only report it if the guard is in `mode="observe"`."""
        if not self.tool.observing:
            raise error
        emit("would_refuse", self, logging.WARNING, code=error.code, error=describe_error(error))

    def __repr__(self) -> str:
        return f"ToolCall({self.tool_name!r}, retry={self.retry})"


def current_call() -> ToolCall | None:
    """Return the guarded call that is running, or None outside of one."""
    return next((call for call, _ in _lineage(CURRENT.get())), None)


def new_call(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolCall:
    """Describe a call from here, without making it. It is for asking a user's callback."""
    call = ToolCall()
    call.tool, call.args, call.kwargs = tool, args, kwargs
    call.session, call._caller = current_session(), CURRENT.get()
    call._first, call._later = None, ()
    return call


def open_attempt(call: ToolCall) -> Attempt:
    """Begin the call's next attempt. Others may still be running."""
    attempt = Attempt()
    attempt.stage, attempt.cost = WAITING, 0
    if call._first is None:
        call._first = attempt
        return attempt
    with LOCK:
        call._later += (attempt,)
        attempt.number, attempt._call, call._fallback = len(call._later), call, None
    CURRENT.set(attempt)  # The driver puts back what was there before the call.
    return attempt


def attempt_of(call: ToolCall) -> Attempt:
    """Return the running attempt, for a layer that runs inside one."""
    attempt = call.attempt if call._later else call._first
    assert attempt is not None, "this layer needs per_attempt = True"
    return attempt


def callers_of(call: ToolCall) -> Iterator[tuple[ToolCall, Attempt | None]]:
    """Yield each call that this one was made from, with the attempt that made it."""
    return _lineage(call._caller)


def own_time_left(call: ToolCall, attempt: Attempt | None) -> float | None:
    stopwatch = call._stopwatch
    return None if stopwatch is None else stopwatch.left(attempt.ends_at if attempt else None)


def fallback_of(call: ToolCall) -> ToolCall | None:
    """Return the call of the function that has taken over, if one has."""
    return call._fallback


def _lineage(link: ToolCall | Attempt | None) -> Iterator[tuple[ToolCall, Attempt | None]]:
    while link is not None:
        call, attempt = (link._call, link) if isinstance(link, Attempt) else (link, link._first)
        yield call, attempt
        link = call._caller
