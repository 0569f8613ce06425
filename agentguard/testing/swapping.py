"""Swaps a guarded tool's body or policy within a block."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Unpack

from agentguard._support.kinds import kind_of
from agentguard._support.locking import LOCK
from agentguard.chain import Chain
from agentguard.core import settings
from agentguard.core.runtime import RUNTIME
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError
from agentguard.guard import tool_of
from agentguard.policy import Options, check_options


def find_tool(function: Any) -> Tool:
    """Return the guarded tool that `function` is, or that it wraps."""
    target = function
    while target is not None:
        if tool := tool_of(target):
            return tool
        target = target.func if isinstance(target, functools.partial) else _wrapped(target)
    name = getattr(function, "__name__", type(function).__name__)
    raise ConfigurationError(f"'{name}' is not a guarded tool; pass what `guard` returned")


@contextlib.contextmanager
def changed(tool: Tool, change: Callable[[Chain, contextlib.ExitStack], None]) -> Iterator[None]:
    """Apply a change to the tool's chain, and to the copies that toolboxes and agents make."""
    with contextlib.ExitStack() as undo:

        def apply(chain: Chain) -> None:
            if chain.tool.id == tool.id:
                undo.callback(chain.restore, chain.assembly())
                undo.callback(setattr, chain.body, "function", chain.body.function)
                change(chain, undo)

        with LOCK:
            existing = list(RUNTIME.chains)
        for chain in existing:
            apply(chain)
        RUNTIME.overrides.append(apply)
        undo.callback(RUNTIME.overrides.remove, apply)
        yield


@contextlib.contextmanager
def override(
    tool: Callable[..., Any], /, body: Callable[..., Any] | None = None, **options: Unpack[Options]
) -> Iterator[None]:
    """Within the block, run another body beneath the tool's layers, or other layers around it.

    It holds in every thread, wherever the tool was imported, and in toolboxes and agents.

    Args:
        tool: A guarded function.
        body: Takes the tool's arguments. A plain function serves for any kind of tool; for a
            stream it returns the items.
        options: `guard`'s keywords. They win over the tool's own, and so do those of a `policy=`
            given here. None switches a layer off, and `policy=None` all that the tool inherits.

    Raises:
        ConfigurationError: The tool is not guarded, or the body or an option does not suit it.
    """
    target = find_tool(tool)
    changes = check_options("override", options)
    if "name" in changes:
        raise ConfigurationError("override cannot change a tool's name")
    drops_policy = changes.get("policy", True) is None
    if policy := changes.pop("policy", None):
        changes = {**policy.options, **changes}
    other_body = None if body is None else _suited(settings.callback("body", body, None), target)

    def change(chain: Chain, undo: contextlib.ExitStack) -> None:
        if changes or drops_policy:
            chain.reassemble({**chain.own, **changes}, {} if drops_policy else chain.policy)
        if other_body is not None:
            chain.body.function = other_body
            # Real results must not hide the new body, nor its results outlive the block.
            if cache := chain.tool.options.get("cache"):
                for shelf in cache.shelves():
                    if shelf.tool.id == target.id:
                        undo.enter_context(shelf.results.set_aside())

    with changed(target, change):
        yield


def _wrapped(function: Any) -> Any:
    return vars(function).get("__wrapped__") if hasattr(function, "__dict__") else None


def _suited(body: Callable[..., Any], tool: Tool) -> Callable[..., Any]:
    """Return `body` as the kind of function that the tool is."""
    kind = kind_of(body)
    if kind is tool.kind:
        return body
    if kind.is_async or (kind.is_stream and not tool.is_stream):
        raise ConfigurationError(
            f"the body ({kind.value}) cannot stand in for '{tool.name}' ({tool.kind.value})"
        )

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        value = body(*args, **kwargs)
        return await value if isinstance(value, Awaitable) else value

    def generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from body(*args, **kwargs))

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        for item in body(*args, **kwargs):
            yield item

    if not tool.is_stream:
        return coroutine
    return async_generator if tool.is_async else generator
