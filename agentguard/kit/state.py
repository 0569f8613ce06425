"""Finds a layer's state: in which store, under which name, and whose share of it.

A key is `kind:name:scope`. In memory an unnamed layer has a store of its own, which goes when the
layer does. In a shared store it is known by its tool. What belongs to an anonymous session stays
in memory with that session, since no other process can enter it.
"""

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, Self, TypeAlias

from agentguard._support.entries import current_session
from agentguard._support.fingerprint import digest
from agentguard._support.locking import LOCK
from agentguard.algorithms.machine import Machine
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.callbacks import consult, require_callable_from
from agentguard.core.keys import KeyMaker
from agentguard.core.runtime import RUNTIME, PerRuntime
from agentguard.core.session import Session, key_part
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError
from agentguard.kit.naming import require_distinct_name
from agentguard.kit.portable import Portable
from agentguard.kit.shares import Share
from agentguard.stores.base import Cell, Store
from agentguard.stores.memory import MemoryStore
from agentguard.stores.opening import default_store, expected_store, open_store

Per: TypeAlias = Literal["all", "tool", "session", "tenant"] | Callable[[ToolCall], Any]

_SCOPES = ("all", "tool", "session", "tenant")
_KEYS = KeyMaker("per=")
_ANONYMOUS: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()


class StatefulLayer(Portable):
    """Base of the layers that keep state in a store.

    Args:
        rules: The settings that `machine`'s operations are given. They must be hashable.
        name: Finds its state by this name, also in other processes.
        store: Keeps its state here rather than in the default store.
        per: `"all"`, `"tool"`, `"session"`, `"tenant"` or `key(call)`: who shares one state.
    """

    machine: ClassVar[type[Machine]]
    always_per_tool: ClassVar[bool] = False

    key_suffix = ""
    """Tells apart states of one name that could not be one state, such as two periods."""

    share: Share | None = None
    """Set on what `of` returns."""

    _whole: "StatefulLayer"
    _own_store: Store | None = None
    _scopes: "weakref.WeakSet[Scope] | tuple[()]" = ()

    def __init__(
        self, rules: Any = None, name: str | None = None, store: Any = None, per: Per | None = None
    ) -> None:
        self.name = None if name is None else settings.text("name", name)
        self.per = per if per is None else check_per(per)
        self.rules = rules
        if store is not None:
            self._own_store, self._made_in = open_store(store), RUNTIME.era

    def of(
        self,
        *,
        tenant: str | None = None,
        session: Session | str | None = None,
        tool: Callable[..., Any] | str | None = None,
        key: Any = None,
    ) -> Self:
        """Return one share of this layer, to read or change from anywhere.

        It has the layer's own state attributes and `reset()`.

        Args:
            tenant: For `per="tenant"`, or with the id of a tenant's session.
            session: A session or its id.
            tool: A guarded function or its name, where each tool has a state of its own.
            key: What the function in `per=` returns.

        Raises:
            ConfigurationError: The layer is not divided in that way.
        """
        self._require_whole()
        view = object.__new__(type(self))
        vars(view).update(vars(self), share=Share.checked(tenant, session, tool, key), _whole=self)
        view.visible_cells()
        return view

    def cells_of(self, share: Share) -> list[Cell]:
        """Return the states that make up a share."""
        per, kind, store = self.per, type(self).__name__, self.store(expected_store())
        if per is None and self.always_per_tool:  # Each call chooses the scope of these.
            per = "session" if share.session else "tenant" if share.tenant else None
        needed = "key" if callable(per) else None if per == "all" else per
        owners: list[tuple[Any, bool]] = [(s.tool, s.per_tool) for s in self.scopes]
        allowed = {"tenant"} if per == "session" else set()
        if not owners or any(per_tool for _, per_tool in owners):
            allowed.add("tool")
        share.require(kind, needed, allowed)
        if share.tool is not None:
            owners = [owner for owner in owners if owner[0].name == share.tool]
            if not owners and self.name is None and not store.is_shared:
                raise ConfigurationError(f"no tool named '{share.tool}' has this {kind}")
            # The tool may be another process's.
            per_tool = per == "tool" or self.always_per_tool or bool(self.scopes)
            owners = owners or [(SimpleNamespace(name=share.tool), per_tool)]
        key = digest(_KEYS.of_value(kind, share.key)) if callable(per) else ""
        cells = [
            self.cell(per, share.as_session(), *owner, key=key, store=store)
            for owner in owners or [(None, False)]
        ]
        if self.always_per_tool:  # These keep a state for each call's key, beneath the share's.
            beneath = ":" if per in ("session", "tenant") else ""
            cells = [
                cell.store.cell(self.machine, found, self.rules)
                for cell in cells
                for found in cell.store.keys(cell.key + beneath)
            ]
        return list({cell.id: cell for cell in cells}.values())

    def _require_whole(self) -> None:
        if self.share is not None:
            raise ConfigurationError(
                f"of() gives one share to read or change; use the {type(self).__name__} itself here"
            )

    def scope(self, tool: Tool, *, per_tool: bool = False) -> "Scope":
        """Bind the layer to a tool. With `per_tool`, its state is that tool's alone."""
        self._require_whole()
        require_callable_from(tool, "per=", self.per)
        scope = Scope(self, tool, per_tool or self.always_per_tool or self.per == "tool")
        require_distinct_name(scope, self.own_store or expected_store())
        with LOCK:
            if isinstance(self._scopes, tuple):
                self._scopes = weakref.WeakSet()
            self._scopes.add(scope)
        return scope

    @property
    def scopes(self) -> list["Scope"]:
        """One for each tool that has this layer."""
        with LOCK:
            return list(self._scopes)

    @property
    def own_store(self) -> Store | None:
        """Its `store=`. A test that is isolated leaves those of the program's layers alone."""
        if self._own_store and RUNTIME.era.is_isolated and self._made_in is not RUNTIME.era:
            return None
        return self._own_store

    def store(self, default: Store | None = None) -> Store:
        store = self.own_store or default or default_store()
        return store if self.name is not None or store.is_shared else self._memory.get()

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
        store: Store | None = None,
    ) -> Cell:
        """Return the state for one scope. `key` tells apart several states within that scope."""
        self._require_whole()
        store, scope = store or self.store(), ""
        stem = self.stem(store, tool, per_tool)
        if per in ("session", "tenant"):
            owner = f"the {type(self).__name__} of '{tool.name}'" if tool else type(self).__name__
            session = session_of(per, session, owner)
            scope = f"tenant={key_part(session.tenant or '')}"
            if per == "session":
                scope = f"session={session.key}"
                if session.id is None:
                    store = memory_of(session, findable=bool(key))
                    stem += "" if self.name else f"{self.id}/"
        if key:
            scope += f":{key}"
        return store.cell(self.machine, stem + scope, self.rules, pinned=not scope)

    def visible_cells(self) -> list[Cell]:
        """Return the current session's or tenant's states, or outside of one, all of them."""
        if self.share is not None:
            return self._whole.cells_of(self.share)
        store = self.store(expected_store())
        owners: list[tuple[Tool | None, bool]] = [(s.tool, s.per_tool) for s in self.scopes]
        owners = owners or [(None, False)]
        session = current_session()
        if session and (self.per == "session" or (self.per == "tenant" and session.tenant)):
            cells = [self.cell(self.per, session, *owner, store=store) for owner in owners]
            return list({cell.id: cell for cell in cells}.values())
        stems = {self.stem(store, *owner) for owner in owners}
        is_scoped = self.always_per_tool or self.per not in (None, "all")
        keys = [key for stem in stems for key in (store.keys(stem) if is_scoped else [stem])]
        return [store.cell(self.machine, key, self.rules) for key in keys]

    def reset(self) -> None:
        """Start afresh: for the current session or tenant if that is its scope, or else for all."""
        for cell in self.visible_cells():
            cell.apply(self.machine.reset)

    @functools.cached_property
    def _memory(self) -> PerRuntime[MemoryStore]:
        return vars(self).setdefault("_memory", PerRuntime(MemoryStore))  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, Any]:
        """A worker has not been configured, so the shared store in force here goes along."""
        self._require_whole()
        address = getattr(self.own_store or expected_store(), "address", None)
        if address is not None and not isinstance(address.place, str):
            raise ConfigurationError(
                "a guarded function cannot take a Redis client to another process; give the store "
                "as a URL"
            )
        here = ("_scopes", "_made_in", "_memory")
        return {k: v for k, v in vars(self).items() if k not in here} | {"_own_store": address}

    def __setstate__(self, state: dict[str, Any]) -> None:
        address = state["_own_store"]
        store = address and open_store(address)
        super().__setstate__(state | {"_own_store": store, "_made_in": RUNTIME.era})


