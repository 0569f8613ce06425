"""Remembers results for a while, and lets concurrent duplicates share one run."""

import logging
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from cachetools import TTLCache

from agentguard import kit
from agentguard.errors import ConfigurationError, ValidationError
from agentguard.kit import (
    LOCK,
    NO_VALUE,
    RUNTIME,
    SCALARS,
    Handler,
    KeyMaker,
    Outcome,
    Per,
    Place,
    Tool,
    ToolCall,
    settings,
)

_KEYS = KeyMaker("the cache", in_process=True)
_LONG_KEY = 256
_is_flat = SCALARS.issuperset
_TOLD_BY_EQUALITY = frozenset({str, int, type(None)})  # True and 1.0 are equal to 1.

_Entry: TypeAlias = tuple[Any, bool]
"""A result, and whether it can be handed out without a copy."""


class Cache(kit.Portable):
    """Answers a repeated call from memory. Errors, rejected results and fallbacks are not kept.

    Args:
        ttl: Seconds that a result stays fresh.
        max_size: Results kept for each tool. The one that was least recently used goes first.
        key: `f(call)` that returns plain data, in place of the arguments and the instance.
        per: Who shares results: `"all"`, `"session"`, `"tenant"` or `key(call)`. By default the
            calls of one session do, and so do those outside any.
        name: For events.
    """

    @settings.checked
    def __init__(
        self,
        ttl: settings.Duration,
        max_size: int = 1024,
        key: Callable[[ToolCall], Any] | None = None,
        *,
        per: Per | None = None,
        name: str | None = None,
    ) -> None:
        self.ttl = settings.seconds("ttl", ttl)
        self.max_size = settings.count("max_size", max_size)
        self.key = None if key is None else settings.callback("key", key)
        self.per = kit.check_per(per)
        self.name = None if name is None else settings.text("name", name)
        self._shelves: weakref.WeakValueDictionary[str, _Shelf] = weakref.WeakValueDictionary()

    def invalidate(self, /, *args: Any, **kwargs: Any) -> None:
        """Forget the result of the call with these arguments, in every session and tenant.

        For a method, pass the instance first. It applies to each of the cache's tools that takes
        such arguments.
        """
        fitting = [shelf for shelf in self.shelves() if shelf.invalidate(args, kwargs)]
        if not fitting:
            raise ConfigurationError("no tool with this cache takes the arguments given")

    def clear(self) -> None:
        """Forget every result."""
        for shelf in self.shelves():
            shelf.drop(None)

    reset = clear

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        kit.require_callable_from(tool, "Cache(key=)", self.key, self.per)
        if self.key is None and (injected := tool.parameters.injected()):
            raise ConfigurationError(
                f"the result of '{tool.name}' may depend on its injected '{min(injected)}', "
                "so its cache needs key="
            )
        with LOCK:
            shelf = self._shelves.setdefault(tool.id, _Shelf(self, tool))
        results, parameters = shelf.results, tool.parameters
        arity = None if self.key or parameters.hidden else parameters.fixed_arity

        async def run(call: ToolCall) -> Any:
            if self.per is None:
                scope = "" if call.session is None else call.session.owner_key
            else:
                scope = await self._scope(call, self.per)
            is_all_positional = len(call.args) == arity and not call.kwargs
            key = scope, (is_all_positional and _key_of(call.args)) or await shelf.key_of(call)
            try:
                with LOCK:
                    value, is_safe = results.get()[key]
            except KeyError:
                pass  # It holds the arguments, so the tool's errors must not be chained to it.
            else:
                if kit.is_heard(call):
                    kit.emit("cache_hit", call, logging.DEBUG, cache=self.name)
                return value if is_safe else kit.private_copy(value)
            return await shelf.fill(call, key, inner)

        return run

    @property
    def exposure(self) -> int:
        return kit.lost_sessions.SCOPES if self.per is None else 0

    def shelves(self) -> list["_Shelf"]:
        """Return each tool's results."""
        with LOCK:
            return list(self._shelves.values())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shelves"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_shelves": weakref.WeakValueDictionary()})

    async def _scope(self, call: ToolCall, per: Per) -> str:
        if callable(per):
            return await kit.scope_key(call, per)
        if per in ("all", "tool"):
            return ""
        session = kit.session_of(per, call.session, f"the Cache of '{call.tool_name}'")
        return session.key if per == "session" else str(session.tenant)


