"""Remembers results for a while, and lets concurrent duplicates share one run."""

import logging
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from cachetools import FIFOCache

from agentguard._support.copies import is_immutable, private_copy
from agentguard._support.entries import OPEN, current_session
from agentguard._support.fingerprint import digest
from agentguard._support.frameworks import is_control_value
from agentguard._support.identity import identity
from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK
from agentguard._support.values import NO_VALUE, SCALARS
from agentguard.core import clock, settings
from agentguard.core.call import ToolCall, new_call
from agentguard.core.callbacks import consult, require_callable_from
from agentguard.core.drivers import run_sync
from agentguard.core.events import AUDIENCE, emit
from agentguard.core.keys import KeyMaker
from agentguard.core.layer import Handler
from agentguard.core.lost_sessions import SCOPES
from agentguard.core.outcomes import Outcome, classify
from agentguard.core.settings import Duration
from agentguard.core.tool import Tool
from agentguard.core.waiting import Place
from agentguard.errors import ConfigurationError, ValidationError
from agentguard.stores.placement import Per, check_per, scope_key, session_of

_KEYS = KeyMaker("the cache", in_process=True)
_LONG_KEY = 256
_current_session = current_session
_is_flat = SCALARS.issuperset

CACHES: "weakref.WeakSet[Cache]" = weakref.WeakSet()
"""Every cache that is alive."""


