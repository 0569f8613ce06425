"""Swaps a guarded tool's body or policy within a block."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Unpack

from agentguard._support.kinds import kind_of
from agentguard._support.locking import LOCK
from agentguard.chain import assemble
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.events import AUDIENCE
from agentguard.core.layer import Handler
from agentguard.core.tool import ON_BUILD, TOOLS, Tool
from agentguard.errors import ConfigurationError
from agentguard.guard import tool_of
from agentguard.policy import Options, check_options
from agentguard.testing.isolation import empty_cache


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
def changed(tool: Tool, change: Callable[[Tool, contextlib.ExitStack], None]) -> Iterator[None]:
    """Apply a change to the tool, and to the copies that toolboxes and agents make of it."""
    with contextlib.ExitStack() as undo:

        def apply(candidate: Tool) -> None:
            if candidate.id == tool.id:
                undo.callback(vars(candidate).update, dict(vars(candidate)))
                change(candidate, undo)

        with LOCK:
            existing = list(TOOLS)
        for candidate in existing:
            apply(candidate)
        ON_BUILD.append(apply)
        undo.callback(ON_BUILD.remove, apply)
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
    stand_in = None if body is None else _suited(settings.callback("body", body, None), target)

    def change(tool: Tool, undo: contextlib.ExitStack) -> None:
        if changes or drops_policy:
            tool.own = {**tool.own, **changes}
            tool.inherited = {} if drops_policy else tool.inherited
            assemble(tool, tool.options)
        if stand_in is not None:
            tool.body = stand_in
            # Real results must not hide the new body, nor its results outlive the block.
            if cache := tool.options.get("cache"):
                undo.enter_context(empty_cache(cache, tool))

    def pass_on(call: ToolCall, proceed: Handler) -> Awaitable[Any]:
        return proceed(call)

    AUDIENCE.add(watcher=pass_on)  # With an audience, a cache hit does not skip the layers.
    try:
        with changed(target, change):
            yield
    finally:
        AUDIENCE.remove(watcher=pass_on)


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
