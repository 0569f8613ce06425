"""Stops a session that goes round in circles."""

import dataclasses
from collections import deque
from typing import Any, TypeAlias

from cachetools import TTLCache

from agentguard import kit
from agentguard.errors import AgentGuardError, ApprovalRequired, LoopDetectedError
from agentguard.kit import (
    RUNTIME,
    SCALARS,
    Handler,
    Outcome,
    Session,
    Tool,
    ToolCall,
    is_made_by_model,
    models_mark,
    settings,
)

MAX_CYCLE = 4
_CYCLE_LENGTHS = tuple(range(1, MAX_CYCLE + 1))
_MAX_COPIED = 1024
_NAMED_SESSIONS = 10_000
_HISTORY_IDLE = 600


class LoopDetector:
    """Raises `LoopDetectedError` when a session's calls bring nothing new. Give it to `session`.

    Args:
        max_repeats: How often a call, or a cycle of up to four, may run with the same results.
        max_failures: How many calls may fail in a row before one more to those tools is refused.
    """

    @settings.checked
    def __init__(self, max_repeats: int = 3, max_failures: int = 5) -> None:
        self.max_repeats = settings.count("max_repeats", max_repeats)
        self.max_failures = settings.count("max_failures", max_failures)
        self.named = kit.PerRuntime(_no_histories)

    def reset(self) -> None:
        """Forget every session's history."""
        self.named.set(_no_histories())

    def history_of(self, session: Session) -> "_History":
        """A named session that is entered again goes on with its history under this detector."""
        if session.id is None or self is _DEFAULT:
            return _History(self)
        with kit.LOCK:
            named = self.named.get()
            history = named[session.key] = named.get(session.key) or _History(self)
        return history


def _no_histories() -> "TTLCache[str, _History]":
    return TTLCache(_NAMED_SESSIONS, _HISTORY_IDLE, lambda: RUNTIME.clock.now())


_DEFAULT = LoopDetector()


_Call: TypeAlias = tuple[Any, Any, str]
"""Which tool of which instance, a likeness of the arguments, and the tool's name."""


class _History:
    """A session's latest calls, and their results."""

    def __init__(self, detector: LoopDetector) -> None:
        self.detector = detector
        self.epoch = detector.named.get()
        self.running: set[ToolCall] = set()
        self.calls: list[_Call] = []
        self.results: list[Any] = []
        self.failing: list[str] = []
        """The tools that have failed since the last success."""
        self._length = MAX_CYCLE * detector.max_repeats

    def admit(self, this_call: _Call) -> None:
        name, repeats = this_call[2], self.detector.max_repeats
        try:
            cycle = this_call in self.calls[-MAX_CYCLE:] and self._cycle(this_call, repeats)
        except Exception:  # Arrays, for one, do not answer `==` with a bool.
            cycle = False
        if cycle:
            what = f"'{name}' has" if len(cycle) == 1 else f"The calls {', '.join(cycle)} have"
            message = f"{what} run {repeats} times with the same arguments and results"
            raise LoopDetectedError(message, tool_name=name, repeats=repeats, cycle=cycle)
        failing = self.failing
        if len(failing) >= self.detector.max_failures and name in failing:
            self.failing = []  # The agent has been told, and may now try something else.
            message = f"The last {len(failing)} calls have all failed, so '{name}' did not run"
            raise LoopDetectedError(message, tool_name=name, repeats=len(failing), cycle=failing)

    def record(self, this_call: _Call, result: Any) -> None:
        self.calls.append(this_call)
        self.results.append(result)
        if len(self.calls) > self._length:
            del self.calls[0], self.results[0]

    def record_failure(self, name: str) -> None:
        self.failing = [*self.failing, name][-self.detector.max_failures :]

    def _cycle(self, this_call: _Call, repeats: int) -> list[str]:
        """Return the tools of the cycle that this call would begin once more, if there is one."""
        calls, results = self.calls, self.results
        for length in _CYCLE_LENGTHS:
            span = length * repeats
            if span > len(calls):
                break
            # The two cheap comparisons rule out nearly every call.
            could_be = calls[-length] == this_call and results[-span] == results[-length]
            if could_be and _repeats(calls[-span:], length) and _repeats(results[-span:], length):
                return [name for _, _, name in calls[-length:]]
        return []


