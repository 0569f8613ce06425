"""Reads what a request used from its response.

genai-prices reads Google's, Bedrock's and Cohere's usage. The shapes of OpenAI and Anthropic are
read here, because they must work with `prices=` alone, where it is not installed.
"""

import re
from typing import Any

from agentguard.core import settings
from agentguard.core.usage import to_picos
from agentguard.errors import ConfigurationError
from agentguard.spend.figures import Consumption, TokenUsage, read, read_any, service_of
from agentguard.spend.sdks import sdk_of

_SHOW_THE_OUTPUT = ("output_tokens", "completion_tokens", "total_tokens")
_SHOW_THE_SHAPE = (
    "choices", "candidates", "prompt_feedback", "promptFeedback", "usage_metadata", "usageMetadata",
    "stopReason", "stop_reason", "finish_reason", "done", "http_response",
)  # fmt: skip
_CACHED_ELSEWHERE = ("prompt_cache_hit_tokens", "cached_tokens")
_GOOGLE_TIERS = {"ON_DEMAND_FLEX": "flex", "ON_DEMAND_PRIORITY": "priority"}
_SEARCHES_BY_PROMPT = re.compile(r"gemini-[12]\.")
_PICOS_PER_TICK = 100
_ABSENT = object()


def usage_of(response: Any) -> TokenUsage | None:
    """Read an SDK's response for an adapter, which passes the result on as its reply's `usage`."""
    used = consumption_of(response)
    return None if used is None else used.as_usage()


def has_known_shape(response: Any) -> bool:
    """Whether a response that gave no usage is of a kind in which we would have found it."""
    usage = (
        response.get("usage", _ABSENT)
        if isinstance(response, dict)
        else getattr(response, "usage", _ABSENT)
    )
    if usage is not None and usage is not _ABSENT and _given(usage):
        names = *_SHOW_THE_OUTPUT, "prompt_tokens", "input_tokens", "inputTokens", "billed_units"
        return read_any(usage, *names) is not None
    return (
        usage is not _ABSENT
        or read_any(response, *_SHOW_THE_SHAPE) is not None
        or read(response, "object") == "response"
        or read(response, "type") == "message"
    )


def _given(usage: Any) -> bool:
    figures = usage if isinstance(usage, dict) else getattr(usage, "__dict__", {"usage": usage})
    return any(figure is not None for figure in figures.values())


def consumption_of(response: Any) -> Consumption | None:
    """Return what the response says that it used, or None if it says nothing believable.

    Raises:
        ImportError: It takes genai-prices to read this response.
    """
    if read(response, "http_response", "is_closed") is True:  # From `with_raw_response`.
        try:
            response = response.http_response.json()
        except (ValueError, RuntimeError):  # Not JSON, or closed before it was read.
            return None
    usage = read(response, "usage")
    if isinstance(usage, TokenUsage):
        return Consumption.of(usage)
    try:
        used, stated = _read(response, usage), _stated_cost(usage)
    except (ConfigurationError, TypeError, ValueError):
        return None
    # Some servers send zeros in place of figures. Ollama counts no input that it had cached.
    if used is None or not (used.tokens.input_tokens or stated or read(response, "eval_count")):
        return None
    model = read_any(response, "model", "model_version", "modelVersion")
    return used._replace(
        extras=tuple(extra for extra in used.extras if extra[1]),
        service=used.service or service_of(response, usage),
        model=model if isinstance(model, str) else None,
        stated_cost=stated,
    )


def _read(response: Any, usage: Any) -> Consumption | None:
    if usage is None:
        if metadata := read_any(response, "usage_metadata", "usageMetadata"):
            return _google(response, _as_json(metadata))
        if read(response, "eval_count") is not None:
            counts = _count(response, "prompt_eval_count"), _count(response, "eval_count")
            return Consumption(TokenUsage(*counts))
        usage = read(response, "meta")  # Cohere's first API.
    if read_any(usage, *_SHOW_THE_OUTPUT) is not None:
        if read(usage, "prompt_tokens") is not None:
            return _openai(response, usage, "prompt_tokens", "completion_tokens")
        if read(usage, "input_tokens_details") is not None:
            return _openai(response, usage, "input_tokens", "output_tokens")
        return _anthropic(response, usage)
    if read(usage, "inputTokens") is not None:
        tier = read(response, "serviceTier", "type")
        return _extracted("aws", {"usage": usage})._replace(
            service=service_of({"service_tier": tier})
        )
    if (billed := read(usage, "billed_units")) is not None:
        counts_ = {name: int(read(billed, name) or 0) for name in ("input_tokens", "output_tokens")}
        return _extracted("cohere", {"usage": {"billed_units": counts_}})
    return None


def _extracted(provider: str, data: dict[str, Any]) -> Consumption:
    from genai_prices import extract_usage

    counts = dict(vars(extract_usage(data, provider_id=provider).usage))
    tokens = TokenUsage(*(counts.pop(name, 0) for name in TokenUsage.__match_args__))
    return Consumption(tokens, tuple(counts.items()))


