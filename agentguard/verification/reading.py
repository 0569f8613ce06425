"""Get at the body of a response, without consuming anything."""

import json
import re
from typing import Any

from agentguard.core.runtime import RUNTIME
from agentguard.failures.replies import headers_of
from agentguard.failures.waits import wait_in_headers
from agentguard.verification.findings import Finding, error_finding
from agentguard.verification.values import MAX_ITEMS, OTHER, STRING, UNREAD, classify

MAX_TEXT = 131_072
"""Characters of a text that are read; of a longer one, also the last few."""

_TAIL = 256
_PADDING = " \t\r\n\ufeff"
_STARTS_AS_JSON = re.compile(
    r'(?:\[\s*){0,8}\{\s*(?:"|\}|$)|(?:\[\s*){1,8}(?:"|\]|$|-?[\d.]{1,40}\s*(?:,|\]\s*$)|true|false|null)'
).match
_COMMA = re.compile(r"\s*,?\s*")
_DECODER = json.JSONDecoder(strict=False)
_CUT_OFF = "the response is JSON that was cut off"


class BrokenResponse(Exception):
    """The response is wrong in a way that leaves no body to look at."""

    def __init__(self, finding: Finding) -> None:
        self.finding = finding


def body_of(response: Any, is_required: bool) -> Any:
    """Return the body of an HTTP response object if it is in memory, and other values as they are.

    A status that promises no content leaves the body out, unless it `is_required`.

    Raises:
        BrokenResponse: The object has a failing status.
    """
    if type(response) in (dict, list, str):
        return response
    if classify(response)[0] is not OTHER and not _wraps_http_response(response):
        return response
    status = getattr(response, "status_code", None)
    if status is None and hasattr(response, "headers"):
        status = getattr(response, "status", None)
    if not isinstance(status, int):
        return response
    if status >= 400:
        finding = error_finding("the response has a failing status", int(status), confidence=1.0)
        finding.retry_after = wait_in_headers(headers_of(response), RUNTIME.clock.wall())
        raise BrokenResponse(finding)
    if (status in (204, 205) or status >= 300) and not is_required:
        return UNREAD
    # The public `content` and `text` of most clients would read a stream to its end.
    held = getattr(response, "__dict__", {})
    for name in ("_content", "_body", "content", "text", "body"):
        if isinstance(held.get(name), bytes | str):
            return held[name]
    return UNREAD


def _wraps_http_response(response: Any) -> bool:
    """Whether a dataclass or namespace is there to carry an HTTP response."""
    return hasattr(response, "status_code") and hasattr(response, "headers")


def as_text(body: str | bytes | bytearray) -> str:
    return body if isinstance(body, str) else body.decode(errors="replace")


def decode(body: Any, whole: bool, is_piece: bool) -> tuple[str, Any]:
    """Return the body's kind and value, with JSON parsed and other text stripped.

    Long JSON is sampled unless `whole` is set. A piece of a stream may end anywhere.

    Raises:
        BrokenResponse: The body is JSON that was cut off.
    """
    kind, value = classify(body)
    if kind is not STRING and not isinstance(value, bytes | bytearray):
        return kind, value
    is_long = len(value) > MAX_TEXT and not whole
    text = as_text(value[:MAX_TEXT] if is_long else value).strip(_PADDING)
    if not _STARTS_AS_JSON(text):
        return STRING, text
    if is_long and is_piece:
        return OTHER, UNREAD
    if is_long:
        return classify(_sample_json(text, as_text(value[-_TAIL:]).rstrip(_PADDING)))
    try:
        return classify(_DECODER.decode(text))
    except json.JSONDecodeError as error:
        if not is_piece and _is_cut_off(text, error):
            raise BrokenResponse(Finding(_CUT_OFF, 0.95)) from None
        return STRING, text
    except (RecursionError, ValueError):
        return OTHER, UNREAD


def _is_cut_off(text: str, error: json.JSONDecodeError) -> bool:
    if error.msg == "Extra data":  # JSON lines, or prose after a quotation
        return False
    if error.msg.startswith("Unterminated") or error.pos == len(text):
        return True
    left_open = text.count("{") > text.count("}") or text.count("[") > text.count("]")
    ends_in_a_token = len(text) - error.pos < 6 and not text.endswith(("}", "]"))
    return ends_in_a_token or (left_open and len(text) - error.pos < _TAIL)


def _sample_json(head: str, tail: str) -> Any:
    """Check that long JSON is closed, and return the first items if it is a list."""
    try:
        _DECODER.raw_decode(head[: MAX_TEXT // 8])
    except (RecursionError, ValueError):
        if tail and not tail.endswith("]" if head[0] == "[" else "}"):
            raise BrokenResponse(Finding(_CUT_OFF, 0.95)) from None
    else:
        return UNREAD  # JSON lines
    items: list[Any] = []
    position = 1
    while head[0] == "[" and len(items) < MAX_ITEMS and position < MAX_TEXT // 4:
        gap = _COMMA.match(head, position)
        try:
            item, position = _DECODER.raw_decode(head, gap.end() if gap else position)
        except (RecursionError, ValueError):
            break
        items.append(item)
    return items or UNREAD
