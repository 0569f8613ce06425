"""Recognise errors in objects, with no knowledge of the tool.

An error payload is an envelope with little in it. A record that has its data and also tells of a
failure (a job, a payment, a linter's report) is an answer.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from agentguard.verification.error_text import (
    SHORT,
    is_error_message,
    shown_status,
    sounds_like_failure,
)
from agentguard.verification.findings import Finding, error_finding
from agentguard.verification.values import (
    BOOLEAN,
    LIST,
    NULL,
    NUMBER,
    OBJECT,
    STRING,
    classify,
)

MAX_ENVELOPE_KEYS = 16
MAX_DATA_KEYS = 2

_ERROR, _SUCCESS, _STATUS, _MESSAGE, _LABEL, _REPORT, _METADATA, _DATA = range(8)
_NAMES = {
    _ERROR: "error errors err errormessage errormessages errormsg errmsg errorcode errcode errno"
    " errortype errordescription errorsummary exception fault faultstring iserror haserror",
    _SUCCESS: "ok success succeeded successful",
    _STATUS: "status statuscode code cod httpstatus httpcode stat",
    _MESSAGE: "message msg detail reason statusmessage statustext",
    _LABEL: "type object result",
    _REPORT: "warnings valid isvalid passed",
    _METADATA: "title description details documentationurl docurl docs moreinfo help hint info"
    " requestid traceid correlationid timestamp time path method instance meta metadata extensions"
    " jsonrpc retryafter retryable stack stacktrace traceback trace erroruri errorid apiversion",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_FINE = {"", "0", "200", "ok", "none", "null", "false", "success", "no error", "noerror", "n/a"}
_ANSWERS = frozenset({"data", "result", "results", "items", "rows", "records", "output", "content"})
_PLAIN = frozenset({str, int, float, bool, list, dict})
_FAILED = {"error", "err", "fail", "failed", "failure"}


@lru_cache(maxsize=4096)
def _role(key: object) -> int:
    if not isinstance(key, str):
        return _DATA
    return _ROLES.get(key.lower().replace("_", "").replace("-", "").replace(" ", ""), _DATA)


def is_data_key(key: object) -> bool:
    return _role(key) == _DATA


class Envelope:
    """The filled fields of a small object, sorted by the part that they play in an error."""

    def __init__(self, payload: Mapping[Any, Any]) -> None:
        self.fields: list[tuple[int, str, str, Any]] = []
        self.roles: list[int] = []
        self._has_data_key = self._lacks_answer = False
        self._zeros = 0
        for key, item in payload.items():
            kind, value = classify(item)
            role = _role(key)
            if role == _REPORT or not (
                kind is NULL or (kind in (STRING, LIST, OBJECT) and not value)
            ):
                if (
                    kind in (LIST, OBJECT)
                    and role in (_MESSAGE, _LABEL, _STATUS)
                    and key != "detail"
                ):
                    role = _DATA
                self.fields.append((role, key, kind, value))
                self.roles.append(role)
                self._zeros += role == _DATA and kind in (NUMBER, BOOLEAN) and not value
            elif key in _ANSWERS:
                self._lacks_answer = True
            self._has_data_key |= role == _DATA

    def error_key(self) -> str | None:
        """Return the field that marks this as an error, if one does."""
        data_keys = self.roles.count(_DATA)
        if _REPORT in self.roles or (self.is_record() and not self._lacks_answer):
            return None
        is_explained = _MESSAGE in self.roles
        for role, key, kind, value in self.fields:
            if role == _ERROR:
                marks = _is_error(key, kind, value, is_alone=not data_keys)
            elif role == _SUCCESS:
                marks = value is False and (is_explained or not data_keys)
            elif role in (_STATUS, _LABEL) and kind is STRING and value[:8].lower() in _FAILED:
                marks = not data_keys or (is_explained and value.lower() == "error")
            elif role == _STATUS:
                marks = bool(_as_status(value)) and data_keys <= is_explained
            elif role == _MESSAGE and not data_keys:
                marks = is_error_message(value) if kind is STRING else _lists_problems(kind, value)
            else:
                marks = False
            if marks:
                return key
        return None

    def status(self, depth: int = 2) -> int | None:
        """Return the HTTP status that the error shows, in a field or else in its words."""
        for role, _, kind, value in self.fields:
            if role in (_STATUS, _ERROR) and (status := _as_status(value)):
                return status
            if role == _ERROR and depth:
                inner = small_object(value[0] if kind is LIST else value)
                if inner and (status := Envelope(inner).status(depth - 1)):
                    return status
        for role, _, kind, value in self.fields:
            text = value[0] if kind is LIST and role == _ERROR else value
            if role != _DATA and isinstance(text, str) and (status := shown_status(text)):
                return status
        return None

    def message(self) -> str:
        """Return the words of the error."""
        for role, _, kind, value in sorted(self.fields, key=lambda field: field[0] != _MESSAGE):
            if role in (_MESSAGE, _ERROR):
                first = value[0] if kind is LIST else value
                inner = small_object(first) or {}
                if isinstance(text := inner.get("message", inner.get("msg", first)), str):
                    return text
        return ""

    def is_record(self) -> bool:
        """Whether it has too much data to be only an error. A count of zero is no data."""
        return self.roles.count(_DATA) - self._zeros > MAX_DATA_KEYS

    def says_it_failed(self) -> bool:
        """Whether it has more than a level, a status or a count to mark it as an error."""
        return any(
            (role == _ERROR and (kind is not NUMBER or _is_error(key, kind, value, False)))
            or (role == _SUCCESS and value is False)
            or (role == _STATUS and _MESSAGE in self.roles)
            for role, key, kind, value in self.fields
        )

    def has_no_answer(self) -> bool:
        """Whether it has no data, an empty place for its answer, or a denial of success."""
        is_denied = any(role == _SUCCESS and value is False for role, _, _, value in self.fields)
        return is_denied or self._lacks_answer or self.roles.count(_DATA) == self._zeros

    def is_bare(self) -> bool:
        return _DATA not in self.roles

    def is_notice(self) -> bool:
        """Whether there is a message and no data, not even a place for any."""
        return _MESSAGE in self.roles and not self._has_data_key

    def sounds_like_failure(self) -> bool:
        return self.roles.count(_DATA) <= MAX_DATA_KEYS + 1 and any(
            (role == _ERROR and kind in (LIST, OBJECT))
            or (kind is STRING and sounds_like_failure(value))
            for role, _, kind, value in self.fields
        )


def small_object(value: Any) -> Mapping[Any, Any] | None:
    kind, value = classify(value)
    return value if kind is OBJECT and len(value) <= MAX_ENVELOPE_KEYS else None


def _as_status(value: Any) -> int | None:
    if type(value) is str and len(value) == 3 and value.isdecimal():
        value = int(value)
    return value if type(value) is int and 400 <= value <= 599 else None


def _lists_problems(kind: str, value: Any) -> bool:
    return kind is LIST and "msg" in (small_object(value[0]) or ())


def _is_error(key: str, kind: str, value: Any, is_alone: bool) -> bool:
    if kind is STRING:
        return value[:SHORT].strip().lower() not in _FINE
    if kind is NUMBER:
        # Beside data, a number under "error" is a margin, and under "errors" a count.
        is_code = key.lower().endswith(("code", "no")) or (is_alone and not key.endswith("s"))
        return is_code and type(value) is int and value not in (0, 200)
    if kind is OBJECT:
        inner = small_object(value)
        if inner is None:
            return True
        code = inner.get("code")
        is_fine = code in (0, 200) or (isinstance(code, str) and code[:SHORT].lower() in _FINE)
        return not is_fine and any(inner.values())
    if kind is LIST:
        return classify(value[0])[0] not in (NUMBER, NULL)
    return kind is BOOLEAN and value


def open_envelope(payload: Mapping[Any, Any]) -> Envelope | None:
    """Return the object as an envelope, unless a glance shows that it is data."""
    if len(payload) > MAX_ENVELOPE_KEYS or (data_keys := _data_keys(tuple(payload))) is None:
        return None
    filled, most = 0, MAX_DATA_KEYS if _ANSWERS.isdisjoint(payload) else 2 * MAX_DATA_KEYS
    for key in data_keys:
        value = payload[key]
        if type(value) in _PLAIN and value and (filled := filled + 1) > most:
            return None
    return Envelope(payload)


@lru_cache(maxsize=1024)
def _data_keys(keys: tuple[object, ...]) -> list[object] | None:
    """Return the keys that hold data, or None if no key could mark an error."""
    if all(_role(key) > _LABEL for key in keys):
        return None
    return list(filter(is_data_key, keys))


def find_payload_error(envelope: Envelope) -> Finding | None:
    if key := envelope.error_key():
        what = f"the response is an error payload, by its `{key}`"
        finding = error_finding(what, envelope.status(), envelope.message())
        finding.is_sure = not envelope.is_record()
        return finding
    return None