class _Shelf:
    """One tool's results."""

    def __init__(self, cache: Cache, tool: Tool) -> None:
        self.cache = cache
        self.tool = tool
        self.results: kit.PerRuntime[TTLCache[Any, _Entry]] = kit.PerRuntime(
            lambda: TTLCache(cache.max_size, cache.ttl, lambda: RUNTIME.clock.now())
        )
        self._id = kit.unique_id()
        self._fetching: dict[Any, ToolCall] = {}
        self._wanted: set[Any] = set()
        """The keys being fetched. An invalidation takes one out, so that its result is not kept."""

    async def key_of(self, call: ToolCall) -> Hashable:
        if self.cache.key is not None:
            answer = await kit.consult(call, "Cache(key=)", self.cache.key, call)
            return _KEYS.of_value(call.tool_name, answer)
        parameters = call.tool.parameters
        key = parameters.has_fixed_names and _key_of(tuple(call.inputs.values()))
        if not key:
            spelt = _KEYS.of_inputs(call)
            key = spelt if len(spelt) < _LONG_KEY else kit.digest(spelt)
        receiver = parameters.receiver
        return key if receiver is None else (kit.identity(call.arguments[receiver]), key)

    async def fill(self, call: ToolCall, key: Any, inner: Handler) -> Any:
        """Run the call, unless a duplicate that is ahead of it leaves a result."""
        fetcher = self._fetching.get(key)
        if fetcher and any(caller is fetcher for caller, _ in kit.callers_of(call)):
            return await inner(call)  # It was made by that duplicate, and would wait for itself.
        place = Place(f"{self._id}{key!r}", call)
        try:
            with place:
                while not place.is_first:
                    await place.wait_in_time(call, "a duplicate call", None)
                with LOCK:
                    entry = self.results.get().get(key)
                if entry is None:
                    if place.bad_news is not None:
                        raise place.bad_news
                    return await self._fetch(call, key, inner, place)
        except BaseException:
            place.__exit__()  # An interrupt may have come as it joined or left the line.
            raise
        kit.emit("cache_hit", call, logging.DEBUG, cache=self.cache.name)
        return entry[0] if entry[1] else kit.private_copy(entry[0])

    def invalidate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        call = kit.new_call(self.tool, args, kwargs)
        try:
            self.tool.parameters.bind(*args, **kwargs)
            if self.tool.validation:
                self.tool.validation.examine(call)
        except (TypeError, ValidationError):
            return False
        self.drop(kit.run_off_loop(call, lambda: self.key_of(call)))
        return True

    def drop(self, key: Hashable | None) -> None:
        with LOCK:
            results = self.results.get()
            self._wanted -= {other for other in tuple(self._wanted) if key in (None, other[1])}
            for stored in [stored for stored in results if key in (None, stored[1])]:
                results.pop(stored, None)

    async def _fetch(self, call: ToolCall, key: Any, inner: Handler, place: Place) -> Any:
        try:
            self._fetching[key] = call
            self._wanted.add(key)
            value = await inner(call)
            is_open = call.attempt is not None and call.attempt.unfinished is not None
            if not (is_open or kit.is_control_value(value) or kit.is_error_value(value)):
                self._keep(key, value)
            return value
        except Exception as error:
            # Otherwise each duplicate would wait for all those ahead to meet it in turn.
            if kit.verdict_on(call, error).outcome in (Outcome.FAILED, Outcome.DECLINED):
                place.pass_back(error)
            raise
        finally:
            self._fetching.pop(key, None)
            self._wanted.discard(key)

    def _keep(self, key: Any, value: Any) -> None:
        is_safe = kit.is_immutable(value)
        kept = value if is_safe else kit.private_copy(value)
        with LOCK:
            if kept is not NO_VALUE and key in self._wanted:
                self.results.get()[key] = kept, is_safe


def _key_of(values: tuple[Any, ...]) -> Hashable | None:
    """Return a key for plain values, which need no spelling out."""
    for value in values:
        if type(value) not in _TOLD_BY_EQUALITY:
            types = tuple(map(type, values))
            return values + types if _is_flat(types) else None
    return values
