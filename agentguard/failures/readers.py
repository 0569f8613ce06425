"""Reads the errors whose class does not say what happened. Each gives a failure or a status."""

import errno
import re

from agentguard.failures.chains import attribute, wrapped_by
from agentguard.failures.replies import status_of
from agentguard.failures.verdict import Failure

Reading = Failure | int | None

_BY_ERRNO = {
    **dict.fromkeys((errno.ENAMETOOLONG, errno.ELOOP, errno.ENOTEMPTY), Failure.MISTAKE),
    **dict.fromkeys((errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETRESET), Failure.NO_ANSWER),
}
# What the standard library says of a value that would not parse. A tool's own may mean anything.
# What the MCP client says of a result, once the tool has run.
_BREAKS_ITS_SCHEMA = re.compile(
    r"Invalid (?:structured content returned by|schema for) tool |Tool .{1,200} output schema"
)
_WOULD_NOT_PARSE = re.compile(
    r"invalid literal|could not convert|(?:not enough|too many) values|invalid isoformat"
    r"|does not match format|not in list|not found$|empty sequence|badly formed|is not a valid"
    r"|malformed node|math domain|closed file|expecting value",
    re.IGNORECASE,
)
_GRPC = {
    "ABORTED": Failure.UNAVAILABLE,
    "ALREADY_EXISTS": Failure.CONFLICT,
    "CANCELLED": Failure.TIMED_OUT,
    "DEADLINE_EXCEEDED": Failure.TIMED_OUT,
    "RESOURCE_EXHAUSTED": Failure.THROTTLED,
    "UNAVAILABLE": Failure.UNAVAILABLE,
    **dict.fromkeys(("DATA_LOSS", "INTERNAL", "UNKNOWN"), Failure.NO_ANSWER),
}
_GRPC_NOT_CONNECTED = re.compile(r"failed to connect|DNS resolution|resolving|empty address list")
_GRPC_CUT = re.compile(
    r"socket closed|reset|stream removed|end of tcp|goaway|keepalive|ping timeout|recvmsg|sendmsg"
    r"|cancelling all calls|broken pipe|transport|connection (?:closed|dropped|term)|\beof\b",
    re.IGNORECASE,
)
_STRIPE = {
    "CardError": Failure.REJECTED,
    "IdempotencyError": Failure.CONFLICT,
    "RateLimitError": Failure.THROTTLED,
}
_SLACK = {
    "ratelimited": Failure.THROTTLED,
    "rate_limited": Failure.THROTTLED,
    "service_unavailable": Failure.UNAVAILABLE,
    "request_timeout": Failure.UNKNOWN,
    "internal_error": Failure.NO_ANSWER,
    "fatal_error": Failure.NO_ANSWER,
}
_JSON_RPC = {
    **dict.fromkeys((-32700, -32600, -32601, -32602, -32002), Failure.REJECTED),
    **dict.fromkeys((-32020, -32021, -32022), Failure.REJECTED),
    -32603: Failure.NO_ANSWER,
    -32000: Failure.NO_ANSWER,
    -32001: Failure.TIMED_OUT,
}
_BLAMES_THE_CALLER = re.compile(
    r"valid|\b(?:not found|no such|no \w+ (?:with|named|for|found)|unknown|missing|required|must"
    r"|should|expected|denied|forbidden|not allowed|not permitted|unsupported|already|exists?"
    r"|bad|wrong \w+|malformed|syntax|out of range|too (?:long|large|short)|outside|declined"
    r"|ENOENT|EACCES|40[0-79]|41\d|422)\b",
    re.IGNORECASE,
)
_BLAMES_THE_SERVICE = re.compile(
    r"timed out|unavailable|internal (?:server )?error|unknown error|rate limit|bad gateway"
    r"|connection (?:refused|reset|error|failed)",
    re.IGNORECASE,
)


def built_in(error: BaseException) -> Reading:
    if type(error) is ValueError:
        if "embedded null" in str(error):
            return Failure.MISTAKE
        return Failure.BUG if _WOULD_NOT_PARSE.search(str(error)) else None
    if type(error) is RuntimeError and _BREAKS_ITS_SCHEMA.match(str(error)):
        return Failure.BUG
    return _BY_ERRNO.get(error.errno or 0) if type(error) is OSError else None


