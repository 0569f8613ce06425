"""Keeps one test's guard state from the next."""

import contextlib
from collections.abc import Iterator

from agentguard.layers.cache import CACHES
from agentguard.stores.memory import MemoryStore
from agentguard.stores.placement import LAYERS, use_store
from agentguard.stores.registry import STORES


@contextlib.contextmanager
def isolated_state() -> Iterator[None]:
    """Run the block with fresh state in memory, whatever store the program has chosen."""
    chosen, memory = STORES.chosen, STORES.memory
    STORES.memory = MemoryStore()
    _forget()
    use_store(STORES.memory)
    try:
        yield
    finally:
        STORES.memory = memory
        _forget()
        use_store(chosen)


def _forget() -> None:
    for layer in list(LAYERS):
        layer.forget()
    for cache in list(CACHES):
        cache.clear()
