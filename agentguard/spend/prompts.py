"""Finds all that a prompt can be billed for, in any SDK's or framework's shape."""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from agentguard.spend.figures import read, read_any

# What providers add to the text: a chat template, punctuation, and instructions for using tools.
_TEMPLATE_TOKENS = 100
_TOKENS_PER_ENTRY = 2
_TOOL_USE_TOKENS = 1_000
_BUILT_IN_TOOL_TOKENS = 2_000

# Providers scale images down. gpt-4o-mini counts each tile 33 times over.
_IMAGE_TOKENS = 16_000
_IMAGE_TOKENS_OF_4O_MINI = 50_000
_IMAGE_TOKENS_OF_CLAUDE = 6_000
_ASSUMED_SEARCHES = 10

_IMAGES = frozenset({"image", "image_url", "image-url", "input_image", "computer_screenshot"})
_SOUNDS = frozenset({"audio", "audio-url", "input_audio"})
_FILES = _SOUNDS | {
    "document", "document-url", "file", "input_file", "container_upload", "item_reference",
    "uploaded-file", "video", "video_url", "video-url", "document_url",
}  # fmt: skip
_PAYLOADS = frozenset(
    {"source", "url", "data", "base64", "id", "file_id", "file_data", "file_url", "image_url"}
)
_UNTYPED_MEDIA = frozenset(
    {
        "inline_data",
        "inlineData",
        "file_data",
        "fileData",
        "image",
        "images",
        "document",
        "video",
        "audio",
    }
)
_SCHEMAS = frozenset(
    {
        "parameters",
        "input_schema",
        "parameters_json_schema",
        "schema",
        "inputSchema",
        "response_schema",
        "response_json_schema",
    }
)
_DATA = _SCHEMAS | {"args", "arguments"}
_SEARCHES = {"web_search": "web_searches", "file_search": "storage_searches"}
_HOSTED_TOOLS = (
    *_SEARCHES,
    "web_fetch",
    "code_",
    "mcp",
    "image_generation",
    "tool_search",
    "advisor",
    "browser_search",
    "x_search",
    "openrouter:",
)
_GOOGLE_SEARCHES = ("google_search", "google_search_retrieval", "enterprise_web_search")
_GOOGLE_TOOLS = (
    *_GOOGLE_SEARCHES,
    "code_execution",
    "url_context",
    "file_search",
    "retrieval",
    "google_maps",
    "mcp_servers",
)

_to_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), default=str
).encode