def exit_status(error: BaseException) -> Reading:
    code = attribute(error, "returncode")
    if not isinstance(code, int):
        return None
    return Failure.NO_ANSWER if code < 0 else Failure.REPORTED  # Below 0, a signal killed it.


def urllib(error: BaseException) -> Reading:
    """It wraps only what fails before the whole request is sent."""
    if type(error).__name__ != "URLError":
        return None
    reason = wrapped_by(error)
    if isinstance(reason, ConnectionResetError | BrokenPipeError):
        return Failure.NO_ANSWER
    return Failure.REJECTED if reason is None else Failure.NOT_SENT


def urllib3(error: BaseException) -> Reading:
    if found := re.fullmatch(r"too many (?:(\d{3}) error responses|redirects)", str(error)):
        return int(found[1] or 302)
    return None


def model_sdk(error: BaseException) -> Reading:
    """An error in the middle of a stream has the stream's status, or none."""
    is_event = (status_of(error) or 200) == 200 and attribute(error, "body") is not None
    if not is_event or "Validation" in type(error).__name__:
        return None
    is_overloaded = "overloaded" in str(attribute(error, "body"))
    return Failure.UNKNOWN if is_overloaded else Failure.NO_ANSWER


def grpc(error: BaseException) -> Reading:
    code, details = attribute(error, "code"), attribute(error, "details")
    if not (callable(code) and callable(details)):
        return None
    return _grpc_status(code().name, details() or "")


def google(error: BaseException) -> Reading:
    """google-api-core, over gRPC or HTTP, and google-genai."""
    if isinstance(name := attribute(error, "grpc_status_code", "name"), str):
        return status_of(error) or _grpc_status(name, str(attribute(error, "message")))
    code = attribute(error, "code")
    return int(code) if isinstance(code, int) and code >= 200 else None


def botocore(error: BaseException) -> Reading:
    code = str(attribute(error, "response", "Error", "Code"))
    if code in ("RequestTimeout", "RequestTimeoutException"):
        return 408
    if code == "ModelTimeoutException":
        return 504
    if code != "None" and status_of(error) is None:  # It came in an event stream.
        return Failure.THROTTLED if "hrottl" in code else Failure.NO_ANSWER
    return None


def stripe(error: BaseException) -> Reading:
    return _STRIPE.get(type(error).__name__)


def github(error: BaseException) -> Reading:
    return Failure.THROTTLED if type(error).__name__.startswith("RateLimit") else None


def slack(error: BaseException) -> Reading:
    """Slack reports most errors under a 200."""
    code = attribute(error, "response", "data", "error") or attribute(error, "response", "error")
    if not isinstance(code, str) or (status_of(error) or 200) != 200:
        return None
    return _SLACK.get(code, Failure.BUG if " " in code else Failure.REJECTED)


def redis(error: BaseException) -> Reading:
    was_connecting = type(error).__name__ in ("ConnectionError", "TimeoutError")
    return Failure.UNAVAILABLE if was_connecting and "connecting to" in str(error) else None


def json_rpc(error: BaseException) -> Reading:
    code = attribute(error, "error", "code")
    return _JSON_RPC.get(code, Failure.REPORTED) if isinstance(code, int) else None


def tool_result(error: BaseException) -> Reading:
    """An MCP result with `is_error` has only its words to say whose fault it is."""
    if attribute(error, "response", "is_error") is not True:
        return None
    blocks = attribute(error, "response", "content")
    text = " ".join(attribute(block, "text") or "" for block in blocks)[:4096]
    is_mistake = _BLAMES_THE_CALLER.search(text) and not _BLAMES_THE_SERVICE.search(text)
    return Failure.MISTAKE if is_mistake else None


def _grpc_status(name: str, details: str) -> Failure:
    if name == "UNAVAILABLE" and _GRPC_NOT_CONNECTED.search(details):
        return Failure.NOT_SENT
    if name == "UNAVAILABLE" and _GRPC_CUT.search(details):
        return Failure.NO_ANSWER
    if name == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return Failure.MISTAKE if details.startswith("SERVER") else Failure.BUG
    return _GRPC.get(name, Failure.REJECTED)
