"""Makes the function that users call, and finds the chain behind one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from agentguard._support.kinds import underlying
from agentguard.core.drivers import Chain, driver_for
from agentguard.core.tool import Tool, namesake_of

_CHAIN = "__agentguard__"


def guarded_function(chain: Chain) -> Callable[..., Any]:
    """Return a function of the tool's kind and signature that runs the chain."""
    wrapper = driver_for(chain)
    _dress(wrapper, chain.tool)
    chain.code = wrapper.__code__
    setattr(wrapper, _CHAIN, chain)
    return wrapper  # type: ignore[no-any-return]


def chain_of(function: Any) -> Any:
    """Return the chain of a function that `guard` made, or None for any other."""
    target = function.__func__ if inspect.ismethod(function) else function
    chain = getattr(target, _CHAIN, None) if inspect.isfunction(target) else None
    # Another decorator's `wraps` copies the attribute, without being what it describes.
    return chain if chain is not None and chain.code is target.__code__ else None


def tool_of(function: Any) -> Tool | None:
    """Return the facts about a function that `guard` made, or None for any other."""
    chain: Chain | None = chain_of(function)
    return chain.tool if chain else None


def _dress(wrapper: Any, tool: Tool) -> None:
    """Make the wrapper look like the tool, to people and to frameworks that read its signature."""
    function = tool.function
    if inspect.isroutine(function) and not isinstance(function, functools.partial):
        functools.update_wrapper(wrapper, function)
    else:  # A partial or a callable object, whose attributes are its state and not ours to copy.
        functools.update_wrapper(wrapper, namesake_of(function), updated=())
        wrapper.__doc__ = wrapper.__doc__ or underlying(function).__doc__
        wrapper.__annotations__ = tool.parameters.hints()
        wrapper.__wrapped__ = function
    # Tracebacks and "never awaited" warnings then name the tool.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"guarded {tool.name}")
