"""Tells listeners and the log what the guards did."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from agentguard._support import log
from agentguard._support.kinds import Kind, kind_of
from agentguard._support.locking import LOCK
from agentguard._support.redaction import describe_error
from agentguard.core import clock, settings
from agentguard.core.call import ToolCall
from agentguard.core.layer import Handler
from agentguard.core.outcomes import Outcome, ending_of, original
from agentguard.core.tool import Tool
from agentguard.errors import AgentGuardError, ConfigurationError


@dataclass(frozen=True, slots=True)
class Event:
    """Something that a guard did.

    Attributes:
        name: What happened, such as `"circuit_opened"`.
        level: A `logging` level. Events at `DEBUG` go to listeners alone, never to the log.
        time: When, in seconds since the epoch.
        data: Its figures. They never hold arguments or results.
        call: The call that it happened in, if any.
    """

    name: str
    level: int
    time: float
    data: Mapping[str, Any]
    call: ToolCall | None = field(default=None, repr=False)

    @property
    def tool_name(self) -> str:
        return self.call.tool_name if self.call else str(self.data.get("tool", ""))


Listener: TypeAlias = Callable[[Event], object]
Watcher: TypeAlias = Callable[[ToolCall, Handler], Awaitable[Any]]
"""`await watcher(call, proceed)` wraps every guarded call, as tracing must."""

_ENDINGS = {
    Outcome.FAILED: ("call_failed", logging.WARNING),
    Outcome.DECLINED: ("call_declined", logging.INFO),
    Outcome.REFUSED: ("call_refused", logging.INFO),
    Outcome.INTERRUPTED: ("call_interrupted", logging.DEBUG),
}


class Audience:
    """The process-wide listeners and watchers."""

    def __init__(self) -> None:
        self.listeners: tuple[Listener, ...] = ()
        self.watchers: tuple[Watcher, ...] = ()
        self.present = False
        self.require_session: bool | None = None

    def add(self, *, listener: Listener | None = None, watcher: Watcher | None = None) -> None:
        with LOCK:
            self.listeners += () if listener is None else (listener,)
            self.watchers += () if watcher is None else (watcher,)
            self.present = bool(self.listeners or self.watchers)

    def remove(self, *, listener: Listener | None = None, watcher: Watcher | None = None) -> None:
        with LOCK:
            self.listeners = tuple(other for other in self.listeners if other is not listener)
            self.watchers = tuple(other for other in self.watchers if other is not watcher)
            self.present = bool(self.listeners or self.watchers)


AUDIENCE = Audience()


def check_listeners(listeners: Any) -> tuple[Listener, ...]:
    checked = tuple(settings.callback("on_event", item) for item in settings.several(listeners))
    if any(kind_of(listener) is not Kind.FUNCTION for listener in checked):
        raise ConfigurationError("on_event takes plain functions; an async one would never run")
    return checked


def emit(name: str, call: ToolCall | None, level: int = logging.INFO, /, **data: Any) -> None:
    """Send an event to the listeners, and to the log if its level is above `DEBUG`."""
    listeners = AUDIENCE.listeners + (call.tool.listeners if call else ())
    if log.wants(level):
        log.write(name, level, _about(call) | data)
    if listeners:
        event = Event(name, level, clock.wall(), data, call)
        for listener in listeners:
            try:
                listener(event)
            except Exception as error:
                log.write("listener_failed", logging.WARNING, {"error": describe_error(error)})


def report_error(call: ToolCall, error: BaseException) -> None:
    """Count and announce the error that ended a call."""
    outcome, code = ending_of(error, call)
    with LOCK:
        if outcome is Outcome.FAILED:
            call.tool.tally.failures += 1
        elif outcome is Outcome.REFUSED:
            call.tool.tally.refusals[code] += 1
    name, level = _ENDINGS[outcome]
    if AUDIENCE.listeners or call.tool.listeners or log.wants(level):
        described = describe_error(original(error))
        emit(name, call, level, code=code, error=described, attempts=call.retry + 1)


def report_would_refuse(call: ToolCall, error: AgentGuardError) -> None:
    emit("would_refuse", call, logging.WARNING, code=error.code, error=describe_error(error))


class Announce:
    """The outermost layer: lets watchers wrap the call, and tells listeners of its success."""

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def announced(call: ToolCall) -> Any:
            began = clock.now()
            value = await inner(call)
            elapsed = clock.now() - began
            emit("call_succeeded", call, logging.DEBUG, elapsed=elapsed, attempts=call.retry + 1)
            return value

        def run(call: ToolCall) -> Awaitable[Any]:
            proceed: Handler = announced if AUDIENCE.listeners or tool.listeners else inner
            for watcher in AUDIENCE.watchers:
                proceed = _watched(watcher, proceed)
            return proceed(call)

        return run


def _watched(watcher: Watcher, proceed: Handler) -> Handler:
    return lambda call: watcher(call, proceed)


def _about(call: ToolCall | None) -> dict[str, Any]:
    if call is None:
        return {}
    about = {"tool": call.tool_name, "call_id": call.call_id}
    if call.session is not None:
        about["session"] = call.session.owner.key
    return about