class LoopGuard:
    """Applies the session's detector, if it has one, to a tool."""

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        receiver = tool.parameters.receiver
        is_comparable = not (tool.polled or tool.is_stream)

        async def watched(call: ToolCall, history: _History) -> Any:
            whose = (tool.id, kit.identity(call.arguments[receiver])) if receiver else tool.id
            this_call = whose, _likeness(call.inputs), tool.name
            if not tool.polled:
                history.admit(this_call)
            try:
                history.running.add(call)
                value = await inner(call)
            except Exception as error:
                if not tool.polled and _counts_as_failing(error, call):
                    history.record(this_call, _likeness_of_error(kit.original(error)))
                    history.record_failure(tool.name)
                raise
            finally:
                history.running.discard(call)
            # A new object is equal to nothing, so that no cycle runs through it.
            history.record(this_call, _likeness(value) if is_comparable else object())
            if history.failing:
                history.failing = []
            return value

        def run(call: ToolCall) -> Any:
            session = call.session
            if session is None or not (session.loop_detector or models_mark()):
                return inner(call)
            history = _history_for(call, session)
            return inner(call) if history is None else watched(call, history)

        return inner if tool.price.is_model_call else run


def _repeats(items: list[Any], length: int) -> bool:
    return items[length:] == items[:-length]


def _history_for(call: ToolCall, session: Session) -> _History | None:
    """Return the history to check the call against, or None if it is not to be checked."""
    detector = session.loop_detector
    if detector is False or (detector is None and not is_made_by_model(call)):
        return None
    if detector is None:
        detector = _DEFAULT
    owner = session.owner
    history: _History | None = owner.state.get(detector)
    if history is None or history.epoch is not detector.named.get():
        history = owner.state[detector] = detector.history_of(owner)
    if not history.running or is_made_by_model(call):
        return history
    # What a watched tool calls, in its retries too, is that tool's business.
    return None if any(outer in history.running for outer in call.outwards()) else history


def _counts_as_failing(error: Exception, call: ToolCall) -> bool:
    is_waiting = isinstance(error, ApprovalRequired)
    return not is_waiting and kit.verdict_on(call, error).outcome is not Outcome.INTERRUPTED


def _likeness_of_error(error: BaseException) -> tuple[type, str]:
    # Our own messages hold figures that differ each time, such as the time to wait.
    is_refusal = isinstance(error, AgentGuardError) and error.code != "validation_failed"
    return type(error), "" if is_refusal else kit.describe_error(error)


def _likeness(value: Any, allowance: int = _MAX_COPIED) -> Any:
    """Return something that is equal for equal values, in bounded time.

    Small containers are copied, because a tool may return one object that changes. Of large ones
    only the length is noted now; their contents are compared if a refusal ever depends on it.
    """
    cls = type(value)
    if cls is not dict and cls is not list:
        contents = None if cls in SCALARS or not allowance else _contents(value, allowance)
        return value if contents is None else (cls, _likeness(contents, allowance))
    if len(value) > allowance:
        return len(value), value
    for item in value.values() if cls is dict else value:
        if type(item) not in SCALARS:
            break
    else:
        return value.copy()
    share = allowance // (len(value) + 1)
    if cls is list:
        return [_likeness(item, share) for item in value]
    return {key: _likeness(item, share) for key, item in value.items()}


def _contents(value: Any, allowance: int) -> Any:
    """Return what any other object holds, as a list or a dict, or None if that cannot be seen."""
    if isinstance(value, dict | list | tuple | set | deque | bytearray):
        if len(value) > allowance:
            return None
        if isinstance(value, set):
            return [frozenset(value)]
        return dict(value) if isinstance(value, dict) else list(value)
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return dict(getattr(value, "__dict__", ())) or None
