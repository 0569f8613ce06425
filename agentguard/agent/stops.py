"""What each reason that a provider gives for the end of a reply means."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from agentguard._support.redaction import redact_line
from agentguard.errors.models import GatewayError

Stop: TypeAlias = Literal["end", "cut off", "paused", "refused", "failed"]

_REASONS: dict[Stop, str] = {
    "end": "stop tool_calls function_call end_turn stop_sequence tool_use completed "
    "complete eos eos_token tool_call",
    "cut off": "length max_tokens model_context_window_exceeded max_output_tokens model_length "
    "incomplete",
    "paused": "pause_turn compaction",
    "refused": "refusal content_filter content_filtered guardrail_intervened safety recitation "
    "blocklist prohibited_content spii",
}
_MEANINGS = {reason: stop for stop, reasons in _REASONS.items() for reason in reasons.split()}
_STATUSES = {
    "rate_limit": 429,
    "quota": 429,
    "overloaded": 529,
    "authentication": 401,
    "api_key": 401,
    "permission": 403,
    "not_found": 404,
    "invalid": 400,
    "context_length": 400,
}


def stop_of(reason: Any) -> Stop:
    """No reason is an ordinary end. An error, or a reason that we do not know, is a failure."""
    return _MEANINGS.get(str(reason).lower(), "failed") if reason else "end"


def error_in(body: Mapping[str, Any]) -> GatewayError | None:
    """Return the error that a response reports in place of a reply."""
    choice = (body.get("choices") or [{}])[0]
    error = body.get("error") or choice.get("error") or (body.get("object") == "error" and body)
    if not error:
        return None
    facts = error if isinstance(error, Mapping) else {"message": error}
    codes = [str(facts.get(key)).lower() for key in ("code", "status", "status_code", "type")]
    statuses = [int(c) for c in codes if len(c) == 3 and c.isdecimal() and "400" <= c < "600"]
    statuses += [status for code in codes for word, status in _STATUSES.items() if word in code]
    status = statuses[0] if statuses else 502
    message = redact_line(str(facts.get("message", "")))
    return GatewayError(f"the server reported error {status}: {message}", status, error)
