"""Keeps the chain's frames out of the tracebacks that users read."""

import os
from types import TracebackType

from agentguard.errors import AgentGuardError, ConfigurationError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def hide_chain(error: BaseException) -> None:
    """Drop our frames below the one that caught `error`, unless it is a fault of our own."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    if not entries:
        return
    if _is_plumbing(entries[-1]) and not isinstance(error, AgentGuardError | ConfigurationError):
        return
    kept = entries[0]
    for entry in entries[1:]:
        if not _is_plumbing(entry):
            kept.tb_next = entry
            kept = entry
    kept.tb_next = None


def _is_plumbing(entry: TracebackType) -> bool:
    return entry.tb_frame.f_code.co_filename.startswith(_PACKAGE)
