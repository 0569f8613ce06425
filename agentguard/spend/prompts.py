"""Finds all that a prompt can be billed for, in any SDK's or framework's shape."""

import dataclasses
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from agentguard.spend.figures import read

# What providers add to the text: a chat template, punctuation, and instructions for using tools.
_TEMPLATE_TOKENS = 100
_TOKENS_PER_ENTRY = 2
_TOOL_USE_TOKENS = 1_000
_BUILT_IN_TOOL_TOKENS = 2_000

# Providers scale images down. gpt-4o-mini counts each tile 33 times over.
_IMAGE_TOKENS = 16_000
_IMAGE_TOKENS_OF_4O_MINI = 50_000
_ASSUMED_SEARCHES = 10

_IMAGES = frozenset({"image", "image_url", "image-url", "input_image", "computer_screenshot"})
_SOUNDS = frozenset({"audio", "audio-url", "input_audio"})
_FILES = _SOUNDS | {
    "document", "document-url", "file", "input_file", "container_upload", "item_reference",
    "uploaded-file", "video", "video_url", "video-url",
}  # fmt: skip
_PAYLOADS = frozenset(
    {"source", "url", "data", "base64", "id", "file_id", "file_data", "file_url", "image_url"}
)
_SCHEMAS = frozenset({"parameters", "input_schema", "parameters_json_schema", "schema"})
_DATA = _SCHEMAS | {"args", "arguments"}
_SEARCHES = {"web_search": "web_searches", "file_search": "storage_searches"}
_HOSTED_TOOLS = (*_SEARCHES, "web_fetch", "code_", "mcp", "image_generation", "tool_search")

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
        return self._added + self._images * per_image + self._has_tools * _TOOL_USE_TOKENS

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
        self._added += _TOKENS_PER_ENTRY * len(entries)
        self._has_tools = self._has_tools or not _SCHEMAS.isdisjoint(entries)
        for name, value in entries.items():
            self._texts.append(str(name))
            if type(value) is str:
                self._texts.append(value)
                continue
            if name == "cache_control":
                self.caches_for_an_hour |= read(value, "ttl") == "1h"
            elif name == "tools" and isinstance(value, list | tuple):
                for tool in value:
                    self._note_tool(tool, entries.get("max_tool_calls"))
            is_data = name in _DATA or (name == "input" and str(kind).endswith("tool_use"))
            # A tool's arguments or schema may well say `"type": "file"`, and are only text.
            self._visit(_to_json(value) if is_data and isinstance(value, dict | list) else value)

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
        self.caches_for_an_hour |= read(part.get("cache_control"), "ttl") == "1h"
        return True

    def _note_tool(self, tool: Any, max_calls: Any) -> None:
        self._has_tools = True
        kind = read(tool, "type")
        if not isinstance(kind, str) or kind in ("function", "custom"):
            return
        self._added += _BUILT_IN_TOOL_TOKENS
        self.has_unseen |= kind.startswith(_HOSTED_TOOLS)
        for prefix, unit in _SEARCHES.items():
            if kind.startswith(prefix):
                uses = read(tool, "max_uses") or max_calls
                self.searches[unit] = uses if isinstance(uses, int) else _ASSUMED_SEARCHES
