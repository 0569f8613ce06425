"""Which store is in force, and opening one from a URL."""

import os
import weakref
from typing import TYPE_CHECKING, Any

from agentguard._support.locking import LOCK
from agentguard.stores.base import Store
from agentguard.stores.memory import MemoryStore

if TYPE_CHECKING:
    from agentguard.stores.urls import Address

ENVIRONMENT_VARIABLE = "AGENTGUARD_STORE"
MEMORY = "memory://"


class Registry:
    """The process's stores.

    Attributes:
        memory: Holds, in memory, the state of named layers and named sessions.
        version: Changes whenever the default store does, so that cached cells can tell.
    """

    def __init__(self) -> None:
        self.memory = MemoryStore()
        self.version = 0
        self.chosen: Store | None = None
        self._shared: weakref.WeakValueDictionary[Address, Store] = weakref.WeakValueDictionary()

    def default(self) -> Store:
        """Return the store in force. The environment is read at the first call that needs one."""
        if self.chosen is None:
            store = self.expected()
            with LOCK:
                self.chosen = self.chosen or store
        return self.chosen

    def expected(self) -> Store:
        """Return the store that would be in force now, and leave the choice open."""
        return self.chosen or self.from_environment()

    def from_environment(self) -> Store:
        return self.open(os.environ.get(ENVIRONMENT_VARIABLE, "").strip() or MEMORY)

    def open(self, target: Any) -> Store:
        """Return the store for a URL or a Redis client, the same each time. This does no I/O."""
        if isinstance(target, Store):
            return target
        if isinstance(target, str) and target.strip().lower() in (MEMORY, "memory"):
            return self.memory
        from agentguard.stores.urls import address_of

        address = address_of(target)
        if (store := self._shared.get(address)) is None:
            store = _new_store(address)
            with LOCK:
                store = self._shared.setdefault(address, store)
        return store


def _new_store(address: "Address") -> Store:
    from agentguard.stores.shared import SharedStore

    if address.kind == "sqlite":
        from agentguard.stores.sqlite import SqliteTransport

        return SharedStore(SqliteTransport(address.place, address.timeout), address.lease)
    from agentguard.stores.redis.transport import RedisTransport

    return SharedStore(RedisTransport(address), address.lease)


STORES = Registry()
