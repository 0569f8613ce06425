"""Reads a service's reply from an error, wherever its client keeps the status, headers and body."""

import re
from collections.abc import Mapping
from typing import Any

from agentguard.failures.chains import attribute
from agentguard.failures.verdict import Failure

_MAX_BODY = 8192
_STATUSES = (
    ("status_code",),
    ("status",),
    ("http_status",),
    ("response", "status_code"),
    ("response", "status"),
    ("response", "ResponseMetadata", "HTTPStatusCode"),
)
_HEADERS = (("response", "headers"), ("headers",), ("response", "ResponseMetadata", "HTTPHeaders"))
_BODIES = (
    ("body",),
    ("http_body",),
    ("data",),
    ("details",),
    ("errors",),
    ("message",),
    ("response", "Error"),
    ("response", "data"),
)
_THROTTLED = re.compile(
    r"\b(?:Throttling(?:Exception)?|(?:Request|EC2)?Throttled(?:Exception)?|SlowDown"
    r"|TooManyRequests(?:Exception)?|ProvisionedThroughputExceededException"
    r"|(?:Request|Bandwidth)LimitExceeded|LimitExceededException|PriorRequestNotComplete"
    r"|TransactionInProgressException|(?:userR|r)ateLimitExceeded|RATE_LIMIT_EXCEEDED"
    r"|API rate limit exceeded|[Ss]econdary rate limit|abuse detection)\b"
    r"""|code['"]: ?['"]rate_limit(?:ed|_exceeded)?['"]"""
)
_EXHAUSTED = re.compile(
    r"insufficient[_ ](?:quota|balance|credit)|billing_(?:hard_limit|not_active)"
    r"|spend_limit|credit balance is too low|exceeded_current_quota|[a-z]PerDay"
    r"|dailyLimitExceeded|ServiceQuotaExceeded",
    re.IGNORECASE,
)
_LONG_QUOTA = re.compile(r"per[- ](?:day|month)|(?:daily|monthly) (?:\w+ )?(?:limit|quota)", re.I)


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status that the error reports, if it is such an error."""
    for path in _STATUSES:
        status = attribute(error, *path)
        if isinstance(status, int) and 200 <= status <= 599:
            return int(status)
    return None


def headers_of(error: BaseException) -> dict[str, str]:
    """Return the reply's headers, by their names in lower case."""
    for path in _HEADERS:
        try:
            if pairs := attribute(error, *path).items():
                return {str(name).lower(): str(value) for name, value in pairs}
        except Exception:  # There are none, or they are no mapping.
            continue
    return {}


def body_of(error: BaseException) -> str:
    """Return the start of what the service said, without reading from the network."""
    parts = [attribute(error, *path) for path in _BODIES]
    response = attribute(error, "response")
    if attribute(response, "raw", "closed") is not False:  # requests may have left it unread.
        parts.append(attribute(response, "content"))
    return " ".join(_text(part)[:_MAX_BODY] for part in parts if part is not None)


def refined(failure: Failure, error: BaseException, wait: float | None) -> Failure:
    """Tell throttling from a wrong request and from an empty account, whatever the status."""
    if failure not in (Failure.REJECTED, Failure.THROTTLED):
        return failure
    headers = headers_of(error)
    said = f"{headers.get('x-amzn-errortype', '')} {body_of(error)}"
    if _EXHAUSTED.search(said):
        return Failure.EXHAUSTED
    if failure is Failure.THROTTLED:
        return Failure.EXHAUSTED if wait is None and _LONG_QUOTA.search(said) else failure
    status = status_of(error) or attribute(error, "code")
    asks_to_wait = "retry-after" in headers or headers.get("x-ratelimit-remaining") == "0"
    is_throttled = (status == 403 and asks_to_wait) or _THROTTLED.search(said)
    return Failure.THROTTLED if is_throttled and status != 404 else failure


def _text(part: Any) -> str:
    if isinstance(part, bytes):
        return part[:_MAX_BODY].decode(errors="replace")
    if isinstance(part, str | Mapping | list):
        return str(part)
    return str(part() or "") if attribute(part, "__name__") == "details" else ""  # gRPC's.