class Cache:
    """Answers a repeated call from memory. Errors, rejected results and fallbacks are not kept.

    Args:
        ttl: Seconds that a result stays fresh.
        max_size: Results kept for each tool. The oldest that is not being read goes first.
        key: `f(call)` that returns plain data, in place of the arguments and the instance.
        per: Who shares results: `"all"`, `"session"`, `"tenant"` or `key(call)`. By default the
            calls of one session do, and so do those outside any.
        name: For events.
    """

    @settings.checked
    def __init__(
        self,
        ttl: Duration,
        max_size: int = 1024,
        key: Callable[[ToolCall], Any] | None = None,
        *,
        per: Per | None = None,
        name: str | None = None,
    ) -> None:
        self.ttl = settings.seconds("ttl", ttl)
        self.max_size = settings.count("max_size", max_size)
        self.key = None if key is None else settings.callback("key", key)
        self.per = check_per(per)
        self.name = None if name is None else settings.text("name", name)
        self._shelves: weakref.WeakValueDictionary[str, _Shelf] = weakref.WeakValueDictionary()
        with LOCK:
            CACHES.add(self)

    def invalidate(self, /, *args: Any, **kwargs: Any) -> None:
        """Forget the result of the call with these arguments, in every session and tenant.

        For a method, pass the instance first. It applies to each of the cache's tools that takes
        such arguments.
        """
        fitting = [shelf for shelf in self._all_shelves() if shelf.invalidate(args, kwargs)]
        if not fitting:
            raise ConfigurationError("no tool with this cache takes the arguments given")

    def clear(self) -> None:
        """Forget every result."""
        for shelf in self._all_shelves():
            shelf.drop(None)

    reset = clear

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        require_callable_from(tool, "Cache(key=)", self.key, self.per)
        if self.key is None and (injected := tool.parameters.injected()):
            raise ConfigurationError(
                f"the result of '{tool.name}' may depend on its injected '{min(injected)}', "
                "so its cache needs key="
            )
        with LOCK:
            shelf = self._shelves.setdefault(tool.id, _Shelf(self, tool))

        async def run(call: ToolCall) -> Any:
            key = await self._scope(call), await shelf.key_of(call)
            entry = shelf.fresh(key)
            return await shelf.fill(call, key, inner) if entry is None else shelf.serve(call, entry)

        return run

    @property
    def exposure(self) -> int:
        return SCOPES if self.per is None else 0

    def shortcut(self, tool: Tool) -> Callable[[tuple[Any, ...], dict[str, Any]], Any] | None:
        """Return a look-up that runs before the layers, for plain arguments outside any session."""
        parameters = tool.parameters
        if self.key or self.per or parameters.hidden or not parameters.has_fixed_names:
            return None
        fresh, tally, arity = self._shelves[tool.id].fresh, tool.tally, parameters.fixed_arity

        def recall(values: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if AUDIENCE.present or OPEN or AUDIENCE.require_session or _current_session():
                return NO_VALUE
            if kwargs or len(values) != arity:
                try:
                    values = tuple(parameters.bind(*values, **kwargs).values())
                except TypeError:
                    return NO_VALUE
            entry = fresh(("", _key_of_values(values)))
            if entry is None or entry.was_examined:
                return NO_VALUE
            tally.calls += 1
            return entry.value if entry.is_immutable else private_copy(entry.value)

        return recall

    async def _scope(self, call: ToolCall) -> str:
        if callable(self.per):
            return await scope_key(call, self.per)
        per = self.per or ("all" if call.session is None else "session")
        if per in ("all", "tool"):
            return ""
        session = session_of(per, call.session, f"the Cache of '{call.tool_name}'")
        return session.key if per == "session" else str(session.tenant)

    def _all_shelves(self) -> list["_Shelf"]:
        with LOCK:
            return list(self._shelves.values())


@dataclass(slots=True)
class _Entry:
    value: Any
    fresh_until: float
    is_immutable: bool
    was_examined: bool
    """If not, its arguments are valid just as they are, and need no second check."""
    was_read: bool = False


class _Entries(FIFOCache[Any, _Entry]):
    """Gives an entry that has been read a second chance. Unlike LRU, reading then needs no lock."""

    def popitem(self) -> tuple[Any, _Entry]:
        for _ in range(len(self)):
            key, entry = super().popitem()
            if not entry.was_read or entry.fresh_until <= clock.now():
                return key, entry
            entry.was_read = False
            self[key] = entry
        return super().popitem()


class _Shelf:
    """One tool's results."""

    def __init__(self, cache: Cache, tool: Tool) -> None:
        self.cache = cache
        self.tool = tool
        self.entries = _Entries(cache.max_size)
        self._id = unique_id()
        self._fetching: set[Any] = set()
        """The keys being fetched. An invalidation takes one out, so that its result is not kept."""

    async def key_of(self, call: ToolCall) -> Hashable:
        if self.cache.key is not None:
            return _KEYS.of_value(
                call.tool_name, await consult(call, "Cache(key=)", self.cache.key, call)
            )
        receiver = call.tool.parameters.receiver
        key = _key_of_arguments(call)
        return key if receiver is None else (identity(call.arguments[receiver]), key)

    def fresh(self, key: Hashable) -> _Entry | None:
        try:
            entry = self.entries[key]
        except KeyError:
            return None
        entry.was_read = True
        return entry if entry.fresh_until > clock.now() else None

    def serve(self, call: ToolCall, entry: _Entry) -> Any:
        if AUDIENCE.present or call.tool.listeners:
            emit("cache_hit", call, logging.DEBUG, cache=self.cache.name)
        return entry.value if entry.is_immutable else private_copy(entry.value)

    async def fill(self, call: ToolCall, key: Any, inner: Handler) -> Any:
        """Run the call, unless a duplicate that is ahead of it leaves a result."""
        line_id = f"{self._id}{key!r}"
        if any(line_id in outer.holding for outer in call.outwards()):
            return await inner(call)  # It was made by that duplicate, and would wait for itself.
        with Place(line_id, call) as place:
            while not place.is_first:
                await place.wait_in_time(call, "a duplicate call", None)
            with LOCK:  # An entry that is getting its second chance is missing for a moment.
                entry = self.fresh(key)
            if entry is None:
                if place.bad_news is not None:
                    raise place.bad_news
                call.holding += (line_id,)
                return await self._fetch(call, key, inner, place)
        return self.serve(call, entry)

    async def _fetch(self, call: ToolCall, key: Any, inner: Handler, place: Place) -> Any:
        self._fetching.add(key)
        try:
            value = await inner(call)
            if call.unfinished is None and not is_control_value(value):
                self._keep(call, key, value)
            return value
        except Exception as error:
            # Otherwise each duplicate would wait for all those ahead to meet it in turn.
            if classify(error, call).outcome in (Outcome.FAILED, Outcome.DECLINED):
                place.pass_back(error)
            raise
        finally:
            self._fetching.discard(key)

    def invalidate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        call = new_call(self.tool, args, kwargs)
        try:
            self.tool.parameters.bind(*args, **kwargs)
            self.tool.check_arguments(call)
        except (TypeError, ValidationError):
            return False
        call.detached = True
        self.drop(run_sync(self.key_of(call)))
        return True

    def drop(self, key: Hashable | None) -> None:
        with LOCK:
            self._fetching -= {other for other in tuple(self._fetching) if key in (None, other[1])}
            for stored in [stored for stored in self.entries if key in (None, stored[1])]:
                del self.entries[stored]

    def _keep(self, call: ToolCall, key: Any, value: Any) -> None:
        is_safe = is_immutable(value)
        kept = value if is_safe else private_copy(value)
        entry = _Entry(kept, clock.now() + self.cache.ttl, is_safe, call.was_examined)
        with LOCK:
            if kept is not NO_VALUE and key in self._fetching:
                self.entries[key] = entry


def _key_of_values(values: tuple[Any, ...]) -> Hashable | None:
    types = tuple(map(type, values))
    return values + types if _is_flat(types) else None


def _key_of_arguments(call: ToolCall) -> Hashable:
    if call.tool.parameters.has_fixed_names and (
        key := _key_of_values(tuple(call.inputs.values()))
    ):
        return key
    spelt = _KEYS.of_inputs(call)
    return spelt if len(spelt) < _LONG_KEY else digest(spelt)
