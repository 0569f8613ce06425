"""Tells an object from every other, also from a later one that reuses its `id`."""

import math
import weakref
from collections.abc import Hashable
from typing import Any

from cachetools import TTLCache

from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK

_KEPT_FOR = 31 * 86_400  # Longer than an unknown outcome is.

_names: dict[int, tuple[str, Any]] = {}
_kept_alive: TTLCache[int, tuple[str, object]] = TTLCache(math.inf, _KEPT_FOR)


def name_of(instance: object) -> str:
    """Return text that stands for this very object.

    One that takes no weak reference is kept alive for a month, so that its `id` stays its own.
    """
    key = id(instance)
    with LOCK:
        if not type(instance).__weakrefoffset__:
            _kept_alive[key] = named = _kept_alive.get(key) or (unique_id(), instance)
            return named[0]
        if key not in _names:
            _names[key] = unique_id(), weakref.ref(instance, lambda _: _names.pop(key, None))
        return _names[key][0]


def identity(instance: object) -> Hashable:
    """Like `name_of`, for a key in memory. It keeps an object alive no longer than the key is."""
    return name_of(instance) if type(instance).__weakrefoffset__ else _Same(instance)


class _Same:
    def __init__(self, instance: object) -> None:
        self._instance = instance

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._instance is self._instance

    def __hash__(self) -> int:
        return id(self._instance)

    def __repr__(self) -> str:
        return f"<{id(self._instance)}>"
