"""What came of a tool call, and the text that the model reads of it."""

from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from agentguard.agent.media import Attachment


@dataclass(frozen=True, slots=True)
class Observation:
    """The outcome of one call that a model asked for.

    Attributes:
        ok: Whether the tool ran and gave a result.
        text: What the model reads: the result, or what went wrong and what to do instead.
        value: The whole result. For a stream, a list of its items.
        error: The whole error, if the call failed.
        tool_name: The tool that was asked for.
        call_id: The model's id for the call, if it gave one.
        attachments: The result's images and PDFs, each with `media_type` and base64 `data`.
    """

    ok: bool
    text: str
    value: Any = field(default=None, repr=False)
    error: Exception | None = field(default=None, repr=False)
    tool_name: str = ""
    call_id: str | None = None
    attachments: tuple[Attachment, ...] = field(default=(), repr=False)


def render(value: Any) -> str:
    """Return text as it is, and anything else as JSON where that is possible."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        return to_json(value, fallback=str).decode()
    except Exception:
        pass  # A circular value, for one. The tool has acted, so this must not become a failure.
    try:
        return str(value)
    except Exception:
        return f"[a {type(value).__name__} that cannot be shown as text]"
