"""Process-wide settings."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agentguard.core import settings
from agentguard.core.events import Listener, check_listeners
from agentguard.core.runtime import RUNTIME
from agentguard.stores.opening import use_store

if TYPE_CHECKING:
    from agentguard.observability.recorder import Recorder

_UNCHANGED: Any = object()


@settings.checked
def configure(
    *,
    store: Any = _UNCHANGED,
    on_event: Listener | Sequence[Listener] | None = _UNCHANGED,
    record: "str | os.PathLike[str] | Recorder | None" = _UNCHANGED,
    require_session: bool | None = _UNCHANGED,
) -> None:
    """Change the settings given, also for tools that are already decorated. None resets one.

    Args:
        store: Where state lives: `"sqlite:///guard.db"`, `"redis://..."`, a Redis client or
            `"memory://"`. By default it is `AGENTGUARD_STORE`, or else memory.
        on_event: Listeners for every tool's events, in place of those set before.
        record: A SQLite file to record every call to, or a `Recorder` that also says what to keep.
        require_session: True refuses every call outside a session, and False none. By default a
            call is refused if it seems to have lost a session that would have mattered to it.

    Raises:
        ConfigurationError: A setting is impossible. None of them has then changed.
    """
    if require_session is not _UNCHANGED and require_session is not None:
        settings.flag("require_session", require_session)
    listeners = None if on_event is _UNCHANGED else check_listeners(on_event or ())
    recorder = None if record is _UNCHANGED or record is None else _prepared(record)
    if store is not _UNCHANGED:
        use_store(store)
    if listeners is not None:
        use_listeners(listeners)
    if record is not _UNCHANGED:
        use_recorder(recorder)
    if require_session is not _UNCHANGED:
        RUNTIME.require_session = require_session


def use_listeners(listeners: tuple[Listener, ...]) -> None:
    for listener in RUNTIME.configured:
        RUNTIME.detach(listener=listener)
    RUNTIME.configured = listeners
    for listener in listeners:
        RUNTIME.attach(listener=listener)


def use_recorder(recorder: "Recorder | None") -> None:
    previous, RUNTIME.recorder = RUNTIME.recorder, recorder
    if recorder is previous:
        return
    if previous is not None:
        previous.detach()
    if recorder is not None:
        recorder.attach()
    if previous is not None:
        previous.flush()


def _prepared(record: Any) -> "Recorder":
    from agentguard.observability.recorder import Recorder

    recorder = record if isinstance(record, Recorder) else Recorder(record)
    recorder.prepare()
    return recorder
