"""Turns arguments and results into JSON of a bounded size, without their secrets."""

import dataclasses
import datetime
import decimal
import enum
import functools
import math
import pathlib
import re
import uuid
from collections.abc import Iterator, Mapping, Set
from typing import Any

from agentguard._support.redaction import REDACTED, SECRET_NAME, redact_secrets
from agentguard._support.values import NO_VALUE
from agentguard.core.call import ToolCall, fallback_of

OMITTED = "[omitted]"
"""Stands for what is past the size limit, or is not data."""

MAX_SIZE = 16_000
"""Roughly the characters kept of one call's arguments, or of its result."""

_MAX_DEPTH = 20
_ITEM_SIZE = 8
_LONGEST_INTEGER = 1 << 512
_LONGEST_CUT_SECRET = 512
_PLAIN = frozenset({str, int, float, bool, type(None)})
_SPELT_OUT = (decimal.Decimal, uuid.UUID, pathlib.PurePath)
_MAPPINGS = (dict, Mapping)
_COLLECTIONS = (list, tuple, Set)
_SECRET_NAME = re.compile(
    rf"{SECRET_NAME}|(?<![a-z])(?:auth|pin|cvv|cvc|otp|jwt|pass)(?![a-z])"
    r"|(?:access|refresh|api|bearer|session)[-_]?tokens"
    r"|(?:openai|anthropic|stripe|aws|ssh|signing|encryption|master|license)[-_]?key",
    re.I,
)
_LABELS = ("name", "key", "header")


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Return the arguments by name, without `self` and injected context."""
    try:
        inputs = call.inputs
    except TypeError:  # They do not fit the signature, so the positional ones have no names.
        return call.kwargs | {OMITTED: OMITTED}
    parameters = call.tool.parameters.signature.parameters
    return {
        name: value
        for name, value in inputs.items()
        # A default that is not data, such as a client, is the tool's and not the call's.
        if type(value) in _PLAIN or value is not getattr(parameters.get(name), "default", NO_VALUE)
    }


def result_of(call: ToolCall, value: Any) -> Any:
    """Return the result, which for a stream is its last item, or `NO_VALUE` if there is none."""
    if not call.tool.is_stream:
        return value
    attempts = (fallback_of(call) or call).attempts
    return attempts[-1].answer if attempts else NO_VALUE


def snapshot(value: Any) -> tuple[Any, int]:
    """Return a copy as JSON data, and its rough size. It consumes no iterator and never raises."""
    copier = _Copier()
    try:
        return copier.copy(value, _MAX_DEPTH), MAX_SIZE - copier.room
    except Exception:  # It may be anybody's object, and another thread may be changing it.
        return OMITTED, 0


def safe_copy(value: Any) -> Any:
    return redacted(snapshot(value)[0])


def redacted(data: Any) -> Any:
    """Return a snapshot with its secrets replaced: by their names, and by what they look like."""
    if isinstance(data, str):
        return redact_secrets(data)
    if isinstance(data, list):
        if len(data) == 2 and _names_a_secret(data[0]) and " " not in data[0]:  # As in headers.
            return [redacted(data[0]), REDACTED]
        return [redacted(item) for item in data]
    if not isinstance(data, dict):
        return data
    is_labelled = "value" in data and any(_names_a_secret(data.get(label)) for label in _LABELS)
    return {
        _redacted_key(key): REDACTED
        if item is not None and (_names_a_secret(key) or (is_labelled and key == "value"))
        else redacted(item)
        for key, item in data.items()
    }


_redacted_key = functools.lru_cache(1024)(redact_secrets)


def _names_a_secret(name: Any) -> bool:
    return isinstance(name, str) and len(name) <= 200 and _is_secret_name(name)


@functools.lru_cache(1024)
def _is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def _fields_of_model(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield a pydantic model's fields by the names that it reads them by, so that replay can."""
    for name, item in model:
        alias = getattr(type(model).model_fields.get(name), "validation_alias", None)
        yield alias if isinstance(alias, str) and not _names_a_secret(name) else name, item


class _Copier:
    def __init__(self) -> None:
        self.room = MAX_SIZE

    def copy(self, value: Any, depth: int) -> Any:
        self.room -= _ITEM_SIZE
        if type(value) not in _PLAIN and isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, int):
            return value if abs(value) < _LONGEST_INTEGER else OMITTED
        if value is None:
            return None
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if not depth:
            return OMITTED
        if isinstance(value, _MAPPINGS):
            return self._fields(value.items(), depth - 1)
        if isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
            return self._fields(zip(names, value, strict=False), depth - 1)
        if isinstance(value, _COLLECTIONS):
            return self._items(value, depth - 1)
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, _SPELT_OUT):
            return self._text(str(value))
        if dataclasses.is_dataclass(type(value)):
            names = [field.name for field in dataclasses.fields(value)]
            return self._fields(((name, getattr(value, name)) for name in names), depth - 1)
        if hasattr(type(value), "model_fields"):
            return self._fields(_fields_of_model(value), depth - 1)
        return OMITTED

    def _text(self, text: str) -> str:
        if len(text) > max(self.room, _LONGEST_CUT_SECRET):
            kept = text[: max(self.room, 0)]
            # The last word goes too: half of a secret may not be recognised as one.
            end = max(kept.rfind(" "), kept.rfind("\n"), len(kept) - _LONGEST_CUT_SECRET, 0)
            self.room = 0
            return f"{kept[:end]} {OMITTED}"
        self.room -= len(text)
        return text

    def _items(self, items: Any, depth: int) -> list[Any]:
        copied = []
        for item in items:
            if self.room <= 0:
                copied.append(OMITTED)
                break
            copied.append(self.copy(item, depth))
        return copied

    def _fields(self, fields: Any, depth: int) -> dict[str, Any]:
        copied = {}
        for key, item in fields:
            if self.room <= 0:
                copied[OMITTED] = OMITTED
                break
            name = self._text(key) if type(key) is str else str(self.copy(key, 0))
            copied[name] = self.copy(item, depth)
        return copied
