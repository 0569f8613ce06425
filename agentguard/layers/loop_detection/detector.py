"""The detector's settings, and the layer that applies it to a tool's calls."""

from collections.abc import Hashable
from datetime import timedelta
from typing import Any

from cachetools import TTLCache

from agentguard import kit
from agentguard.errors import (
    AgentGuardError,
    AnomalousResponseError,
    ApprovalRequired,
    ValidationError,
)
from agentguard.kit import (
    RUNTIME,
    Handler,
    Outcome,
    Session,
    Tool,
    ToolCall,
    is_made_by_model,
    models_mark,
    settings,
)
from agentguard.layers.loop_detection.history import History
from agentguard.layers.loop_detection.likeness import digest, digest_of_arguments, snapshot

_NAMED_SESSIONS = 10_000
_HISTORY_IDLE = 600


class LoopDetector:
    """Raises `LoopDetectedError` when a session's calls bring nothing new. Give it to `session`.

    Args:
        max_repeats: How often a call may run with the same result while nothing else is new.
        max_failures: How many calls may fail in a row before one more to those tools is refused.
            Three more may, if they have had at least three different errors.
        poll_interval: Seconds without a call, after which a repeat is a poll and not a loop.
    """

    @settings.checked
    def __init__(
        self, max_repeats: int = 3, max_failures: int = 5, *, poll_interval: float | timedelta = 15
    ) -> None:
        self.max_repeats = settings.count("max_repeats", max_repeats)
        self.max_failures = settings.count("max_failures", max_failures)
        self.poll_interval = settings.seconds("poll_interval", poll_interval)
        self.named = kit.PerRuntime(_no_histories)

    def reset(self) -> None:
        """Forget every session's history."""
        self.named.set(_no_histories())

    def history_of(self, session: Session) -> "_SessionHistory":
        """A named session that is entered again goes on with its history under this detector."""
        if session.id is None or self is _DEFAULT:
            return _SessionHistory(self)
        with kit.LOCK:
            named = self.named.get()
            history = named[session.key] = named.get(session.key) or _SessionHistory(self)
        return history


def _no_histories() -> "TTLCache[str, _SessionHistory]":
    return TTLCache(_NAMED_SESSIONS, _HISTORY_IDLE, lambda: RUNTIME.clock.now())


_DEFAULT = LoopDetector()


class _SessionHistory(History):
    def __init__(self, detector: LoopDetector) -> None:
        super().__init__(detector.max_repeats, detector.max_failures, detector.poll_interval)
        self.epoch = detector.named.get()
        self.running: set[ToolCall] = set()


class LoopGuard:
    """Applies the session's detector, if it has one, to a tool."""

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        receiver, name = tool.parameters.receiver, tool.name

        async def watched(call: ToolCall, history: _SessionHistory) -> Any:
            try:
                inputs = call.inputs
                whose = (tool.id, kit.identity(call.arguments[receiver])) if receiver else tool.id
            except TypeError:  # The arguments do not fit, as validation is about to say.
                inputs, whose = {"args": call.args, **call.kwargs}, tool.id
            key = whose, digest_of_arguments(inputs)
            if not tool.polled:
                history.admit(key, name, RUNTIME.clock.now())
            try:
                history.running.add(call)
                value = await inner(call)
            except Exception as error:
                if _is_invalid(error, call):
                    if (loop := _judge_invalid(history, error)) is not error:
                        raise loop from error
                elif not tool.polled and _counts_as_failing(error, call):
                    kept = _snapshot_of_error(kit.original(error))
                    history.record(key, name, inputs, kept, True, RUNTIME.clock.now())
                raise
            finally:
                history.running.discard(call)
            if tool.polled or tool.is_stream:
                history.record_unread(RUNTIME.clock.now())
            else:
                history.record(key, name, inputs, snapshot(value), False, RUNTIME.clock.now())
            return value

        def run(call: ToolCall) -> Any:
            session = call.session
            if session is None or not (session.loop_detector or models_mark()):
                return inner(call)
            history = _history_for(call, session)
            return inner(call) if history is None else watched(call, history)

        return inner if tool.price.is_model_call else run


def as_loop_if_repeated(error: AgentGuardError) -> AgentGuardError:
    """Note a model's call that reached no guard. Return its error, or else a loop's."""
    session = kit.current_session()
    if session is None or session.loop_detector is False:
        return error
    return _judge_invalid(_history_of(session), error)


def _history_for(call: ToolCall, session: Session) -> _SessionHistory | None:
    """Return the history to check the call against, or None if it is not to be checked."""
    detector = session.loop_detector
    if detector is False or (detector is None and not is_made_by_model(call)):
        return None
    history = _history_of(session)
    if not history.running or is_made_by_model(call):
        return history
    # What a watched tool calls, in its retries too, is that tool's business.
    return None if any(outer in history.running for outer in call.outwards()) else history


def _history_of(session: Session) -> _SessionHistory:
    detector, owner = session.loop_detector or _DEFAULT, session.owner
    history: _SessionHistory | None = owner.state.get(detector)
    if history is None or history.epoch is not detector.named.get():
        history = owner.state[detector] = detector.history_of(owner)
    return history


def _is_invalid(error: Exception, call: ToolCall) -> bool:
    return isinstance(error, ValidationError) and error.stage == "input" and not call.attempts


def _judge_invalid(history: History, error: Any) -> AgentGuardError:
    # The same parameter with another bad value is the same mistake.
    problems = getattr(error, "errors", ())
    fault: Hashable = tuple((str(p.get("field")), str(p.get("expected"))) for p in problems)
    return history.judge_invalid(error, (error.code, fault or digest(error.message)))


def _counts_as_failing(error: Exception, call: ToolCall) -> bool:
    is_waiting = isinstance(error, ApprovalRequired)
    return not is_waiting and kit.verdict_on(call, error).outcome is not Outcome.INTERRUPTED


def _snapshot_of_error(error: BaseException) -> list[Any]:
    if isinstance(error, AnomalousResponseError):
        return [error.message, error.response if type(error.response) is str else error.detail]
    # Our own messages hold figures that differ each time, such as the time to wait.
    if isinstance(error, AgentGuardError) and error.code != "validation_failed":
        return [error.code]
    try:
        # All of it: two tracebacks, for one, begin alike.
        return [type(error).__name__, str(error)]
    except Exception:
        return [type(error).__name__]
