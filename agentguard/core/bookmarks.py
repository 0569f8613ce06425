"""Keeps a further attempt from getting an argument that an earlier one has used up."""

from typing import Any, Self

from agentguard._support.consumables import consumables_in, go_back, place_of
from agentguard._support.values import SCALARS
from agentguard.core.call import ToolCall
from agentguard.core.sync import original
from agentguard.failures import note

_are_scalars = SCALARS.issuperset


class Bookmarks:
    """Where each file and iterator among a call's arguments stood before its first attempt."""

    def __init__(self, call: ToolCall, places: dict[int, tuple[Any, Any]]) -> None:
        self._call = call
        self._places = places

    @classmethod
    def of(cls, call: ToolCall) -> Self | None:
        """Return None if the call has no such arguments."""
        if _are_scalars(map(type, call.args)) and _are_scalars(map(type, call.kwargs.values())):
            return None
        places = {id(found): (found, place_of(found)) for _, found in _consumables(call)}
        return cls(call, places) if places else None

    def rewind(self, error: BaseException) -> bool:
        """Put them back. If one cannot be, return False, and say so in a note on the error."""
        started = any(attempt.started for attempt in self._call.attempts) or self._call._fallback
        for name, found in _consumables(self._call) if started else ():
            if id(found) in self._places and not go_back(*self._places[id(found)]):
                note(
                    original(error),
                    f"agentguard did not try '{self._call.tool_name}' again: its argument "
                    f"'{name}' may have been read, and cannot be rewound. Pass bytes, a list or "
                    "a file that can seek.",
                )
                return False
        return True


def _consumables(call: ToolCall) -> list[tuple[str, Any]]:
    try:
        inputs = call.inputs
    except TypeError:  # They do not fit the signature, so the tool will not run.
        return []
    return [(name, found) for name, value in inputs.items() for found in consumables_in(value)]
