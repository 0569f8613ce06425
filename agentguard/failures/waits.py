"""Reads how long a service asks its caller to wait: from headers, reset times or the body."""

import contextlib
import math
import re
from datetime import UTC, datetime
from typing import Any

from agentguard.failures.chains import attribute
from agentguard.failures.replies import body_of, headers_of

_IN_MILLISECONDS = (
    "retry-after-ms",
    "x-ms-retry-after-ms",
    "x-amz-retry-after",
    "grpc-retry-pushback-ms",
)
_IN_SECONDS = ("retry-after", "x-retry-after", "x-ratelimit-reset-after")
_RESET = re.compile(r"rate-?limit.*reset")
_UNITS = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600}
_PART = r"(\d{1,12}(?:\.\d{1,12})?) ?(ms|mil|s|m|h)[a-z]* ?"
_IN_WORDS = re.compile(rf"(?:(?:try again|retry) (?:in|after) |retry_?delay\W+)((?:{_PART})+)")
_AS_FIELD = re.compile(r"retry_?after(_?ms)?\W+(\d{1,12}(?:\.\d+)?)")
_AS_MESSAGE = re.compile(r"retry_delay \{\s*(?:seconds: (\d+))?\s*(?:nanos: (\d+))?")
_RETRY_INFO = b"google.rpc.RetryInfo"
_EPOCH_TIMES = 1e9  # A reset above this is a moment, and one below it a length of time.


def wait_asked_by(error: BaseException, now: float, *, is_throttled: bool) -> float | None:
    """Return the seconds to wait, if the reply gives them. `now` is in seconds since the epoch."""
    headers: dict[str, Any] = headers_of(error) or _metadata_of(error)
    if (wait := wait_in_headers(headers, now)) is not None:
        return wait
    wait = _in_body(body_of(error).lower())
    if wait is None:
        wait = _in_retry_info(headers.get("grpc-status-details-bin"))
    # Reset times come with every reply, and mean a wait only once a limit is reached.
    return _until_reset(headers, now) if wait is None and is_throttled else wait


def wait_in_headers(headers: dict[str, str], now: float) -> float | None:
    """Return the wait in `Retry-After`, or in one of its kin."""
    for names, unit in ((_IN_MILLISECONDS, 0.001), (_IN_SECONDS, 1)):
        for name in names:
            if (wait := _parse_wait(headers.get(name), now)) is not None:
                return wait * unit
    return None


def _parse_wait(text: str | None, now: float) -> float | None:
    """Read seconds, a duration such as `6m0s`, or a moment as a date or a timestamp."""
    if text is None:
        return None
    try:
        wait = float(text)
    except ValueError:
        if re.fullmatch(rf"(?:{_PART})+", text):
            return _duration(text)
        if (moment := _moment(text)) is None:
            return None
        wait = moment - now
    else:
        if _EPOCH_TIMES < wait < math.inf:
            wait = (wait / 1000 if wait > 1000 * _EPOCH_TIMES else wait) - now
    return None if math.isnan(wait) else max(wait, 0.0)


def _moment(text: str) -> float | None:
    from email.utils import parsedate_to_datetime

    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with contextlib.suppress(ValueError, OverflowError):
            moment = parse(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _duration(text: str) -> float:
    return float(sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_PART, text)))


def _until_reset(headers: dict[str, Any], now: float) -> float | None:
    """A service may have several limits. The wait is for the last of those with nothing left."""
    if combined := re.search(r"\b(?:t|reset)=(\d+)", headers.get("ratelimit", "")):
        return float(combined[1])
    waits = [
        _parse_wait(headers[name], now)
        for name in filter(_RESET.search, headers)
        if headers.get(name.replace("reset", "remaining"), "0") == "0"
    ]
    return max((wait for wait in waits if wait is not None), default=None)


def _in_body(text: str) -> float | None:
    if found := _AS_FIELD.search(text):
        return float(found[2]) / (1000 if found[1] else 1)
    if found := _AS_MESSAGE.search(text):
        return int(found[1] or 0) + int(found[2] or 0) / 1e9
    return _duration(found[1]) if (found := _IN_WORDS.search(text)) else None


def _metadata_of(error: BaseException) -> dict[str, Any]:
    """gRPC's headers."""
    trailing = attribute(error, "trailing_metadata")
    return {pair[0]: pair[1] for pair in tuple(trailing() or ())} if callable(trailing) else {}


def _in_retry_info(status: bytes | None) -> float | None:
    """Read the delay in a serialised `google.rpc.Status`: two varints, behind two envelopes."""
    if not status or _RETRY_INFO not in status:
        return None
    rest = status.partition(_RETRY_INFO)[2]
    duration = rest[4 : 4 + rest[3]] if len(rest) > 3 else b""
    wait = 0.0
    for tag, digits in re.findall(rb"([\x08\x10])([\x80-\xff]*[\x00-\x7f])", duration):
        amount = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(digits))
        wait += amount if tag == b"\x08" else amount / 1e9
    return wait
