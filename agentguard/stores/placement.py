"""Finds a layer's state: in which store, under which name, and whose share of it.

A key is `kind:name:scope`. In memory an unnamed layer has a store of its own, which goes when the
layer does. In a shared store it is known by its tool. What belongs to an anonymous session stays
in memory with that session, since no other process can enter it.
"""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Literal, TypeAlias

from agentguard._support.entries import current_session
from agentguard._support.fingerprint import digest
from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK
from agentguard.algorithms.machine import Machine
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.callbacks import consult, require_callable_from
from agentguard.core.keys import KeyMaker
from agentguard.core.session import Session, key_part
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Cell, Store
from agentguard.stores.memory import MemoryStore
from agentguard.stores.naming import require_distinct_name
from agentguard.stores.registry import STORES

Per: TypeAlias = Literal["all", "tool", "session", "tenant"] | Callable[[ToolCall], Any]

_SCOPES = ("all", "tool", "session", "tenant")
_KEYS = KeyMaker("per=")
_ANONYMOUS: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()

LAYERS: "weakref.WeakSet[StatefulLayer]" = weakref.WeakSet()
"""Every stateful layer that is alive."""


def check_per(per: Any) -> Per | None:
    if per is None or per in _SCOPES:
        checked: Per | None = per
        return checked
    if callable(per):
        return settings.callback("per", per)
    raise settings.invalid("per", f"one of {', '.join(map(repr, _SCOPES))}, or a function", per)


def session_of(per: str, session: Session | None, owner: str) -> Session:
    """Return the session that `per="session"` or `per="tenant"` refers to."""
    if session is None or (per == "tenant" and session.tenant is None):
        raise ConfigurationError(
            f'{owner} has per="{per}", but there is no {per}; '
            f"call it inside `with session({'tenant=...' if per == 'tenant' else '...'}):`"
        )
    return session.owner


def anonymous_store(session: Session, *, findable: bool = False) -> Store:
    """Return the store that lives and dies with this session."""
    store: Store = session.state.get(Store) or session.state.setdefault(Store, MemoryStore())
    if findable:
        with LOCK:
            _ANONYMOUS[session.key] = store
    return store


def find_anonymous_store(session_key: str) -> Store | None:
    return _ANONYMOUS.get(session_key)


