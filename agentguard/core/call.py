"""One call of a guarded tool."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final

from agentguard._support.entries import current_session
from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK
from agentguard._support.values import NO_VALUE
from agentguard.core import clock
from agentguard.core.context import CALL
from agentguard.core.session import Session
from agentguard.core.tool import Tool
from agentguard.errors import AgentGuardError, ToolTimeoutError

if TYPE_CHECKING:
    from agentguard.core.pricing import Bill
    from agentguard.core.streams import Source
    from agentguard.core.unfinished import Unfinished

# How far the latest attempt got. Plain integers, because an enum's members are slow to read.
WAITING: Final = 0
STARTED: Final = 1  # The body is running, or has answered.
RAISED: Final = 2
RAISED_WITHOUT_ACTING: Final = 3

_current_call, _current_session = CALL.get, current_session


class ToolCall:
    """One call of a guarded tool, across all of its attempts.

    Attributes:
        args: The positional arguments that the tool will get.
        kwargs: The keyword arguments that it will get.
        retry: 0 in the first attempt, 1 in the second, and so on.
        session: The session that the call was made in, or None.
        parent: The guarded call that made this one, or None.
        tool: The facts about the tool.
    """

    __slots__ = (
        "__dict__",
        "args",
        "kwargs",
        "parent",
        "result",
        "retry",
        "session",
        "stage",
        "tool",
    )
    tool: Tool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    session: Session | None
    parent: "ToolCall | None"
    retry: int
    stage: int
    result: Any

    # The rest have defaults on the class, so that a call pays only for what its layers set.
    cost = 0
    """What this call's attempts were charged, in trillionths of a dollar."""
    unfinished: "Unfinished | None" = None
    bill: "Bill | None" = None
    answer: Any = NO_VALUE
    """The attempt's result while it is being checked, or the last item of a finished stream."""
    source: "Source | None" = None
    stand_in: "ToolCall | None" = None
    """The call of the fallback that has taken over."""
    holding: tuple[str, ...] = ()
    """The lines that this call is first in, which a call that it makes must not wait in."""
    loop_history: object = None
    was_examined = False
    """Whether its arguments needed a close look, which may have changed them."""
    has_yielded = False
    is_approved = False
    has_ended = False
    started_earlier = False
    acted_earlier = False
    already_retried: tuple[BaseException, ...] = ()
    """Errors on which a guard inside this call has used up its retries."""
    deadline: float | None = None
    deadline_at: float | None = None
    attempt_ends_at: float | None = None
    detached = False
    """Whether the call is being finished away from its event loop."""
    provider_key: str | None = None
    _id: str | None = None
    _pauses = 0
    _paused_at = 0.0

    @property
    def tool_name(self) -> str:
        return self.tool.name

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
    def call_id(self) -> str:
        """Unique to this call."""
        with LOCK:
            self._id = self._id or unique_id()
        return self._id

    @property
    def idempotency_key(self) -> str:
        """The same in every attempt, and under `at_most_once` in every duplicate too."""
        return self.provider_key or self.call_id

    @property
    def is_async(self) -> bool:
        """Whether a layer must wait by awaiting rather than by blocking."""
        return self.tool.is_async and not self.detached

    @property
    def started(self) -> bool:
        """Whether the tool's body has begun, in any attempt."""
        return self.started_earlier or self.stage != WAITING

    @property
    def may_have_acted(self) -> bool:
        return self.acted_earlier or self.stage in (STARTED, RAISED)

    @property
    def time_left(self) -> float | None:
        """Seconds until a timeout or deadline, of this call or one around it. None if no limit."""
        return _least(self.own_time_left(), self._outer_time_left())

    @property
    def time_to_wait(self) -> float | None:
        """Like `time_left`, but between attempts, where this call's `timeout` does not apply."""
        return _least(self._until(self.deadline_at), self._outer_time_left())

    def own_time_left(self) -> float | None:
        return self._until(_least(self.deadline_at, self.attempt_ends_at))

    def out_of_time(self, waiting_for: str) -> ToolTimeoutError:
        """Return the error for a call whose time ran out before its body could run."""
        timed = (call for call in self.outwards() if call.own_time_left() == 0)
        late = next(timed, self)
        is_deadline = late._until(late.deadline_at) == 0
        limit = (is_deadline and late.deadline) or late.tool.attempt_limit
        return ToolTimeoutError(
            f"'{self.tool_name}' ran out of time while waiting for {waiting_for}",
            tool_name=self.tool_name,
            timeout=limit,
            started=False,
        )

    def refuse(self, error: AgentGuardError) -> None:
        """Raise `error`, or only report it if the guard is in `mode="observe"`."""
        if not self.tool.observing:
            raise error
        from agentguard.core.events import report_would_refuse

        report_would_refuse(self, error)

    def begin_next_attempt(self) -> None:
        self.started_earlier, self.acted_earlier = self.started, self.may_have_acted
        self.retry += 1
        self.stage = WAITING
        self.bill = self.unfinished = None
        self.answer = NO_VALUE
        self.already_retried = ()

    def end_nested(self) -> None:
        """Keep a tool that schedules itself again and again from building an endless lineage."""
        self.has_ended = True
        if self.parent is not None and self.parent.has_ended:
            self.parent.parent = None

    def outwards(self) -> Iterator["ToolCall"]:
        """Yield this call, then each one that it was made from."""
        call: ToolCall | None = self
        while call is not None:
            yield call
            call = call.parent

    @contextlib.contextmanager
    def clocks_stopped(self) -> Iterator[None]:
        """Stop every timeout and deadline around this call, while a person decides."""
        calls = list(self.outwards())
        with LOCK:
            for call in calls:
                call._paused_at = call._paused_at if call._pauses else clock.ticks()
                call._pauses += 1
        try:
            yield
        finally:
            with LOCK:
                for call in calls:
                    call._resume()

    def __repr__(self) -> str:
        return f"ToolCall({self.tool_name!r}, retry={self.retry})"

    def _resume(self) -> None:
        if self._pauses == 1:
            paused_for = clock.ticks() - self._paused_at
            if self.deadline_at is not None:
                self.deadline_at += paused_for
            if self.attempt_ends_at is not None:
                self.attempt_ends_at += paused_for
        self._pauses -= 1

    def _outer_time_left(self) -> float | None:
        return None if self.parent is None else self.parent.time_left

    def _until(self, moment: float | None) -> float | None:
        if moment is None:
            return None
        return max(0.0, moment - (self._paused_at if self._pauses else clock.ticks()))


def new_call(tool: Tool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ToolCall:
    # Not an __init__, which the interpreter reaches by a path twice as slow.
    call = ToolCall()
    call.tool = tool
    call.args = args
    call.kwargs = kwargs
    call.session = _current_session()
    call.parent = _current_call()
    call.retry = call.stage = 0
    return call


def current_call() -> ToolCall | None:
    """Return the guarded call that is running, or None outside of one."""
    return CALL.get()


def _least(first: float | None, second: float | None) -> float | None:
    if first is None or second is None:
        return second if first is None else first
    return min(first, second)
