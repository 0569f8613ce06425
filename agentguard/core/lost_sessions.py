"""Refuses a call that has no session, when one that it may have lost would have mattered."""

from typing import Final

from agentguard._support import entries
from agentguard.errors import ConfigurationError

# What a session can do to a call. Its reach, and a tool's exposure, are sums of these.
LIMITS_COST: Final = 1
LIMITS_TOOL_CALLS: Final = 2
LIMITS_MODEL_CALLS: Final = 4
SCOPES: Final = 8
SCOPES_BY_TENANT: Final = 16

_FIX = (
    "A session does not follow into a thread or process pool, or out of a sync FastAPI dependency "
    "or a generator. Wrap the work as `run.bind(work)`, open the session in the worker, or use "
    "GuardSessionMiddleware. If such calls are meant, configure(require_session=False)."
)


def check_session(tool_name: str, exposure: int, is_required: bool | None) -> None:
    """Raise `ConfigurationError` unless such a call may run where the running code is."""
    if is_required is False:
        return
    current = entries.current_entry()
    for entry in entries.chain():
        if entry is current:
            break
        if entry.is_stale and entry.reach & exposure:
            raise _lost(tool_name, exposure, entry, "was left in another thread, task or order")
    if (lost := current.left_by_generator()) and lost.reach & exposure:
        raise _lost(tool_name, exposure, lost, "was entered in another thread or task")
    if current.reach:
        return
    if is_required:
        raise ConfigurationError(
            f"'{tool_name}' did not run, because it was called outside any session and "
            "require_session=True; call it inside `with session(...)`, or in a thread pool as "
            "`run.bind(work)`"
        )
    if lost := entries.open_elsewhere(exposure):
        raise _lost(tool_name, exposure, lost, "is open elsewhere in this process")


def _lost(tool_name: str, exposure: int, entry: entries.Entry, where: str) -> ConfigurationError:
    # It does not name the session, which may be another tenant's.
    is_limit = entry.reach & exposure & ~(SCOPES | SCOPES_BY_TENANT)
    effect = "has a limit on it" if is_limit else "would scope its cache, keys or approvals"
    return ConfigurationError(
        f"'{tool_name}' did not run, because it seems to have lost its session: one that {effect} "
        f"{where}. {_FIX}"
    )