class StatefulLayer:
    """Base of the layers that keep state in a store."""

    machine: ClassVar[type[Machine]]
    always_per_tool: ClassVar[bool] = False

    def __init__(self, rules: Any, name: str | None, store: Any, per: Per | None) -> None:
        self.name = None if name is None else settings.text("name", name)
        self.per = check_per(per)
        self.rules = rules
        self.key_suffix = ""
        """Tells apart states of one name that could not be one state, such as two periods."""
        self._store = None if store is None else STORES.open(store)
        self._memory: Store | None = None
        self._id = unique_id()
        self.placements: weakref.WeakSet[Placement] = weakref.WeakSet()
        with LOCK:
            LAYERS.add(self)

    def place(self, tool: Tool, *, per_tool: bool = False) -> "Placement":
        """Bind the layer to a tool. With `per_tool`, its state is that tool's alone."""
        require_callable_from(tool, "per=", self.per)
        placement = Placement(self, tool, per_tool or self.always_per_tool or self.per == "tool")
        require_distinct_name(placement, self._store or STORES.expected())
        with LOCK:
            self.placements.add(placement)
        return placement

    def store(self, default: Store | None = None) -> Store:
        store = self._store or default or STORES.default()
        if self.name is not None or store.is_shared:
            return store
        if self._memory is None:
            with LOCK:
                self._memory = self._memory or MemoryStore()
        return self._memory

    def stem(self, store: Store, tool: Tool | None, per_tool: bool) -> str:
        """Return the part of a key that comes before the scope."""
        if self.name is not None:
            name = key_part(self.name) + (f"/{key_part(tool.name)}" if tool and per_tool else "")
        elif store.is_shared:
            name = f"/{key_part(tool.name) if tool else ''}"
        else:
            name = f"/{key_part(tool.name)}/{tool.id}" if tool and per_tool else "/"
        return f"{self.machine.kind}:{name}{self.key_suffix}:"

    def cell(
        self,
        per: Per | None,
        session: Session | None,
        tool: Tool | None = None,
        per_tool: bool = False,
        *,
        key: str = "",
        rules: Any = None,
    ) -> Cell:
        """Return the state for one scope. `key` tells apart several states within that scope."""
        store, scope = self.store(), ""
        stem = self.stem(store, tool, per_tool)
        if per in ("session", "tenant"):
            owner = f"the {type(self).__name__} of '{tool.name}'" if tool else type(self).__name__
            session = session_of(per, session, owner)
            scope = f"tenant={key_part(session.tenant or '')}"
            if per == "session":
                scope = f"session={session.key}"
                if session.id is None:
                    store = anonymous_store(session, findable=bool(key))
                    stem += "" if self.name else f"{self._id}/"
        if key:
            scope += f":{key}"
        rules = self.rules if rules is None else rules
        return store.cell(self.machine, stem + scope, rules, pinned=not scope)

    def visible_cells(self) -> list[Cell]:
        """Return the current session's or tenant's states, or outside of one, all of them."""
        session = current_session()
        has_scope = session is not None and (
            self.per == "session" or (self.per == "tenant" and session.tenant is not None)
        )
        owners = self._owners()
        if has_scope:
            cells = [self.cell(self.per, session, *owner) for owner in owners]
            return list({cell.id: cell for cell in cells}.values())
        store = self.store(STORES.expected())
        stems = {self.stem(store, *owner) for owner in owners}
        is_scoped = self.always_per_tool or self.per not in (None, "all")
        keys = [key for stem in stems for key in (store.keys(stem) if is_scoped else [stem])]
        return [store.cell(self.machine, key, self.rules) for key in keys]

    def reset(self) -> None:
        """Start afresh: for the current session or tenant if that is its scope, or else for all."""
        for cell in self.visible_cells():
            cell.apply(self.machine.reset)  # type: ignore[attr-defined]

    def forget(self) -> None:
        """Drop what this object holds in memory, as if it were new."""
        self._memory = None

    def _owners(self) -> list[tuple[Tool | None, bool]]:
        with LOCK:
            return [(placed.tool, placed.per_tool) for placed in self.placements] or [(None, False)]


class Placement:
    """A stateful layer on one tool.

    Attributes:
        local: The state, once known, if it is in memory and the same for every call.
    """

    def __init__(self, layer: StatefulLayer, tool: Tool, per_tool: bool) -> None:
        self.layer = layer
        self.tool = tool
        self.per_tool = per_tool
        self._fixed: Cell | None = None
        self.local: Any = None
        self._checked_in: Store | None = None

    async def find(self, call: ToolCall, per: Per | None = None, key: str = "") -> Cell:
        """Return the cell for this call. `per` stands in if the layer has none of its own."""
        per = self.layer.per or per
        is_fixed = not key and per in (None, "all", "tool")
        if is_fixed and self._fixed is not None:
            return self._fixed
        version = STORES.version
        self.check_names()
        if callable(per):
            key = await scope_key(call, per) + key
        cell = self.layer.cell(per, call.session, self.tool, self.per_tool, key=key)
        if is_fixed:
            with LOCK:
                if version == STORES.version:
                    self._fixed, self.local = cell, cell.local
        return cell

    def forget_cell(self) -> None:
        self._fixed = self.local = None

    def check_names(self) -> None:
        store = self.layer.store()
        if store is not self._checked_in:
            require_distinct_name(self, store)
            self._checked_in = store


async def scope_key(call: ToolCall, per: Callable[[ToolCall], Any]) -> str:
    """Return a digest of what `per` answers, which may be an argument's value."""
    answer = await consult(call, "per=", per, call)
    if answer is None:
        raise ConfigurationError(f"per= of '{call.tool_name}' returned None instead of a key")
    return digest(_KEYS.of_value(call.tool_name, answer))


def use_store(target: Any) -> None:
    """Make this the default store, also for tools that are already decorated. None resets it.

    Each of those tools checks its names at its next call, so that one cannot stop the others.
    """
    store = STORES.from_environment() if target is None else STORES.open(target)
    with LOCK:
        STORES.chosen = None if target is None else store
        STORES.version += 1
        for layer in LAYERS:
            for placement in layer.placements:
                placement.forget_cell()