def _as_json(value: Any) -> Any:
    """Return Google's usage as its API sends it, which its SDK has renamed."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    if isinstance(value, dict):
        return {
            re.sub(r"_(.)", lambda letter: letter[1].upper(), name): _as_json(item)
            for name, item in value.items()
            if item is not None
        }
    return list(map(_as_json, value)) if isinstance(value, list) else value


def _google(response: Any, metadata: dict[str, Any]) -> Consumption:
    used = _extracted("google", {"usageMetadata": metadata})
    sent, written, cached = (
        used.tokens.input_tokens,
        used.tokens.output_tokens,
        used.tokens.cache_read_tokens,
    )
    tokens = TokenUsage(sent, max(written, _count(metadata, "totalTokenCount") - sent), cached)
    searches = len(search_queries(response))
    if _SEARCHES_BY_PROMPT.search(str(read_any(response, "model_version", "modelVersion"))):
        searches = min(searches, 1)
    tier = _GOOGLE_TIERS.get(read(metadata, "trafficType")) or read(metadata, "serviceTier")
    extras = *used.extras, ("web_searches", searches)
    return Consumption(tokens, extras, service_of({"service_tier": tier}))


def search_queries(response: Any) -> list[str]:
    """Return what a Gemini response says that it searched for."""
    return [
        query
        for candidate in read(response, "candidates") or ()
        for grounding in [read_any(candidate, "grounding_metadata", "groundingMetadata")]
        for query in read_any(grounding, "web_search_queries", "webSearchQueries") or ()
        if query
    ]


def _openai(response: Any, usage: Any, input_name: str, output_name: str) -> Consumption:
    sent, details = _count(usage, input_name), read(usage, f"{input_name}_details")
    # Some compatible servers count reasoning in the total alone.
    written = max(_count(usage, output_name), _count(usage, "total_tokens") - sent)
    cached = _count(details, "cached_tokens") or max(_count(usage, n) for n in _CACHED_ELSEWHERE)
    stored = _count(details, "cache_write_tokens") or _count(usage, "cache_creation_input_tokens")
    for_an_hour = _count(details, "cache_creation_token_details", "ephemeral_1h_input_tokens")
    output_details = read(usage, f"{output_name}_details")
    steps = [
        read(item, "type")
        for item in read(response, "output") or ()
        if read(item, "action", "type") in (None, "search")  # Opening a page is free.
    ]
    searches = _count(usage, "server_tool_use", "web_search_requests")
    extras = {
        "input_audio_tokens": min(_count(details, "audio_tokens"), sent),
        "output_audio_tokens": min(_count(output_details, "audio_tokens"), written),
        "output_image_tokens": min(_count(output_details, "image_tokens"), written),
        "cache_write_1h_tokens": min(for_an_hour, stored),
        "web_searches": steps.count("web_search_call") or searches,
        "storage_searches": steps.count("file_search_call"),
    }
    return Consumption(TokenUsage(sent, written, cached, stored), tuple(extras.items()))


def _anthropic(response: Any, usage: Any) -> Consumption:
    # The top-level figures leave out some billed steps, such as compaction and an advisor's turn.
    by_model: dict[str | None, list[Any]] = {None: []}
    for step in read(usage, "iterations") or [usage]:
        model = read(step, "model")
        by_model.setdefault(None if model == read(response, "model") else model, []).append(step)
    own, *others = (_anthropic_steps(steps, model) for model, steps in by_model.items())
    searches = "web_searches", _count(usage, "server_tool_use", "web_search_requests")
    return own._replace(extras=(*own.extras, searches), others=tuple(others))


def _anthropic_steps(steps: list[Any], model: str | None) -> Consumption:
    def total(*path: str) -> int:
        return sum(_count(step, *path) for step in steps)

    cached, stored = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    sent = total("input_tokens") + cached + stored
    for_an_hour = min(total("cache_creation", "ephemeral_1h_input_tokens"), stored)
    tokens = TokenUsage(sent, total("output_tokens"), cached, stored)
    return Consumption(tokens, (("cache_write_1h_tokens", for_an_hour),), model=model)


def _stated_cost(usage: Any) -> int | None:
    """Return the price that OpenRouter, Perplexity or xAI says that it charged."""
    if ticks := _count(usage, "cost_in_usd_ticks"):
        return ticks * _PICOS_PER_TICK
    cost = read(usage, "cost")
    cost = cost if isinstance(cost, int | float) else read(cost, "total_cost")
    if not isinstance(cost, int | float):
        return None
    # LiteLLM puts its own estimate here, and other servers a 0 that means nothing.
    if read(usage, "is_byok") is None and (not cost or sdk_of(type(usage)) == "litellm"):
        return None
    # With the user's own key, the cost is OpenRouter's fee, and the provider bills the rest.
    upstream = read(usage, "is_byok") and read(usage, "cost_details", "upstream_inference_cost")
    return to_picos("cost", cost) + to_picos("cost", upstream or 0)


def _count(owner: Any, *path: str) -> int:
    count = read(owner, *path)
    return settings.count(path[-1], count, minimum=0) if count else 0
