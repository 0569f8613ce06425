"""Process-wide settings."""

from collections.abc import Sequence
from typing import Any

from agentguard.core import settings
from agentguard.core.events import AUDIENCE, Listener, check_listeners
from agentguard.stores.placement import use_store

_UNCHANGED: Any = object()
_listeners: list[Listener] = []


@settings.checked
def configure(
    *,
    store: Any = _UNCHANGED,
    on_event: Listener | Sequence[Listener] | None = _UNCHANGED,
) -> None:
    """Change the settings given, also for tools that are already decorated. None resets one.

    Args:
        store: Where state lives: `"sqlite:///guard.db"`, `"redis://..."`, a Redis client or
            `"memory://"`. By default it is `AGENTGUARD_STORE`, or else memory.
        on_event: Listeners for every tool's events, in place of those set before.
    """
    listeners = None if on_event is _UNCHANGED else check_listeners(on_event or ())
    if store is not _UNCHANGED:
        use_store(store)
    if listeners is not None:
        while _listeners:
            AUDIENCE.remove(listener=_listeners.pop())
        for listener in listeners:
            _listeners.append(listener)
            AUDIENCE.add(listener=listener)
