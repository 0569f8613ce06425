"""Reads what a request used from its response, or from the events of its stream."""

from typing import Any

from agentguard.core import settings
from agentguard.errors import ConfigurationError
from agentguard.spend.figures import Consumption, TokenUsage, read, service_of

_SHOW_THE_OUTPUT = ("output_tokens", "completion_tokens", "total_tokens")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "message_stop")


def usage_of(response: Any) -> TokenUsage | None:
    """Read an SDK's response for an adapter, which passes the result on as its reply's `usage`."""
    used = consumption_of(response)
    return None if used is None else used.as_usage()


def consumption_of(response: Any) -> Consumption | None:
    """Return what the response says that it used, or None if it says nothing believable."""
    if read(response, "http_response", "is_closed") is True:  # From `with_raw_response`.
        try:
            response = response.http_response.json()
        except (ValueError, RuntimeError):  # Not JSON, or closed before it was read.
            return None
    usage = read(response, "usage")
    if isinstance(usage, TokenUsage):
        return Consumption.of(usage)
    if all(read(usage, name) is None for name in _SHOW_THE_OUTPUT):
        return None
    try:
        tokens, extras = _counts(response, usage)
    except (ConfigurationError, TypeError):
        return None
    if not tokens.input_tokens:  # Some servers send zeros in place of figures.
        return None
    model = read(response, "model")
    return Consumption(
        tokens,
        tuple((name, count) for name, count in extras.items() if count),
        service_of(response, usage),
        model if isinstance(model, str) else None,
    )


def _counts(response: Any, usage: Any) -> tuple[TokenUsage, dict[str, int]]:
    if read(usage, "prompt_tokens") is not None:
        return _openai_counts(response, usage, "prompt_tokens", "completion_tokens")
    if read(usage, "input_tokens_details") is not None:
        return _openai_counts(response, usage, "input_tokens", "output_tokens")
    return _anthropic_counts(usage)


def _openai_counts(
    response: Any, usage: Any, input_name: str, output_name: str
) -> tuple[TokenUsage, dict[str, int]]:
    sent, details = _count(usage, input_name), read(usage, f"{input_name}_details")
    # Some compatible servers count reasoning in the total alone.
    written = max(_count(usage, output_name), _count(usage, "total_tokens") - sent)
    tokens = TokenUsage(
        sent, written, _count(details, "cached_tokens"), _count(details, "cache_write_tokens")
    )
    steps = [read(item, "type") for item in read(response, "output") or ()]
    return tokens, {
        "input_audio_tokens": min(_count(details, "audio_tokens"), sent),
        "output_audio_tokens": min(
            _count(usage, f"{output_name}_details", "audio_tokens"), written
        ),
        "web_searches": steps.count("web_search_call"),
        "storage_searches": steps.count("file_search_call"),
    }


def _anthropic_counts(usage: Any) -> tuple[TokenUsage, dict[str, int]]:
    # The top-level figures leave out some billed steps, such as compaction.
    steps = read(usage, "iterations") or [usage]

    def total(*path: str) -> int:
        return sum(_count(step, *path) for step in steps)

    cached, stored = total("cache_read_input_tokens"), total("cache_creation_input_tokens")
    sent = total("input_tokens") + cached + stored
    return TokenUsage(sent, total("output_tokens"), cached, stored), {
        "cache_write_1h_tokens": min(total("cache_creation", "ephemeral_1h_input_tokens"), stored),
        "web_searches": _count(usage, "server_tool_use", "web_search_requests"),
    }


def _count(owner: Any, *path: str) -> int:
    count = read(owner, *path)
    return settings.count(path[-1], count, minimum=0) if count else 0


def is_only_usage(chunk: Any) -> bool:
    """Whether this is the chunk that `include_usage` adds to the end of a chat stream."""
    return read(chunk, "usage", "prompt_tokens") is not None and not read(chunk, "choices")


class Meter:
    """Follows a stream's events."""

    def __init__(self) -> None:
        self.response: Any = None
        """The latest word on usage, in the shape of a whole response."""
        self.has_begun = False
        self.is_final = False
        self.has_failed = False
        self._opening: Any = None

    def see(self, event: Any) -> None:
        self.has_begun = True
        kind = read(event, "type")
        if kind == "chunk":  # The chat helper wraps each one.
            self.see(read(event, "chunk"))
        elif kind == "message_start":
            self._opening = read(event, "message")
        elif kind == "message_delta":
            earlier = _given(read(self.response or self._opening, "usage"))
            if later := _given(read(event, "usage")):
                self.response = {"model": read(self._opening, "model"), "usage": earlier | later}
        elif kind in _LAST_EVENTS:
            self.response = read(event, "response") or self.response
            self.is_final = True
        elif read(event, "usage") is not None:
            self.response = event
            self.is_final = is_only_usage(event)
        self.has_failed |= kind in ("response.failed", "error")


def _given(usage: Any) -> dict[str, Any]:
    figures = usage if isinstance(usage, dict) else getattr(usage, "__dict__", {})
    return {name: value for name, value in figures.items() if value is not None}
