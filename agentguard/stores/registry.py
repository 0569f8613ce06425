"""Which store is in force, and opening one from a URL."""

import os
from typing import Any

from agentguard.core import settings
from agentguard.core.locking import LOCK
from agentguard.stores.base import Store
from agentguard.stores.memory import MemoryStore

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
        """Return the store for a URL or a Redis client. This does no I/O."""
        if isinstance(target, Store):
            return target
        if target in (MEMORY, "memory"):
            return self.memory
        raise settings.invalid("store", f"'{MEMORY}'", type(target))


STORES = Registry()
