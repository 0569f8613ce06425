"""Keeps one test's guard state from the next, and from the program's own."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from agentguard._support.locking import LOCK
from agentguard.configuration import IN_FORCE, use_listeners, use_recorder
from agentguard.core.events import AUDIENCE
from agentguard.core.tool import TALLIES, Tally, Tool
from agentguard.layers.cache import CACHES, Cache
from agentguard.layers.loop_detection import DETECTORS
from agentguard.stores.memory import MemoryStore
from agentguard.stores.placement import LAYERS, StatefulLayer, use_store
from agentguard.stores.registry import STORES


@contextlib.contextmanager
def isolated_state() -> Iterator[None]:
    """Run the block with fresh state in memory, and afterwards put back what was there.

    It covers breakers, limiters, budgets, keys, approvals, caches, loop history, what verifiers
    have learned, the totals of `stats()`, and all that `configure` sets. The program's shared
    stores are not touched, even by an existing layer with its own `store=`.
    """
    with (
        _own_audience(),
        _own_store(),
        _own_tallies(),
        _set_aside(_shelves, _empty),
        _set_aside(_learners, lambda learner: learner.reset()),
    ):
        yield


def empty_cache(cache: Cache, tool: Tool) -> contextlib.AbstractContextManager[None]:
    """Within the block the cache has no results of this tool but those that the block makes."""
    return _set_aside(lambda: [s for s in cache._all_shelves() if s.tool.id == tool.id], _empty)


@contextlib.contextmanager
def _set_aside(
    holders: Callable[[], Iterable[Any]], renew: Callable[[Any], None]
) -> Iterator[None]:
    """`renew` must rebind a holder's attributes, and leave the old values as they are."""
    with LOCK:
        saved = [(holder, dict(vars(holder))) for holder in holders()]
        for holder, _ in saved:
            renew(holder)
    try:
        yield
    finally:
        with LOCK:
            for holder in list(holders()):  # Also those that the block has made.
                renew(holder)
            for holder, state in saved:
                vars(holder).update(state)


@contextlib.contextmanager
def _own_store() -> Iterator[None]:
    chosen, memory = STORES.chosen, STORES.memory
    try:
        with _set_aside(lambda: LAYERS, lambda layer: layer.forget()):
            _leave_own_stores(LAYERS)
            STORES.memory = MemoryStore()
            use_store(STORES.memory)
            yield
    finally:
        STORES.memory = memory
        use_store(chosen)


def _leave_own_stores(layers: Iterable[StatefulLayer]) -> None:
    with LOCK:
        for layer in layers:
            layer._store = None


@contextlib.contextmanager
def _own_audience() -> Iterator[None]:
    listeners, recorder = IN_FORCE.listeners, IN_FORCE.recorder
    use_listeners(())
    use_recorder(None)
    others = dict(vars(AUDIENCE))
    try:
        yield
    finally:
        use_listeners(())
        use_recorder(None)
        vars(AUDIENCE).update(others)
        use_listeners(listeners)
        use_recorder(recorder)


@contextlib.contextmanager
def _own_tallies() -> Iterator[None]:
    with LOCK:
        saved = {name: dataclasses.replace(tally) for name, tally in TALLIES.items()}
    _set_tallies({})
    try:
        yield
    finally:
        _set_tallies(saved)


def _set_tallies(figures: dict[str, Tally]) -> None:
    """In place, because every tool holds on to its tally."""
    with LOCK:
        for name, tally in TALLIES.items():
            source = figures.get(name) or Tally()
            for field in dataclasses.fields(Tally):
                setattr(tally, field.name, getattr(source, field.name))


def _shelves() -> list[Any]:
    return [shelf for cache in CACHES for shelf in cache._all_shelves()]


def _empty(shelf: Any) -> None:
    shelf.entries = type(shelf.entries)(shelf.cache.max_size)


def _learners() -> list[Any]:
    # A program that has not loaded the verifier has none.
    verification = sys.modules.get("agentguard.verification")
    return [*DETECTORS, *getattr(verification, "VERIFIERS", ())]
