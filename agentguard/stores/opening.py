"""Which store is in force, and opening one from a URL."""

import os
import weakref
from typing import TYPE_CHECKING, Any

from agentguard._support.locking import LOCK
from agentguard.core.runtime import RUNTIME, PerRuntime
from agentguard.stores.base import Store
from agentguard.stores.memory import MemoryStore

if TYPE_CHECKING:
    from agentguard.stores.urls import Address

ENVIRONMENT_VARIABLE = "AGENTGUARD_STORE"
MEMORY = "memory://"

_memory = PerRuntime(MemoryStore)
_shared: "weakref.WeakValueDictionary[Address, Store]" = weakref.WeakValueDictionary()


def default_store() -> Store:
    """Return the store in force. The environment is read at the first call that needs one."""
    if RUNTIME.store is None:
        expected = expected_store()
        with LOCK:
            RUNTIME.store = RUNTIME.store or expected
    store: Store = RUNTIME.store
    return store


def expected_store() -> Store:
    """Return the store that would be in force now, and leave the choice open."""
    return RUNTIME.store or open_store(_named_by_environment())


def use_store(target: Any) -> None:
    """Make this the default store, also for tools that are already decorated. None resets it."""
    store = open_store(_named_by_environment() if target is None else target)
    with LOCK:
        RUNTIME.store = None if target is None else store
        RUNTIME.epoch = object()


def open_store(target: Any) -> Store:
    """Return the store for a URL or a Redis client, the same each time. This does no I/O."""
    if isinstance(target, Store):
        return target
    if isinstance(target, str) and target.strip().lower() in (MEMORY, "memory"):
        return _memory.get()
    from agentguard.stores.urls import address_of

    address = address_of(target)
    if (store := _shared.get(address)) is None:
        store = _new_store(address)
        with LOCK:
            store = _shared.setdefault(address, store)
    return store


def _named_by_environment() -> str:
    return os.environ.get(ENVIRONMENT_VARIABLE, "").strip() or MEMORY


def _new_store(address: "Address") -> Store:
    from agentguard.stores.shared import SharedStore

    if address.kind == "sqlite":
        from agentguard.stores.sqlite import SqliteTransport

        return SharedStore(SqliteTransport(address.place, address.timeout), address)
    if address.kind == "postgres":
        from agentguard.stores.postgres.transport import PostgresTransport

        return SharedStore(PostgresTransport(address), address)
    from agentguard.stores.redis.transport import RedisTransport

    return SharedStore(RedisTransport(address), address)