class Scope:
    """A stateful layer on one tool. It finds the share of the state that a call has."""

    def __init__(self, layer: StatefulLayer, tool: Tool, per_tool: bool) -> None:
        self.layer = layer
        self.tool = tool
        self.per_tool = per_tool
        self._checked_in: Store | None = None

    async def cell(self, call: ToolCall, per: Per | None = None, key: str = "") -> Cell:
        """Return the state for this call.

        Args:
            call: The call.
            per: Stands in if the layer has none of its own.
            key: Tells apart several states within the scope.
        """
        per, store = self.layer.per or per, self.layer.store()
        if store is not self._checked_in:  # A tool that does not suit a new store fails alone.
            require_distinct_name(self, store)
            self._checked_in = store
        if callable(per):
            key = await scope_key(call, per) + key
        return self.layer.cell(per, call.session, self.tool, self.per_tool, key=key, store=store)


def check_per(per: Any) -> Per | None:
    if per is None or per in _SCOPES:
        checked: Per | None = per
        return checked
    if callable(per):
        return settings.callback("per", per)
    raise settings.invalid("per", f"one of {', '.join(map(repr, _SCOPES))}, or a function", per)


async def scope_key(call: ToolCall, per: Callable[[ToolCall], Any]) -> str:
    """Return a digest of what `per` answers, which may be an argument's value."""
    answer = await consult(call, "per=", per, call)
    if answer is None:
        raise ConfigurationError(f"per= of '{call.tool_name}' returned None instead of a key")
    return digest(_KEYS.of_value(call.tool_name, answer))


def session_of(per: str, session: Session | None, owner: str) -> Session:
    """Return the session that `per="session"` or `per="tenant"` refers to."""
    if session is None or (per == "tenant" and session.tenant is None):
        raise ConfigurationError(
            f'{owner} has per="{per}", but there is no {per}; '
            f"call it inside `with session({'tenant=...' if per == 'tenant' else '...'}):`"
        )
    return session.owner


def memory_of(session: Session, *, findable: bool = False) -> Store:
    """Return the store that lives and dies with this session object."""
    store: Store = session.state.get(Store) or session.state.setdefault(Store, MemoryStore())
    if findable:
        with LOCK:
            _ANONYMOUS[session.key] = store
    return store


def find_memory_of(session_key: str) -> Store | None:
    return _ANONYMOUS.get(session_key)
