"""Tells listeners and the log what the guards did."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from agentguard._support import log
from agentguard._support.kinds import Kind, kind_of
from agentguard._support.redaction import describe_error
from agentguard.core import settings
from agentguard.core.runtime import RUNTIME
from agentguard.errors import ConfigurationError

if TYPE_CHECKING:
    from agentguard.core.call import ToolCall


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
    call: "ToolCall | None" = field(default=None, repr=False)

    @property
    def tool_name(self) -> str:
        return self.call.tool_name if self.call else str(self.data.get("tool", ""))


Listener: TypeAlias = Callable[[Event], object]


def check_listeners(listeners: Any) -> tuple[Listener, ...]:
    checked = tuple(settings.callback("on_event", item) for item in settings.several(listeners))
    if any(kind_of(listener) is not Kind.FUNCTION for listener in checked):
        raise ConfigurationError("on_event takes plain functions; an async one would never run")
    return checked


def emit(name: str, call: "ToolCall | None", level: int = logging.INFO, /, **data: Any) -> None:
    """Send an event to the listeners, and to the log if its level is above `DEBUG`."""
    listeners = RUNTIME.listeners + ((call and call.tool.options.get("on_event")) or ())
    if log.wants(level):
        log.write(name, level, _about(call) | data)
    if listeners:
        event = Event(name, level, RUNTIME.clock.wall(), data, call)
        for listener in listeners:
            try:
                listener(event)
            except Exception as error:
                log.write("listener_failed", logging.WARNING, {"error": describe_error(error)})


def is_heard(call: "ToolCall") -> bool:
    """Whether anyone listens, so that a debug event is worth making."""
    return bool(RUNTIME.listeners or call.tool.options.get("on_event"))


def _about(call: "ToolCall | None") -> dict[str, Any]:
    if call is None:
        return {}
    about = {"tool": call.tool_name, "call_id": call.call_id}
    if call.session is not None:
        about["session"] = call.session.owner.key
    return about