class Survey:
    """What a prompt holds. Raises `RecursionError` if it holds itself."""

    def __init__(self, prompt: Any) -> None:
        self.has_unseen = False
        """Whether the model will read something whose size the request does not show."""
        self.has_audio = False
        self.caches_for_an_hour = False
        self.asks_for_cache = False
        self.speaks = self.draws = False
        self.searches_by_router = False
        self.advisors: list[str] = []
        self.searches: dict[str, int] = {}
        self._texts: list[str] = []
        self._images = 0
        self._has_tools = False
        self._added = _TEMPLATE_TOKENS
        self._visit(prompt)

    @property
    def text(self) -> str:
        return " ".join(self._texts)

    def tokens_beside_text(self, model: str) -> int:
        per_image = _IMAGE_TOKENS_OF_4O_MINI if "4o-mini" in model else _IMAGE_TOKENS
        per_image = _IMAGE_TOKENS_OF_CLAUDE if "claude" in model else per_image
        return self._added + self._images * per_image + self._has_tools * _TOOL_USE_TOKENS

    def note_searching(self, model: str, arguments: Mapping[str, Any]) -> None:
        """Note the searches that a request asks for other than with a tool."""
        plugins = arguments.get("plugins") or ()
        by_router = model.endswith(":online") or any(read(p, "id") == "web" for p in plugins)
        if by_router or "web_search_options" in arguments or "compound" in model:
            self.has_unseen = True
            self.searches.setdefault("web_searches", _ASSUMED_SEARCHES)
            self.searches_by_router |= by_router

    def _visit(self, value: Any) -> None:
        if isinstance(value, str):
            self._texts.append(value)
        elif isinstance(value, dict | Mapping):
            self._visit_entries(value)
        elif isinstance(value, bytes | bytearray | Iterator):  # Reading an iterator would drain it.
            self.has_unseen = True
        elif isinstance(value, type) and hasattr(value, "model_json_schema"):
            self._visit({"schema": value.model_json_schema()})
        elif hasattr(type(value), "model_fields"):
            self._visit_entries({name: item for name, item in value if item is not None})
        elif isinstance(value, Collection):
            self._added += len(value)
            for item in value:
                self._visit(item)
        elif dataclasses.is_dataclass(type(value)):
            names = (field.name for field in dataclasses.fields(value))
            self._visit_entries({name: getattr(value, name) for name in names})
        else:
            self._texts.append(str(value))

    def _visit_entries(self, entries: Mapping[Any, Any]) -> None:
        kind = entries.get("type") or entries.get("kind")
        if isinstance(kind, str) and self._is_opaque(kind, entries):
            entries = {n: v for n, v in entries.items() if n not in _PAYLOADS and n != kind}
        elif kind is None:
            entries = self._without_media(entries)
        self._added += _TOKENS_PER_ENTRY * len(entries)
        self._has_tools = self._has_tools or not _SCHEMAS.isdisjoint(entries)
        for name, value in entries.items():
            self._texts.append(str(name))
            if type(value) is str:
                self._texts.append(value)
                continue
            if name in ("cache_control", "cachePoint"):
                self.asks_for_cache = True
                self.caches_for_an_hour |= read(value, "ttl") == "1h"
            elif name in ("modalities", "response_modalities", "responseModalities"):
                self.speaks |= "audio" in str(value).lower()
                self.draws |= "image" in str(value).lower()
            elif name == "tools" and isinstance(value, list | tuple):
                for tool in value:
                    self._note_tool(tool, entries.get("max_tool_calls"))
            is_call = str(kind).endswith("tool_use") or "toolUseId" in entries
            is_data = name in _DATA or (name == "input" and is_call)
            # A tool's arguments or schema may well say `"type": "file"`, and are only text.
            self._visit(_to_json(value) if is_data and isinstance(value, dict | list) else value)

    def _without_media(self, part: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Note the media of Google, Bedrock and Ollama, whose parts do not state their type."""
        for name in _UNTYPED_MEDIA.intersection(part):
            media = part[name]
            if name == "images" and "role" in part:
                self._images += len(media or ())
            elif read_any(media, "source", "data", "file_uri", "fileUri") is None:
                continue
            else:
                kind = str(read_any(media, "mime_type", "mimeType") or name)
                self._images += kind.startswith("image")
                self.has_unseen |= not kind.startswith("image")
                self.has_audio |= kind.startswith(("audio", "video", "file"))
            part = {other: value for other, value in part.items() if other != name}
        return part

    def _is_opaque(self, kind: str, part: Mapping[Any, Any]) -> bool:
        """Note a part that is not billed as the text that it is sent as."""
        if kind == "binary" and str(part.get("media_type")).startswith("image/"):
            kind = "image"
        is_media = kind in _IMAGES or kind in _FILES
        if not is_media or (kind not in part and _PAYLOADS.isdisjoint(part)):
            return False
        if read(part.get("source"), "type") in ("text", "content"):
            return False
        self._images += kind in _IMAGES
        self.has_unseen |= kind in _FILES
        self.has_audio |= kind in _SOUNDS
        self.asks_for_cache |= "cache_control" in part
        self.caches_for_an_hour |= read(part.get("cache_control"), "ttl") == "1h"
        return True

    def _note_tool(self, tool: Any, max_calls: Any) -> None:
        self._has_tools = True
        kind = read(tool, "type") or _untyped_kind(tool)
        if not isinstance(kind, str) or kind in ("function", "custom"):
            return
        self._added += _BUILT_IN_TOOL_TOKENS
        self.has_unseen |= kind.startswith(_HOSTED_TOOLS)
        self.searches_by_router |= kind == "openrouter:web_search"
        if kind.startswith("advisor") and isinstance(advisor := read(tool, "model"), str):
            self.advisors.append(advisor)
        for prefix, unit in _SEARCHES.items():
            if kind.removeprefix("openrouter:").startswith(prefix):
                uses = read(tool, "max_uses") or max_calls
                self.searches[unit] = uses if isinstance(uses, int) else _ASSUMED_SEARCHES


def _untyped_kind(tool: Any) -> str | None:
    """Return the kind of one of Google's or Bedrock's own tools, as the others would name it."""
    for name in (*_GOOGLE_TOOLS, "system_tool"):
        first, *rest = name.split("_")
        if read_any(tool, name, first + "".join(map(str.title, rest))) is not None:
            return "web_search" if name in _GOOGLE_SEARCHES else "web_fetch"
    return None
