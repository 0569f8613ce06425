"""Removes credentials, and the user's own patterns, from a tool's results."""

import contextlib
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from agentguard import kit
from agentguard.kit import COLLECTIONS, REDACTED, Handler, Tool, ToolCall, settings

_MAX_DEPTH = 64
_AS_PLAIN_DATA = ("to_dicts", "to_pylist", "to_dict", "tolist", "_asdict")


class Redaction:
    """A result with nothing to remove stays the same object. Any other is copied.

    Args:
        patterns: Regular expressions, as text or compiled.
    """

    def __init__(self, patterns: Sequence[Any]) -> None:
        self._patterns = [_compiled(pattern) for pattern in patterns]

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            return self._redacted(await inner(call), {}, 0)

        return run

    def _text(self, text: str) -> str:
        redacted = text
        for pattern in self._patterns:
            redacted = pattern.sub(REDACTED, redacted)
        redacted = kit.redact_result(redacted)
        return text if redacted == text else redacted

    def _redacted(self, value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if value is None or (type(value) in (int, float, bool) and not self._patterns):
            return value
        if depth > _MAX_DEPTH:
            return REDACTED
        if id(value) not in seen:
            seen[id(value)] = value, REDACTED  # A way back to the original would undo it all.
            seen[id(value)] = value, self._inside(value, seen, depth + 1)
        return seen[id(value)][1]

    def _inside(self, value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
        if isinstance(value, Mapping):
            keys = [self._text(key) if isinstance(key, str) else key for key in value]
            items = [self._member(key, item, seen, depth) for key, item in value.items()]
            is_same = _are_same(keys, value) and _are_same(items, value.values())
            return value if is_same else dict(zip(keys, items, strict=True))
        if isinstance(value, COLLECTIONS):
            names = getattr(value, "_fields", None) or [None] * len(value)
            items = [self._member(*pair, seen, depth) for pair in zip(names, value, strict=True)]
            return value if _are_same(items, value) else kit.with_items(value, items)
        if (fields := kit.fields_of(value)) is not None:
            now = {name: self._member(name, item, seen, depth) for name, item in fields.items()}
            changes = {name: item for name, item in now.items() if item is not fields[name]}
            value = kit.with_fields(value, changes) if changes else value
            if not hasattr(value, "model_dump"):  # Which may show more than the fields hold.
                return value
        elif isinstance(value, Iterator):
            return (self._redacted(item, {}, depth) for item in value)
        plain = _plain_form_of(value)
        if (redacted := self._redacted(plain, seen, depth)) is plain:
            return value
        return redacted.encode("latin-1") if isinstance(value, bytes | bytearray) else redacted

    def _member(self, name: Any, value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
        is_secret = isinstance(name, str) and kit.names_a_secret(name)
        if is_secret and value is not None and not isinstance(value, bool):
            return value if isinstance(value, str) and value == REDACTED else REDACTED
        return self._redacted(value, seen, depth)


def _plain_form_of(value: Any) -> Any:
    """Return all that a model could be shown of any other object, such as a table or a row."""
    if isinstance(value, bytes | bytearray):
        return value.decode("latin-1")
    with contextlib.suppress(Exception):  # Such a method may be anything, and the tool has run.
        if hasattr(value, "model_dump"):
            return value.model_dump(by_alias=True, warnings=False)
        for name in _AS_PLAIN_DATA:
            if hasattr(value, name):
                return getattr(value, name)()
        if hasattr(value, "keys"):
            return dict(value)
    return str(value)


def _are_same(redacted: list[Any], original: Any) -> bool:
    return all(map(operator.is_, redacted, original))


def _compiled(pattern: Any) -> re.Pattern[str]:
    try:
        compiled: re.Pattern[str] = re.compile(pattern)
        if not compiled.search(""):
            return compiled
    except (re.error, TypeError):
        pass
    raise settings.invalid("redact", "True, or regular expressions that match some text", pattern)
