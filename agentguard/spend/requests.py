"""Reads a request from the keyword arguments that the OpenAI and Anthropic SDKs take."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from agentguard.core.call import ToolCall
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError
from agentguard.spend.figures import ModelRequest, read

_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_NOT_READ_BY_THE_MODEL = frozenset(
    {*_CAPS, "model", "stream", "timeout", "metadata", "extra_headers", "extra_query", "extra_body"}
)


def target_of(tool: Tool) -> Any:
    """Return the guarded callable, without any `partial` around it."""
    return _without_partials(tool.function)


def is_of_an_sdk(function: Any) -> bool:
    return _module_of(_without_partials(function)).startswith(("openai.", "anthropic."))


def _without_partials(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def require_direct_method(tool: Tool) -> None:
    """Refuse an SDK's helper that sends its request only later, where no layer would see it."""
    hint = str(tool.parameters.signature.return_annotation)
    maker = getattr(read(target_of(tool), "__code__"), "co_qualname", "")
    is_deferred = "StreamManager" in hint or "streamed_response_wrapper" in maker
    if is_of_an_sdk(tool.function) and is_deferred:
        raise ConfigurationError(
            f"'{tool.name}' sends its request only in the `with` block, where it would go "
            "unguarded; guard `create` and pass stream=True, or guard a generator that holds the "
            "block and yields its events"
        )


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Return the arguments that the call gives a value, as the provider will get them."""
    # The SDKs take any iterable, and both we and every attempt need to read it.
    for name, value in call.kwargs.items():
        if isinstance(value, Iterator):
            call.kwargs[name] = list(value)
    try:
        arguments = {**getattr(call.tool.function, "keywords", {}), **call.inputs}
    except TypeError as error:
        raise ConfigurationError(f"'{call.tool_name}' was called wrongly: {error}") from None
    return as_sent(arguments)


def request_to(method: Any, keywords: Mapping[str, Any]) -> ModelRequest:
    """Describe the request that an SDK's `create` method would make with these keywords."""
    arguments = as_sent(keywords)
    url = read(inspect.unwrap(method, stop=inspect.ismethod), "__self__", "_client", "base_url")
    prompt = {name: arguments[name] for name in arguments if name not in _NOT_READ_BY_THE_MODEL}
    is_embedding = _module_of(method).startswith("openai.resources.embeddings")
    cap = 0 if is_embedding else _output_cap(arguments)
    return ModelRequest(arguments["model"], prompt, cap, None if url is None else str(url))


def as_sent(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that have a value, with `extra_body` spread out over them."""
    extra_body = keywords.get("extra_body")
    merged = {**keywords, **extra_body} if isinstance(extra_body, Mapping) else keywords
    return {name: value for name, value in merged.items() if not _is_omitted(value)}


def require_checkable(call: ToolCall, arguments: Mapping[str, Any]) -> None:
    """Refuse to open a stream under an option that needs the whole result."""
    tool = call.tool
    if tool.is_stream or arguments.get("stream") is not True:
        return
    for keyword in filter(tool.options.get, ("at_most_once", "output_validators")):
        raise ConfigurationError(
            f"'{tool.name}' has {keyword}, "
            "which needs the whole response, so it cannot be called with stream=True"
        )


def cap_parameter(call: ToolCall, arguments: Mapping[str, Any]) -> str:
    """Return the name by which this call could have capped its output."""
    declared = call.tool.parameters.signature.parameters
    if names := [name for name in _CAPS if name in declared]:
        return " or ".join(f"{name}=" for name in names)
    return "max_tokens=" if "messages" in arguments else "max_output_tokens="


def refers_to_unseen(arguments: Mapping[str, Any]) -> bool:
    """Whether the provider will add input that it keeps or fetches itself."""
    names = ("conversation", "thread", "mcp_servers", "web_search_options")
    return any(name in arguments for name in names) or isinstance(arguments.get("prompt"), dict)


def asking_for_usage(call: ToolCall) -> dict[str, Any] | None:
    """Return keywords that make a chat stream report its usage, if the caller left that open."""
    target = target_of(call.tool)
    # Only the SDK's own method: other code would meet the extra chunk before we could hide it.
    if not (inspect.ismethod(target) and _module_of(target).startswith("openai.resources.chat")):
        return None
    arguments = arguments_of(call)
    options = arguments.get("stream_options") or {}
    if not arguments.get("stream") or "include_usage" in options:
        return None
    if "stream_options" in arguments.get("extra_body", ()):  # It would replace ours.
        return None
    return {**call.kwargs, "stream_options": {**options, "include_usage": True}}


def _output_cap(arguments: Mapping[str, Any]) -> int | None:
    # Some servers read 0 or -1 as "no limit".
    caps = [count for name in _CAPS if (count := _positive(arguments.get(name)))]
    choices = max(_positive(arguments.get(name)) or 1 for name in ("n", "best_of"))
    return max(caps) * choices if caps else None


def _positive(value: Any) -> int | None:
    try:
        return max(int(value), 0) or None
    except (TypeError, ValueError, OverflowError):
        return None


def _is_omitted(value: Any) -> bool:
    return value is None or type(value).__name__ in ("Omit", "NotGiven")


def _module_of(target: Any) -> str:
    return getattr(target, "__module__", None) or ""
