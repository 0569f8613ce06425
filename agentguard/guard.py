"""The `guard` decorator."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, Unpack, cast, overload

from agentguard._support.kinds import underlying
from agentguard._support.locking import LOCK
from agentguard.chain import assemble
from agentguard.core import settings
from agentguard.core.drivers import DRIVERS
from agentguard.core.tool import ON_BUILD, TOOLS, Tool
from agentguard.policy import Options, Policy, check_options

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RECORD = "__agentguard__"


class _Record(NamedTuple):
    """What a guarded function was made from."""

    wrapper: Callable[..., Any]
    tool: Tool


@overload
def guard(function: _Function, /, **options: Unpack[Options]) -> _Function: ...
@overload
def guard(**options: Unpack[Options]) -> Callable[[_Function], _Function]: ...
def guard(function: Any = None, /, **options: Unpack[Options]) -> Any:
    """Return a function of the same kind and signature that runs `function` inside the layers.

    Use it as `@guard`, `@guard(...)` or `guard(function, ...)`. With no keywords it validates the
    arguments and takes part in the enclosing session. Durations are seconds or a `timedelta`, and
    money is in US dollars.

    Args:
        validate_input: Check and repair the arguments by their hints. On by default.
        schema: A JSON Schema to check keyword arguments by, in place of hints.
        custom_validators: `[check(call)]`, run before the tool.
        fallback: A function with the tool's signature, or a list of them to try in order.
        cache: A `Cache`.
        at_most_once: True or an `AtMostOnce`.
        approval: True or an `Approval`.
        deadline: The time for all attempts and waits together.
        retry: A `Retry`. `max_retries=n` is short for `Retry(n)`.
        circuit_breaker: A `CircuitBreaker`.
        rate_limit: A `RateLimiter`.
        concurrency_limit: A `ConcurrencyLimiter`.
        budget: A `Budget`, or a list of them.
        output_validators: `[check(call, value)]`, run on each attempt's result.
        verify_response: True or a `ResponseVerifier`.
        validate_output: Check the result by the return hint.
        timeout: The time for one attempt, or for each item of a stream.
        name: The tool's name, if not the function's.
        cost: The price of an attempt: a number, a `Cost` or an `LLMCost`.
        idempotent: The tool is safe to repeat, also after a timeout.
        read_only: The tool has no side effects, and so is idempotent.
        polled: Repeating the tool is no loop.
        ignore: The tool's errors that are answers, not failures: types, or `f(error) -> bool`.
        injected: Parameters that a framework fills, beyond those that their hints give away.
        policy: A `Policy`. The keywords given here win over it.
        layers: Your own `Layer`s, outermost first.
        on_event: Listeners for this tool's events.
        mode: `"observe"` makes this guard's breaker, limiters, budgets and verifier report what
            they would refuse, and let it pass.

    Raises:
        ConfigurationError: An option is misspelt, impossible or at odds with another.
    """
    own = check_options("guard", options)
    policy = own.pop("policy", None)

    def decorate(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))
        return build(function, own, policy.options if policy else {})

    return decorate if function is None else decorate(function)


def ensure_guarded(
    function: _Function, /, *, twin_of: Callable[..., Any] | None = None, **options: Unpack[Options]
) -> _Function:
    """Like `guard`, but never guards twice: for code that takes other people's tools.

    If `function` is already guarded, the result shares its layers and their state. Its own
    settings, and its own policy's, win over `policy=`. Other keywords given here win over all.

    `twin_of` is a guarded function whose state this one shares, as the async form of a sync tool.
    """
    tool = tool_of(function)
    own = check_options("guard", options)
    policy: Policy | None = own.pop("policy", None)
    if tool is None:
        return cast(
            _Function, build(function, own, policy.options if policy else {}, twin=tool_of(twin_of))
        )
    if not own and policy is None:
        return function
    inherited = {**(policy.options if policy else {}), **tool.inherited}
    wrapper = build(tool.function, {**tool.own, **own}, inherited, like=tool)
    if inspect.ismethod(function):
        wrapper = types.MethodType(wrapper, function.__self__)
    return cast(_Function, wrapper)


def tool_of(function: Any) -> Tool | None:
    """Return the facts about a function that `guard` made, or None for any other."""
    target = function.__func__ if inspect.ismethod(function) else function
    record = getattr(target, _RECORD, None)
    # Another decorator's `wraps` copies the attribute, without being what it describes.
    return record.tool if isinstance(record, _Record) and record.wrapper is target else None


def build(
    function: Callable[..., Any],
    own: Mapping[str, Any],
    inherited: Mapping[str, Any],
    like: Tool | None = None,
    twin: Tool | None = None,
) -> Callable[..., Any]:
    if not callable(function):
        raise settings.invalid("what guard decorates", "a function", function)
    options = {**inherited, **own}
    tool = Tool(function, options.get("name"), like)
    if twin is not None:
        tool.id = twin.id
    tool.own, tool.inherited = own, inherited
    tool.policy_layers = tuple(
        layer
        for keyword, value in inherited.items()
        if keyword not in own
        for layer in settings.several(value)
    )
    assemble(tool, options | {"fallback": _priced_fallbacks(options)})
    wrapper = DRIVERS[tool.kind](tool)
    _dress(wrapper, tool)
    setattr(wrapper, _RECORD, _Record(wrapper, tool))
    with LOCK:
        TOOLS.add(tool)
    for hook in tuple(ON_BUILD):
        hook(tool)
    return wrapper


def _priced_fallbacks(options: Mapping[str, Any]) -> list[Callable[..., Any]]:
    """Another model's `create` spends money just as the tool does, so it cannot run bare."""
    price = options.get("cost")
    metering = {keyword: options.get(keyword) for keyword in ("name", "cost", "budget")}
    return [
        build(other, metering, {})
        if price and not tool_of(other) and price.covers(other)
        else other
        for other in options.get("fallback") or ()
    ]


def _dress(wrapper: Any, tool: Tool) -> None:
    """Make the wrapper look like the tool, to people and to frameworks that read its signature."""
    function = tool.function
    if inspect.isroutine(function) and not isinstance(function, functools.partial):
        functools.update_wrapper(wrapper, function)
    else:  # A partial or a callable object, whose attributes are its state and not ours to copy.
        functools.update_wrapper(wrapper, tool.named, updated=())
        wrapper.__doc__ = wrapper.__doc__ or underlying(function).__doc__
        wrapper.__annotations__ = tool.parameters.hints()
        wrapper.__wrapped__ = function
    # Tracebacks and "never awaited" warnings then name the tool.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"guarded {tool.name}")
