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
from collections.abc import Mapping, Set
from typing import Any

from agentguard.core.call import NO_VALUE, ToolCall
from agentguard.core.redaction import REDACTED, SECRET_NAME, redact_secrets

OMITTED = "[omitted]"
"""Stands for what is past the size limit, or is not data."""

MAX_SIZE = 16_000
"""Roughly the characters kept of one call's arguments, or of its result."""

_MAX_DEPTH = 20
_ITEM_SIZE = 8
_LONGEST_INTEGER = 1 << 512
_LONGEST_CUT_SECRET = 512
_SPELT_OUT = (decimal.Decimal, uuid.UUID, pathlib.PurePath)
_SECRET_NAME = re.compile(rf"{SECRET_NAME}|(?<![a-z])(?:auth|pin|cvv|cvc|otp)(?![a-z])", re.I)
_LABELS = ("name", "key", "header")


def arguments_of(call: ToolCall) -> Any:
    """Return a snapshot of the arguments by name, without `self` and injected context."""
    try:
        inputs = call.inputs
    except TypeError:  # They do not fit the signature, so the positional ones have no names.
        return snapshot(call.kwargs | {OMITTED: OMITTED})
    parameters = call.tool.parameters.signature.parameters
    return snapshot(
        {
            name: value
            for name, value in inputs.items()
            # A default that is not data, such as a client, is the tool's and not the call's.
            if isinstance(value, str | int | float | None)
            or value is not getattr(parameters.get(name), "default", NO_VALUE)
        }
    )


def result_of(call: ToolCall, value: Any) -> Any:
    """Return a snapshot of the result, which for a stream is its last item."""
    return snapshot((call.stand_in or call).answer if call.tool.is_stream else value)


def snapshot(value: Any) -> Any:
    """Return a copy as JSON data, in bounded time. It consumes no iterator and never raises."""
    try:
        return _Copier().copy(value, _MAX_DEPTH)
    except Exception:  # It may be anybody's object, and another thread may be changing it.
        return OMITTED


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


class _Copier:
    def __init__(self) -> None:
        self._room = MAX_SIZE

    def copy(self, value: Any, depth: int) -> Any:
        self._room -= _ITEM_SIZE
        if isinstance(value, enum.Enum):
            value = value.value
        if isinstance(value, str):
            return self._text(value)
        if value is None or isinstance(value, int):
            return value if abs(value or 0) < _LONGEST_INTEGER else OMITTED
        if isinstance(value, float):
            return value if math.isfinite(value) else str(value)
        if not depth:
            return OMITTED
        if isinstance(value, list | tuple | Set):
            return self._items(value, depth - 1)
        if isinstance(value, Mapping):
            return self._fields(value.items(), depth - 1)
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, _SPELT_OUT):
            return self._text(str(value))
        if dataclasses.is_dataclass(type(value)):
            names = [field.name for field in dataclasses.fields(value)]
            return self._fields(((name, getattr(value, name)) for name in names), depth - 1)
        if hasattr(type(value), "model_fields"):  # A pydantic model, which yields its fields.
            return self._fields(iter(value), depth - 1)
        return OMITTED

    def _text(self, text: str) -> str:
        if len(text) > max(self._room, _LONGEST_CUT_SECRET):
            kept = text[: max(self._room, 0)]
            # The last word goes too: half of a secret may not be recognised as one.
            end = max(kept.rfind(" "), kept.rfind("\n"), len(kept) - _LONGEST_CUT_SECRET, 0)
            self._room = 0
            return f"{kept[:end]} {OMITTED}"
        self._room -= len(text)
        return text

    def _items(self, items: Any, depth: int) -> list[Any]:
        copied = []
        for item in items:
            if self._room <= 0:
                copied.append(OMITTED)
                break
            copied.append(self.copy(item, depth))
        return copied

    def _fields(self, fields: Any, depth: int) -> dict[str, Any]:
        copied = {}
        for key, item in fields:
            if self._room <= 0:
                copied[OMITTED] = OMITTED
                break
            name = str(self.copy(key, 0))
            copied[name] = self.copy(item, depth)
        return copied
