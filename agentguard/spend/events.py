"""Gathers what a request used from the events of its stream."""

from typing import Any

from agentguard.spend.figures import read, read_any
from agentguard.spend.responses import has_known_shape, search_queries

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "message_stop")
_FIRST_EVENTS = ("response.created", "message_start", "message-start")


def is_only_usage(chunk: Any) -> bool:
    """Whether this is the chunk that `include_usage` adds, which may have a blank choice."""
    return read(chunk, "usage", "prompt_tokens") is not None and not any(
        read(choice, "finish_reason") or any(_given(read(choice, "delta")).values())
        for choice in read(chunk, "choices") or ()
    )


class Meter:
    """Follows a stream's events."""

    def __init__(self) -> None:
        self.response: Any = None
        """The latest word on usage, in the shape of a whole response."""
        self.has_begun = False
        self.has_known_shape = False
        self.is_final = False
        self.has_failed = False
        self._opening: Any = None
        self._queries: dict[str, None] = {}

    def see(self, event: Any) -> None:
        self.has_begun = True
        kind = read(event, "type")
        if kind == "chunk":  # OpenAI's chat helper wraps each one.
            self.see(read(event, "chunk"))
        elif kind == "message_start":
            self._opening = read(event, "message")
        elif kind == "message_delta":
            earlier = _given(read(self.response or self._opening, "usage"))
            if later := _given(read(event, "usage")):
                self.response = {"model": read(self._opening, "model"), "usage": earlier | later}
        elif kind in _LAST_EVENTS:
            self._end_with(read(event, "response") or self.response)
        elif kind == "message-end":  # Cohere.
            self._end_with(read(event, "delta"))
        elif read(event, "usage") is not None:
            self.response = event
            self.is_final = is_only_usage(event) and not read(event, "choices")
        elif kind is None:
            self._see_untyped(event)
        self.has_failed |= kind in ("response.failed", "error")
        if not self.has_known_shape:
            is_opening = kind in _FIRST_EVENTS or read(event, "messageStart") is not None
            self.has_known_shape = is_opening or self.is_final or has_known_shape(event)

    def _see_untyped(self, event: Any) -> None:
        if read(event, "choices") is not None:
            if usage := read(event, "x_groq", "usage"):
                self.response = {"model": read(event, "model"), "usage": usage}
        elif read(event, "data", "choices") is not None:  # Mistral wraps each one.
            self.see(read(event, "data"))
        elif read(event, "metadata", "usage") is not None:  # Bedrock.
            self._end_with(read(event, "metadata"))
        elif read(event, "done") is True:  # Ollama.
            self._end_with(event)
        elif read(event, "event_type") == "stream-end":  # Cohere's first API.
            self._end_with(read(event, "response"))
        else:
            self._see_google(event)

    def _see_google(self, event: Any) -> None:
        """Any chunk may name searches, and the usage in each is a running total."""
        self._queries |= dict.fromkeys(search_queries(event))
        usage = read_any(event, "usage_metadata", "usageMetadata")
        if read_any(usage, "prompt_token_count", "promptTokenCount") is None:
            usage = read(self.response, "usageMetadata")
        if usage is not None:
            self.response = {
                "usageMetadata": usage,
                "model_version": read_any(event, "model_version", "modelVersion"),
                "candidates": [{"groundingMetadata": {"webSearchQueries": list(self._queries)}}],
            }

    def _end_with(self, response: Any) -> None:
        self.response, self.is_final = response, True


def _given(owner: Any) -> dict[str, Any]:
    fields = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    fields = fields | (getattr(owner, "__pydantic_extra__", None) or {})
    return {name: value for name, value in fields.items() if value is not None}
