"""The `guard` decorator."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, Unpack, cast, overload

from agentguard.chain import Chain
from agentguard.core import settings
from agentguard.core.wrappers import chain_of, guarded_function, tool_of
from agentguard.policy import Options, check_options

__all__ = ["ensure_guarded", "guard", "tool_of"]

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
        allow: Maps a parameter, or a path into it, to a rule or `f(value)`.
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
        trusted_result: `Trusted()` passes what the tool returns.
        redact: Remove credentials from results: True, or patterns to remove as well.
        polled: Repeating the tool is no loop.
        ignore: The tool's errors that are answers, not failures: types, or `f(error) -> bool`.
        injected: Parameters that a framework fills, beyond those that their hints give away.
        policy: A `Policy`. The keywords given here win over it.
        layers: Your own `Layer`s, outermost first.
        on_event: Listeners for this tool's events.
        mode: `"observe"` makes this guard's rules, breaker, limiters, budgets and verifier report
            what they would refuse, and let it pass.

    Raises:
        ConfigurationError: An option is misspelt, impossible or at odds with another.
    """
    own, policy = _split(options)

    def decorate(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))
        return guarded_function(Chain(_callable(function), own, policy))

    return decorate if function is None else decorate(function)


def ensure_guarded(
    function: _Function, /, *, twin_of: Callable[..., Any] | None = None, **options: Unpack[Options]
) -> _Function:
    """Like `guard`, but never guards twice: for code that takes other people's tools.

    If `function` is already guarded, the result shares its layers and their state. Its own
    settings, and its own policy's, win over `policy=`. Other keywords given here win over all.

    `twin_of` is a guarded function whose state this one shares, as the async form of a sync tool.
    """
    own, policy = _split(options)
    if (chain := chain_of(function)) is None:
        twin = tool_of(twin_of)
        wrapper = guarded_function(
            Chain(_callable(function), own, policy, twin.id if twin else None)
        )
        return cast(_Function, wrapper)
    if not own and options.get("policy") is None:
        return function
    tool, own, policy = chain.tool, {**chain.own, **own}, {**policy, **chain.policy}
    wrapper = guarded_function(Chain(tool.function, own, policy, tool.id, tool.parameters))
    if inspect.ismethod(function):
        wrapper = types.MethodType(wrapper, function.__self__)
    return cast(_Function, wrapper)


def _split(options: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Return the keywords, checked, and those of the policy among them."""
    own = check_options("guard", options)
    policy = own.pop("policy", None)
    return own, policy.options if policy else {}


def _callable(function: Any) -> Callable[..., Any]:
    if not callable(function):
        raise settings.invalid("what guard decorates", "a function", function)
    return cast(Callable[..., Any], function)
