"""Keeps the chain's frames out of the tracebacks that users read."""

import os

from agentguard.errors import AgentGuardError, ConfigurationError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_RAISED_ON_PURPOSE = AgentGuardError, ConfigurationError


def hide_chain(error: BaseException) -> None:
    """Drop our frames below the one that caught `error`, unless it is a fault of our own."""
    first = last = error.__traceback__
    if first is None or last is None:
        return
    kept = [first]
    while (entry := last.tb_next) is not None:
        last = entry
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept.append(entry)
    if kept[-1] is last or isinstance(error, _RAISED_ON_PURPOSE):
        after = None
        for entry in reversed(kept):
            entry.tb_next, after = after, entry
