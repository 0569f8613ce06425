"""Reads a request from the keyword arguments that providers' SDKs take."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from agentguard.core.call import ToolCall
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError
from agentguard.spend.figures import DefaultCap, ModelRequest, read, read_any
from agentguard.spend.sdks import provider_of, sdk_of, without_partials

_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_NESTED_CAPS = {
    "config": ("max_output_tokens", "maxOutputTokens"),
    "inferenceConfig": ("maxTokens",),
    "options": ("num_predict",),
}
_NOT_READ_BY_THE_MODEL = frozenset({
    *_CAPS, "model", "modelId", "stream", "timeout", "metadata", "extra_headers", "extra_query",
    "extra_body", "request_options", "retries", "api_key", "client",
})  # fmt: skip


def target_of(tool: Tool) -> Any:
    """Return the guarded callable, without any `partial` around it."""
    return without_partials(tool.function)


def require_direct_method(tool: Tool) -> None:
    """Refuse an SDK's helper that sends its request only later, where no layer would see it."""
    hint = str(tool.parameters.signature.return_annotation)
    maker = getattr(read(target_of(tool), "__code__"), "co_qualname", "")
    is_deferred = "StreamManager" in hint or "streamed_response_wrapper" in maker
    if sdk_of(tool.function) and is_deferred:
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


def model_in(arguments: Mapping[str, Any]) -> Any:
    """Return the model that the request names, or None if we cannot read the request."""
    if "modelId" in arguments:  # The body of Bedrock's `invoke_model` is each model's own.
        return None if "body" in arguments else arguments["modelId"]
    return arguments.get("model", next(iter(fallback_models(arguments)), None))


def fallback_models(arguments: Mapping[str, Any]) -> list[str]:
    """Return the models that a router may ask in place of the one named."""
    lists = (arguments.get(name) for name in ("models", "fallbacks"))
    entries = [entry for each in lists if isinstance(each, list | tuple) for entry in each]
    names = (read(entry, "model") or entry for entry in entries)
    return [name for name in names if isinstance(name, str)]


def request_to(method: Any, keywords: Mapping[str, Any]) -> ModelRequest:
    """Describe the request that an SDK's `create` method would make with these keywords."""
    arguments = as_sent(keywords)
    prompt = {name: arguments[name] for name in arguments if name not in _NOT_READ_BY_THE_MODEL}
    is_embedding = _module_of(method).endswith(".embeddings") or (
        sdk_of(method) and "embed" in getattr(method, "__name__", "")
    )
    return ModelRequest(
        model_in(arguments),
        prompt,
        0 if is_embedding else _output_cap(arguments),
        provider_of(method) or _provider_by_shape(arguments),
        _may_lower_cap=any(isinstance(arguments.get(name), DefaultCap) for name in _CAPS),
    )


def _provider_by_shape(arguments: Mapping[str, Any]) -> str | None:
    if "modelId" in arguments:
        return "aws"
    return "google" if "contents" in arguments else arguments.get("custom_llm_provider") or None


def as_sent(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords that have a value, with `extra_body` spread out over them."""
    extra_body = keywords.get("extra_body")
    merged = {**keywords, **extra_body} if isinstance(extra_body, Mapping) else keywords
    return {name: value for name, value in merged.items() if not _is_omitted(value)}


def require_checkable(call: ToolCall, arguments: Mapping[str, Any]) -> None:
    """Refuse to open a stream under an option that needs the whole result."""
    tool = call.tool
    opens_stream = arguments.get("stream") is True or (
        sdk_of(tool.function) and "stream" in getattr(target_of(tool), "__name__", "")
    )
    if tool.is_stream or not opens_stream:
        return
    for keyword in filter(tool.options.get, ("at_most_once", "output_validators")):
        raise ConfigurationError(
            f"'{tool.name}' has {keyword}, "
            "which needs the whole response, so it cannot be called with stream=True"
        )


def why_unbounded(call: ToolCall, request: ModelRequest, arguments: Mapping[str, Any]) -> str:
    """Return what keeps a limit from holding for this request, and the remedy, if anything does."""
    config = arguments.get("config")
    automatic = read_any(config, "automatic_function_calling", "automaticFunctionCalling")
    if any(map(callable, read(config, "tools") or ())) and not read(automatic, "disable"):
        problem = "the SDK would call its tools and make further requests unseen"
        remedy = "automatic_function_calling={'disable': True} in config="
    elif request.max_output_tokens is None:
        problem, remedy = "nothing caps its output", _cap_parameter(call, arguments)
    else:
        return ""
    return (
        f"'{call.tool_name}' is under a cost or token limit, but {problem}, so it could pass "
        f"that limit; set {remedy}"
    )


def _cap_parameter(call: ToolCall, arguments: Mapping[str, Any]) -> str:
    declared = call.tool.parameters.signature.parameters
    if names := [name for name in _CAPS if name in declared]:
        return " or ".join(f"{name}=" for name in names)
    signs = {"contents": "config", "modelId": "inferenceConfig", "options": "options"}
    for sign, holder in signs.items():
        if sign in arguments or sign in declared:
            return f"{holder}={{'{_NESTED_CAPS[holder][0]}': ...}}"
    usual = "max_tokens=" if "messages" in arguments else "max_output_tokens="
    return f"{usual}, or describe a call of another shape with LLMCost(request=..., usage=...)"


def refers_to_unseen(arguments: Mapping[str, Any]) -> bool:
    """Whether the provider will add input that it keeps or fetches itself."""
    names = ("conversation", "conversation_id", "thread", "mcp_servers", "connectors")
    return (
        any(name in arguments for name in names)
        or isinstance(arguments.get("prompt"), dict)
        or read_any(arguments.get("config"), "cached_content", "cachedContent") is not None
    )


def asking_for_usage(call: ToolCall) -> dict[str, Any] | None:
    """Return keywords that make a chat stream report its usage, if the caller left that open."""
    target = target_of(call.tool)
    # Only the SDK's own method: other code would meet the extra chunk before we could hide it.
    is_openais = inspect.ismethod(target) and _module_of(target).startswith("openai.resources.chat")
    is_litellms = sdk_of(target) == "litellm" and target.__name__ in ("completion", "acompletion")
    if not (is_openais or is_litellms):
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
    given = [arguments.get(name) for name in _CAPS]
    given += [read_any(arguments.get(holder), *names) for holder, names in _NESTED_CAPS.items()]
    caps = [count for cap in given if (count := _positive(cap))]
    candidates = read_any(arguments.get("config"), "candidate_count", "candidateCount")
    choices = max(_positive(n) or 1 for n in (*map(arguments.get, ("n", "best_of")), candidates))
    return max(caps) * choices if caps else None


def _positive(value: Any) -> int | None:
    try:
        return max(int(value), 0) or None
    except (TypeError, ValueError, OverflowError):
        return None


def _is_omitted(value: Any) -> bool:
    return value is None or value is ... or type(value).__name__ in ("Omit", "NotGiven", "Unset")


def _module_of(target: Any) -> str:
    return getattr(target, "__module__", None) or ""
