"""Refuses layers whose state would be mixed up, or split, because of the names it is found by."""

import gc
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from agentguard.core.errors import ConfigurationError
from agentguard.core.locking import LOCK
from agentguard.stores.base import Store

if TYPE_CHECKING:
    from agentguard.stores.placement import Placement

_BY_KEY: dict[tuple[str, str], "weakref.WeakSet[Placement]"] = {}


def require_distinct_names(placements: Callable[[], list[tuple["Placement", Store]]]) -> None:
    """Check each placement in its store. They come from a function, so that none is kept alive."""

    def first_problem() -> str:
        return next(filter(None, (_problem(*pair) for pair in placements())), "")

    if first_problem():
        gc.collect()  # The trouble may be with a tool that nobody can call any more.
        if problem := first_problem():
            raise ConfigurationError(problem)


def _problem(placement: "Placement", store: Store) -> str:
    layer, tool = placement.layer, placement.tool
    if layer.name is None and not store.is_shared:
        return ""
    with LOCK:
        if layer.name is None and not placement.per_tool:
            for other in layer.placements:
                if other.tool.name != tool.name and not other.per_tool:
                    return (
                        f"one {type(layer).__name__} is shared by '{other.tool.name}' and "
                        f"'{tool.name}'; in a shared store that needs name="
                    )
        stem = layer.stem(store, tool, placement.per_tool)
        rivals = _BY_KEY.setdefault((store.id, stem), weakref.WeakSet())
        # The rivals agree with each other, so one stands for all.
        rival = next((other for other in rivals if not _is_same_tool(placement, other)), None)
        problem = "" if rival is None else _collision(placement, rival)
        if not problem:
            rivals.add(placement)
        return problem


def _is_same_tool(first: "Placement", second: "Placement") -> bool:
    """Whether it is one tool that is defined again, perhaps with a new limit."""
    return (first.tool.name, first.tool.origin) == (second.tool.name, second.tool.origin)


def _collision(first: "Placement", second: "Placement") -> str:
    layer, tool = first.layer, first.tool
    kind = type(layer).__name__
    if layer.name is None:
        if layer is second.layer and not first.per_tool:
            return ""
        return (
            f"two tools are named '{tool.name}', so their {kind} state would be mixed up in the "
            "shared store; give the tools or the layers different names"
        )
    scopes = {"key" if callable(p.layer.per) else p.layer.per or "all" for p in (first, second)}
    if layer.rules != second.layer.rules or len(scopes) > 1:
        return f"two {kind}s with different settings are both named '{layer.name}'"
    return ""
