"""Refuses layers whose state would be mixed up, or split, because of the names it is found by."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from agentguard._support.locking import LOCK
from agentguard._support.values import SCALARS
from agentguard.core.runtime import PerRuntime
from agentguard.core.tool import Tool, namesake_of
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Store

if TYPE_CHECKING:
    from agentguard.kit.state import Scope

_BY_KEY: PerRuntime[dict[tuple[str, str], "weakref.WeakSet[Scope]"]] = PerRuntime(dict)


def require_distinct_name(scope: "Scope", store: Store) -> None:
    if problem := _problem(scope, store):
        raise ConfigurationError(problem)


def _problem(scope: "Scope", store: Store) -> str:
    layer, tool = scope.layer, scope.tool
    if layer.name is None and not store.is_shared:
        return ""
    with LOCK:
        if layer.name is None and not scope.per_tool:
            for other in layer.scopes:
                if other.tool.name != tool.name and not other.per_tool:
                    return (
                        f"one {type(layer).__name__} is shared by '{other.tool.name}' and "
                        f"'{tool.name}'; in a shared store that needs name="
                    )
        stem = layer.stem(store, tool, scope.per_tool)
        rivals = _BY_KEY.get().setdefault((store.id, stem), weakref.WeakSet())
        # The rivals agree with each other, so one stands for all.
        rival = next((other for other in rivals if not _is_same_tool(scope, other)), None)
        problem = "" if rival is None else _collision(scope, rival)
        if not problem:
            rivals.add(scope)
        return problem


def _is_same_tool(first: "Scope", second: "Scope") -> bool:
    """Whether it is one tool that is defined again, perhaps with a new limit."""
    mine, theirs = first.tool, second.tool
    if mine.id == theirs.id:
        return True
    if _origin(mine) != _origin(theirs):
        return False
    # A policy may limit a tool that is made anew for each request. It may not share its results.
    if first.layer is second.layer and not first.layer.always_per_tool:
        return True
    pairs = itertools.zip_longest(_bound_to(mine.function), _bound_to(theirs.function))
    return all(a is b or (type(a) is type(b) and type(a) in SCALARS and a == b) for a, b in pairs)


def _origin(tool: Tool) -> tuple[str, ...]:
    namesake = namesake_of(tool.function)
    return tool.name, getattr(namesake, "__module__", ""), namesake.__qualname__


def _bound_to(function: Any) -> Iterator[Any]:
    """Yield what makes one function from a definition differ from another, as "eu" from "us"."""
    if isinstance(function, functools.partial):
        yield from (*function.args, *function.keywords.values(), *_bound_to(function.func))
    elif inspect.isfunction(function):
        yield from function.__defaults__ or ()
        yield function.__code__ if function.__name__ == "<lambda>" else None
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not assigned yet.
                yield cell.cell_contents
    else:
        yield getattr(function, "__self__", function)


def _collision(first: "Scope", second: "Scope") -> str:
    layer, tool = first.layer, first.tool
    kind = type(layer).__name__
    if layer.name is None:
        if layer is second.layer and not first.per_tool:
            return ""
        return (
            f"two tools are named '{tool.name}', so their {kind} state would be mixed up in the "
            "shared store; give the tools or the layers different names"
        )
    pers = {"key" if callable(p.layer.per) else p.layer.per or "all" for p in (first, second)}
    if layer.rules != second.layer.rules or len(pers) > 1:
        return f"two {kind}s with different settings are both named '{layer.name}'"
    return ""
