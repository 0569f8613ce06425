"""Reads the errors of HTTP clients and model SDKs, none of which is a dependency."""

import math
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from agentguard._support.frameworks import lineage
from agentguard.core import clock

_CONNECT_TIMEOUTS = frozenset(
    {
        "httpx.ConnectTimeout",
        "httpx.PoolTimeout",
        "httpx2.ConnectTimeout",
        "httpx2.PoolTimeout",
        "requests.ConnectTimeout",
        "aiohttp.ConnectionTimeoutError",
    }
)
_TIMEOUTS = frozenset(
    {
        "builtins.TimeoutError",
        "httpx.TimeoutException",
        "httpx2.TimeoutException",
        "requests.Timeout",
        "urllib3.ReadTimeoutError",
        "botocore.ReadTimeoutError",
        "redis.TimeoutError",
        "subprocess.TimeoutExpired",
        "mcp.RequestTimeoutError",
    }
)
_SDK_TIMEOUTS = frozenset({"openai.APITimeoutError", "anthropic.APITimeoutError"})
_NOT_CONNECTED = frozenset(
    {
        "builtins.ConnectionRefusedError",
        "httpx.ConnectError",
        "httpx2.ConnectError",
        "aiohttp.ClientConnectorError",
        "urllib3.NewConnectionError",
    }
)
_CONNECTION_WRAPPERS = frozenset(
    {
        "requests.ConnectionError",
        "urllib3.MaxRetryError",
        "urllib.URLError",
        "openai.APIConnectionError",
        "anthropic.APIConnectionError",
    }
)
_MAX_CAUSES = 12


def status_of(error: BaseException) -> int | None:
    """Return the failing HTTP status that the error reports, if it is such an error."""
    # Compared with None throughout: an error response of requests is falsy.
    for owner in (error, _attribute(error, "response")):
        for name in ("status_code", "status"):
            status = _attribute(owner, name)
            if isinstance(status, int) and 400 <= status <= 599:
                return int(status)
    return None


def header_of(error: BaseException, name: str) -> str | None:
    for owner in (_attribute(error, "response"), error):
        lookup = _attribute(_attribute(owner, "headers"), "get")
        if lookup is not None and (value := lookup(name) or lookup(name.lower())) is not None:
            return str(value)
    return None


def retry_after_of(error: BaseException) -> float | None:
    """Return how many seconds the server asked us to wait, if it did."""
    milliseconds = parse_retry_after(header_of(error, "Retry-After-Ms"))
    if milliseconds is not None:
        return milliseconds / 1000
    return parse_retry_after(header_of(error, "Retry-After"))


def parse_retry_after(text: str | None) -> float | None:
    """Read a `Retry-After` header, which is a number of seconds or a date."""
    if text is None:
        return None
    try:
        delay = float(text)
    except ValueError:
        import calendar
        from email.utils import parsedate_tz

        if (date := parsedate_tz(text)) is None:
            return None
        try:
            delay = calendar.timegm(date[:6]) - (date[9] or 0) - clock.wall()
        except (ValueError, OverflowError):
            return None
    return None if math.isnan(delay) else max(delay, 0.0)


def timed_out(error: BaseException) -> bool:
    """Whether the request may have been sent, and the answer did not come in time.

    The errors behind this one count too, since tools often re-raise under a type of their own.
    """
    suspected = was_connecting = False
    for link in causes(error):
        names = _names(link)
        # urllib wraps only what fails before the request is sent.
        if names & _CONNECT_TIMEOUTS or ("urllib.URLError" in names and status_of(link) is None):
            suspected, was_connecting = False, True
        elif was_connecting and "builtins.TimeoutError" in names:
            continue  # The socket's own word for that same timeout.
        elif names & _TIMEOUTS or status_of(link) == 504:
            return True
        elif names & _SDK_TIMEOUTS:  # One class for both kinds; its cause tells them apart.
            suspected = True
    return suspected


def never_connected(error: BaseException) -> bool:
    """Whether the connection was refused, so that the request surely did not arrive.

    Only the clients' own wrappers are looked through: a tool's error may follow other work.
    """
    for link in causes(error):
        names = _names(link)
        if names & _NOT_CONNECTED:
            return True
        if not names & _CONNECTION_WRAPPERS:
            break
    return False


def _names(error: BaseException) -> frozenset[str]:
    cls: type = type(error)
    return lineage(cls)


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield the error, then each one that led to it."""
    link: BaseException | None = error
    for _ in range(_MAX_CAUSES):
        if link is None:
            return
        yield link
        reason = _attribute(link, "reason")
        explicit = reason if isinstance(reason, BaseException) else link.__cause__
        link = explicit or (None if _is_the_callers(link.__context__) else link.__context__)


def _is_the_callers(error: BaseException | None) -> bool:
    """Whether the tool was called from the `except` block that handles this earlier error."""
    if error is None or error.__traceback__ is None:
        return False
    handler = error.__traceback__.tb_frame
    return any(frame is handler for frame, _ in traceback.walk_stack(sys._getframe()))


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except Exception:  # A property that raises must not replace the error being read.
        return None
