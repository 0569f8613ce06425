"""Lets a layer travel to another process with the function that it guards."""

import weakref
from typing import Any

from agentguard._support.ids import unique_id

_sent: "weakref.WeakValueDictionary[str, Portable]" = weakref.WeakValueDictionary()
_received: dict[str, "Portable"] = {}
"""Kept for good: a worker unpickles the layer for each task, and its spend must add up."""


class Portable:
    """All copies of it that reach one process are one object there, with fresh state in memory."""

    _id: str | None = None

    @property
    def id(self) -> str:
        """Tells it from every other layer."""
        return self._id or str(vars(self).setdefault("_id", unique_id()))

    def __reduce__(self) -> tuple[Any, ...]:
        _sent[self.id] = self
        return _receive, (type(self), self.id), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if self._id is None:
            vars(self).update(state)


def _receive(cls: type[Portable], id: str) -> Portable:
    return _sent.get(id) or _received.setdefault(id, cls.__new__(cls))
