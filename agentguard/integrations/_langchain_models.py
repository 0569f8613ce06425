"""Describes a request to any LangChain chat model, and reads what it used."""

from collections.abc import Callable
from typing import Any

from langchain.agents.middleware import ModelRequest as AgentRequest
from langchain_core.messages import AIMessage

from agentguard import ModelMeter, ModelRequest, TokenUsage

_CAP_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict")
_URL_FIELDS = ("openai_api_base", "anthropic_api_url")
_PROVIDERS = {"amazon_bedrock": "aws", "google_genai": "google", "google_vertexai": "google"}


async def call_model(
    meter: ModelMeter,
    request: AgentRequest[Any],
    handler: Callable[..., Any],
    tools: list[dict[str, Any]],
    *,
    is_async: bool,
) -> Any:
    """Return `handler(request)`, charged to the session. `tools` are the tools' definitions."""
    model = getattr(request.model, "bound", request.model)
    settings = {**getattr(request.model, "kwargs", {}), **request.model_settings}
    facts: Any = model._get_ls_params(**settings)  # The one place where all providers agree.
    own = _own_cap(model, settings, facts)
    messages = filter(None, (request.system_message, *request.messages))
    prompt = {
        "messages": [(m.content, getattr(m, "tool_calls", ())) for m in messages],
        "tools": tools,
        "output": getattr(request.response_format, "schema", None),
    }
    name = facts.get("ls_model_name") or model.get_name()
    described = ModelRequest(name, prompt, meter.cap(own), _provider(model, facts))

    def set_cap(cap: int) -> None:
        nonlocal request
        request = _capped(request, model, settings, cap)

    return await meter.call(
        described,
        lambda: handler(request),
        _usage_of,
        is_async=is_async,
        set_cap=None if own else set_cap,
    )


def _own_cap(model: Any, settings: dict[str, Any], facts: dict[str, Any]) -> int | None:
    if "options" in settings and hasattr(model, "num_predict"):  # They replace Ollama's fields.
        caps = [(settings["options"] or {}).get("num_predict")]
    else:
        caps = [*map(settings.get, _CAP_FIELDS), facts.get("ls_max_tokens")]
        caps += [getattr(model, name, None) for name in _CAP_FIELDS]
    return next((cap for cap in caps if isinstance(cap, int) and cap > 0), None)


def _capped(
    request: AgentRequest[Any], model: Any, settings: dict[str, Any], cap: int
) -> AgentRequest[Any]:
    field = next((name for name in _CAP_FIELDS if hasattr(model, name)), "max_tokens")
    change: dict[str, Any] = {field: cap}
    if field == "num_predict":  # Ollama's is no keyword of a request.
        if settings.get("options") is None:
            capped = model.model_copy(update=change)
            if model is not request.model:
                capped = request.model.model_copy(update={"bound": capped})
            return request.override(model=capped)
        change = {"options": settings["options"] | change}
    return request.override(model_settings=request.model_settings | change)


def _provider(model: Any, facts: dict[str, Any]) -> str | None:
    url = next(filter(None, (getattr(model, name, None) for name in _URL_FIELDS)), None)
    provider = facts.get("ls_provider")
    return str(url) if url else _PROVIDERS.get(provider or "", provider) or None


def _usage_of(response: Any) -> TokenUsage | None:
    reply = next((message for message in response.result if isinstance(message, AIMessage)), None)
    if reply is None:
        return None
    used: Any = reply.usage_metadata or {}
    cache = used.get("input_token_details") or {}
    for_an_hour = cache.get("ephemeral_1h_input_tokens") or 0
    by_lifetime = for_an_hour + (cache.get("ephemeral_5m_input_tokens") or 0)
    # A service tier puts its name before these.
    cached = sum(count or 0 for name, count in cache.items() if name.endswith("cache_read"))
    said = reply.response_metadata
    return ModelMeter.tokens(
        used.get("input_tokens", 0),
        used.get("output_tokens", 0),
        cached,
        by_lifetime or cache.get("cache_creation") or 0,
        cache_write_1h=for_an_hour,
        original={
            "usage": said.get("token_usage") or said.get("usage"),
            "model": said.get("model_name") or said.get("model"),
            "service_tier": said.get("service_tier"),
        },
    )
