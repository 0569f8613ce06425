"""Find the failure that a response reports of itself, wherever in it that is."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from agentguard.verification import reading
from agentguard.verification.error_payloads import (
    MAX_DATA_KEYS,
    Envelope,
    find_payload_error,
    open_envelope,
    small_object,
)
from agentguard.verification.error_text import find_text_error
from agentguard.verification.findings import Finding, error_finding, failed_command
from agentguard.verification.values import LIST, MAX_ITEMS, OBJECT, STRING, classify

_ERROR_FLAGS = frozenset({"is_error", "isError"})
_EXIT_CODES = frozenset({"exit_code", "exitCode", "exitcode", "exit_status", "exitStatus"})
_EXIT_CODES_BESIDE_OUTPUT = frozenset({"exit", "returncode", "return_code", "returnCode", "rc"})
_OUTPUTS = frozenset({"stdout", "stderr", "output"})
_FLAGS = _ERROR_FLAGS | _EXIT_CODES | _EXIT_CODES_BESIDE_OUTPUT
_WRAPPERS = frozenset({"data", "result", "results", "response", "body", "payload", "output"})
_TELLING = _FLAGS | _WRAPPERS | {"content"}
_MAX_WRAPPER_KEYS = 5


def find_in_object(record: Mapping[Any, Any], envelope: Envelope | None) -> Finding | None:
    error = find_payload_error(envelope) if envelope else None
    if len(record) != 1 and record.keys().isdisjoint(_TELLING):
        return error
    if has_flag(record):
        return _believe_flag(record, error)
    if error or len(record) > _MAX_WRAPPER_KEYS:
        return error
    return _find_in_blocks(record.get("content"), is_flagged_fine=False) or _find_below(record)


def find_in_list(items: Sequence[Any]) -> Finding | None:
    """A list is an error if each of its records is. One failure among many is an answer."""
    first = _find_in_record(items[0])
    if first is None:
        return _find_in_blocks(items, is_flagged_fine=False)
    for item in (items[-1], *islice(items, 1, MAX_ITEMS)):
        if (error := _find_in_record(item)) is None:
            return None
        first.is_sure &= error.is_sure
    if len(items) > 1:
        first.text = "each record of the response reports a failure"
    return first


def has_flag(record: Mapping[Any, Any]) -> bool:
    """Whether the record says outright if it failed, by an exit code or an `is_error`."""
    return not record.keys().isdisjoint(_FLAGS) and _flag_of(record) is not None


def _flag_of(record: Mapping[Any, Any]) -> tuple[str, int] | None:
    flags = [
        (key, record[key])
        for key in sorted(record.keys() & _FLAGS)
        if isinstance(record[key], int)
        and (key not in _EXIT_CODES_BESIDE_OUTPUT or not record.keys().isdisjoint(_OUTPUTS))
    ]
    return max(flags, key=lambda flag: (bool(flag[1]), flag[0] in _ERROR_FLAGS), default=None)


def _believe_flag(record: Mapping[Any, Any], error: Finding | None) -> Finding | None:
    key, has_failed = _flag_of(record) or ("", 0)
    if not has_failed:
        return _find_in_blocks(record.get("content"), is_flagged_fine=True)
    if key in _ERROR_FLAGS:
        words = _text_of(record.get("content")) or (error.detail if error else "")
        status = error.status if error else None
        return error_finding(f"the response is an error payload, by its `{key}`", status, words)
    has_output = any(record.get(name) for name in _OUTPUTS)
    return error if error and not has_output else failed_command(f"its `{key}`")


def _text_of(content: Any) -> str | None:
    """Return the text of an MCP result's content, if that is all that it has."""
    kind, blocks = classify(content)
    block = small_object(blocks[0]) if kind is LIST and len(blocks) == 1 else None
    text = block.get("text") if block and block.get("type") == "text" else None
    return text if isinstance(text, str) else None


def _find_in_blocks(content: Any, is_flagged_fine: bool) -> Finding | None:
    if content is None or (text := _text_of(content)) is None:
        return None
    try:
        kind, value = reading.decode(text, whole=False, is_piece=False)
    except reading.BrokenResponse as broken:
        error: Finding | None = broken.finding
    else:
        if kind is STRING and (not is_flagged_fine or value.startswith("<")):
            error = find_text_error(value, returns_output=False, is_piece=False)
        elif kind is OBJECT and (envelope := open_envelope(value)):
            error = find_payload_error(envelope)
        else:
            error = None
    if error and is_flagged_fine:  # Many servers pass on what they were sent, and never set it.
        error.is_sure = False
    return error


def _find_in_record(item: Any) -> Finding | None:
    record = small_object(item)
    envelope = open_envelope(record) if record else None
    if not record or not envelope or not envelope.says_it_failed():
        return None
    error = find_payload_error(envelope)
    if has_flag(record):
        return _believe_flag(record, error)
    if error and not envelope.has_no_answer():  # Rows of a table of errors, perhaps.
        error.is_sure = False
    return error


def _find_below(record: Mapping[Any, Any]) -> Finding | None:
    """Look into an object that only wraps another."""
    if len(record) > 1 and record.keys().isdisjoint(_WRAPPERS):
        return None
    filled = [(key, *classify(item)) for key, item in record.items()]
    inner = [field for field in filled if field[1] in (OBJECT, LIST) and field[2]]
    wrapped = [field for field in inner if field[0] in _WRAPPERS or len(record) == 1]
    if len(wrapped) != 1 or len(inner) > MAX_DATA_KEYS:
        return None
    key, kind, value = wrapped[0]
    error = find_in_list(value) if kind is LIST else _find_in_record(value)
    if error:
        error.text += f", under `{key}`" if key in _WRAPPERS else ", one level down"
        error.is_sure &= key in _WRAPPERS or kind is OBJECT
    return error
