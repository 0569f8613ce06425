"""Recognises images and files in a tool's result, which a model cannot read as text."""

import base64
import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_ENCODED = 5_000_000
"""The most characters of base64 that every provider takes in one block."""
MAX_ATTACHMENTS = 20
SHORTEST_ENCODED = 500
"""Less base64 than this stays text."""

_UNKNOWN = "application/octet-stream"
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF.{4}WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"%PDF-"),
}
_MEDIA_TYPE = r"[\w.+-]{1,60}/[\w.+-]{1,100}"
# The prefixes are the signatures above, in base64.
_STARTS = r"iVBORw0KGg|/9j/|R0lGOD|UklGR|JVBERi0"
_TRACES = (";base64,", *_STARTS.split("|"))
_ENCODED = re.compile(
    rf"(?:data:({_MEDIA_TYPE});base64,|(?<![\w+/])(?={_STARTS}))"
    rf"([A-Za-z0-9+/]{{{SHORTEST_ENCODED},}}+={{0,2}})"
)


class Attachment(NamedTuple):
    """An image or a file from a result, as base64."""

    media_type: str
    data: str


class Media:
    """Collects the attachments of one result, and gives the note that stands for each."""

    def __init__(self) -> None:
        self.attachments: list[Attachment] = []

    def of_bytes(self, data: bytes) -> str:
        """Return the bytes as text if they are text, and otherwise a note."""
        kind = _type_of(data)
        if kind is None and b"\0" not in data:
            text = data.decode(errors="replace")
            if text.count("\ufffd") * 10 <= len(text):
                return text
        if kind and len(data) < MAX_ENCODED:
            self._attach(kind, base64.b64encode(data).decode())
        return _note(kind or _UNKNOWN, len(data))

    def of_text(self, text: str) -> str:
        """Return the text with a note in place of each file that it holds as base64."""
        if len(text) < SHORTEST_ENCODED or not any(map(text.__contains__, _TRACES)):
            return text
        return _ENCODED.sub(lambda match: self._of_base64(match[2], match[1]), text)

    def of_block(self, block: Mapping[Any, Any]) -> str | None:
        """Return a note if this is one of MCP's or Anthropic's content blocks with binary data."""
        match block:
            case {"type": "image" | "audio", "data": str(data)} if _declared(block):
                return self._of_base64(data, _declared(block))
            case {"type": "image" | "document", "source": {"type": "base64", "data": str(data)}}:
                return self._of_base64(data, block["source"].get("media_type"))
            case {"blob": str(data), "uri": uri}:
                return f"{self._of_base64(data, _declared(block))} from {uri}"
        return None

    def of_picture(self, picture: Any) -> str:
        """Return the note for one of Pillow's images."""
        picture.convert("RGBA").save(file := io.BytesIO(), "PNG")
        return self.of_bytes(file.getvalue())

    def _of_base64(self, data: str, declared: Any) -> str:
        try:
            kind = _type_of(base64.b64decode(data[:24]))
        except ValueError:
            kind = None
        if kind:  # A provider refuses the whole request if a block's type is not its content's.
            self._attach(kind, data)
        is_named = isinstance(declared, str) and re.fullmatch(_MEDIA_TYPE, declared)
        return _note(kind or (declared if is_named else _UNKNOWN), len(data.rstrip("=")) * 3 // 4)

    def _attach(self, kind: str, data: str) -> None:
        if len(data) <= MAX_ENCODED and len(self.attachments) < MAX_ATTACHMENTS:
            self.attachments.append(Attachment(kind, data))


def _declared(block: Mapping[Any, Any]) -> Any:
    return block.get("mimeType") or block.get("mime_type")


def _type_of(data: bytes) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(data)), None)


def _note(media_type: str, size: int) -> str:
    return f"[{media_type}, {size:,} bytes, not shown as text]"
