"""What holds for the whole process. The testing kit swaps it, and with it all state in memory."""

import collections
import contextlib
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from agentguard._support.locking import LOCK

_Value = TypeVar("_Value")


def _sleep(seconds: float) -> None:
    time.sleep(seconds)  # Looked up now, since gevent may have been patched in after the import.


async def _async_sleep(seconds: float) -> None:
    import asyncio  # Slow to load, and already loaded wherever this runs.

    await asyncio.sleep(seconds)


@dataclass(frozen=True, slots=True)
class Clock:
    """The time, as the library reads it.

    Attributes:
        now: Drives breakers, buckets and caches.
        wall: UTC, for budget periods and for timestamps.
        ticks: Drives timeouts and deadlines, which run out even while a fake clock stands still.
    """

    now: Callable[[], float] = time.monotonic
    wall: Callable[[], float] = time.time
    ticks: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = _sleep
    async_sleep: Callable[[float], Awaitable[None]] = _async_sleep


@dataclass(slots=True)
class Tally:
    """Running totals for all tools of one name. `cost` is in trillionths of a dollar."""

    calls: int = 0
    failures: int = 0
    retries: int = 0
    cost: int = 0
    refusals: collections.Counter[str] = field(default_factory=collections.Counter)


class Era:
    """Stands for one lifetime of the state in memory. A test that is isolated has its own."""

    def __init__(self, is_isolated: bool) -> None:
        self.is_isolated = is_isolated


class Runtime:
    """The one instance is `RUNTIME`.

    Attributes:
        chains: Every guarded function's chain that is alive.
        shared_budgets: The budgets alive that several sessions can share.
        overrides: Called with each new chain, while a test is changing a tool.
        store: The default store, once it has been chosen or first needed.
        epoch: Changes whenever state may have moved, so that what was looked up can tell.
        listeners: All that hear every tool's events; `configured` are those from `configure`.
        watchers: Each is `await watcher(call, proceed)` around every call, as tracing must be.
    """

    def __init__(self) -> None:
        self.clock = Clock()
        self.chains: weakref.WeakSet[Any] = weakref.WeakSet()
        self.shared_budgets: weakref.WeakSet[Any] = weakref.WeakSet()
        self.overrides: list[Callable[[Any], None]] = []
        self.era = Era(is_isolated=False)
        self.epoch = object()
        self.store: Any = None
        self.require_session: bool | None = None
        self.tallies: collections.defaultdict[str, Tally] = collections.defaultdict(Tally)
        self.recorder: Any = None
        self.configured: tuple[Any, ...] = ()
        self.listeners: tuple[Any, ...] = ()
        self.watchers: tuple[Any, ...] = ()
        self.has_audience = False

    def attach(self, *, listener: Any = None, watcher: Any = None) -> None:
        with LOCK:
            self.listeners += () if listener is None else (listener,)
            self.watchers += () if watcher is None else (watcher,)
            self.has_audience = bool(self.listeners or self.watchers)

    def detach(self, *, listener: Any = None, watcher: Any = None) -> None:
        with LOCK:
            self.listeners = tuple(other for other in self.listeners if other is not listener)
            self.watchers = tuple(other for other in self.watchers if other is not watcher)
            self.has_audience = bool(self.listeners or self.watchers)

    @contextlib.contextmanager
    def swapped(self, **values: Any) -> Iterator[None]:
        """Give these attributes other values within the block."""
        before = {name: getattr(self, name) for name in values}
        try:
            self._set(values)
            yield
        finally:
            self._set(before)

    def _set(self, values: dict[str, Any]) -> None:
        with LOCK:
            for name, value in values.items():
                setattr(self, name, value)
            self.has_audience = bool(self.listeners or self.watchers)
            self.epoch = object()
            for chain in self.chains:
                chain.tally = self.tallies[chain.tool.name]


RUNTIME = Runtime()


class PerRuntime(Generic[_Value]):
    """State in memory that starts afresh in an isolated test, and comes back after it.

    Args:
        make: Returns the fresh state. It is called when that is first needed.
    """

    __slots__ = ("_by_era", "_latest", "_make")

    def __init__(self, make: Callable[[], _Value]) -> None:
        self._make = make
        self._latest: tuple[Era | None, Any] = None, None
        self._by_era: weakref.WeakKeyDictionary[Era, _Value] | None = None

    def get(self) -> _Value:
        era, value = self._latest
        if era is not RUNTIME.era:
            with LOCK:
                found = None if self._by_era is None else self._by_era.get(RUNTIME.era)
                return self.set(self._make() if found is None else found)
        return value  # type: ignore[no-any-return]

    def set(self, value: _Value) -> _Value:
        with LOCK:
            if self._by_era is None:
                self._by_era = weakref.WeakKeyDictionary()
            self._by_era[RUNTIME.era] = value
            self._latest = RUNTIME.era, value
        return value

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Have fresh state within the block."""
        before = self.get()
        self.set(self._make())
        try:
            yield
        finally:
            self.set(before)

    def __reduce__(self) -> tuple[Any, ...]:
        """The state stays in its process."""
        return PerRuntime, (self._make,)
