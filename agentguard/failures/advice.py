"""Says who should hear of an error, the model or the program, and words it for the model."""

import re
import time

from agentguard._support import frameworks
from agentguard._support.redaction import MAX_LINE, describe_error, redact_line, redact_secrets
from agentguard.errors import AgentGuardError, ApprovalRequired, ConfigurationError, ModelRetry
from agentguard.failures.judging import judge
from agentguard.failures.verdict import Effect

_FIRST_LINES, _LAST_LINES = 8, 12
_MAX_EXPLANATION = 2000
_MAX_SEARCHED = 200_000
_COLOURS = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
_TELLING = re.compile(r"\b(?:error|fatal|failed|exception|panic)", re.IGNORECASE)
# A message's later lines may be anything, such as a record. They go along if it is a report.
_REPORT = re.compile(
    r"\A.*:[ \t]*$|\n[ \t]|\n[^\n:]{1,80}:|\nline \d|\b(?:error|fatal|fail|invalid|missing|unknown"
    r"|undefined|(?:un)?expected|denied|cannot|must|not)",
    re.IGNORECASE | re.MULTILINE,
)
# Stack frames say nothing to a model, and the other two hold a query's or a record's values.
_NOT_FOR_MODELS = re.compile(
    r'^ *File ".{0,500}", line \d+.*(?:\n    .*)*|^\[parameters: .*|, input_value=.*', re.MULTILINE
)


def feedback_for(error: BaseException) -> str:
    """Return what to tell the model about any error of a tool call.

    A guard's error gives its `feedback`, and `ModelRetry` its message. Anything else is cut down
    to its type, its first line and the lines that explain it, such as a process's stderr, with
    credentials and file paths redacted.
    """
    if isinstance(error, AgentGuardError):
        return error.feedback
    if isinstance(error, ModelRetry) or frameworks.is_feedback(error):
        return str(error)
    advice = (
        "It may have taken effect, so check before you repeat it."
        if judge(error, time.time()).effect is Effect.POSSIBLE
        else "Change the call or try another way; if nothing works, tell the user."
    )
    summary = f"The tool failed: {describe_error(error).rstrip('.')}."
    lines = error_lines(_more_about(error))
    return f"{summary}\n{lines}\n{advice}" if lines else f"{summary} {advice}"


def error_lines(text: str) -> str:
    """Return the lines of an error's output that say most, redacted and bounded."""
    # Secrets first, and in the whole text: a private key spans lines.
    text = redact_secrets(_COLOURS.sub("", text))
    if len(text) > _MAX_SEARCHED:
        text = f"{text[: _MAX_SEARCHED // 2]}\n{text[-_MAX_SEARCHED // 2 :]}"
    lines = [line for line in _NOT_FOR_MODELS.sub("", text).splitlines() if line.strip()]
    places = range(len(lines))
    telling = [at for at in places if _TELLING.search(lines[at], 0, MAX_LINE)]
    by_worth = [*places[-1:], *telling[:4], *places[:_FIRST_LINES], *places[::-1][:_LAST_LINES]]
    kept: dict[int, str] = {}
    for at in dict.fromkeys(by_worth):
        if sum(map(len, kept.values())) < _MAX_EXPLANATION - MAX_LINE:
            kept[at] = redact_line(lines[at].expandtabs(4))
    shown, expected = [], 0
    for at in sorted(kept):
        shown += [f"[{at - expected:,} lines omitted]"] * (at > expected) + [kept[at]]
        expected = at + 1
    return "\n".join(shown)


def _more_about(error: BaseException) -> str:
    """Return what the error says after its first line, and what its process wrote."""
    try:
        message = str(error).strip()
        parts = [message.partition("\n")[2]] if _REPORT.search(message) else []
        if isinstance(error, BaseExceptionGroup):
            parts += map(describe_error, error.exceptions[:_FIRST_LINES])
        for source in (error, error.__cause__):
            output = getattr(source, "stderr", None) or getattr(source, "stdout", None)
            if isinstance(output, bytes):
                output = output.decode(errors="replace")
            if isinstance(output, str) and output.strip() not in message:
                parts.append(output)
    except Exception:  # A broken __str__ must not replace the error that it describes.
        return ""
    return "\n".join(parts)


def signal_in(error: BaseException) -> BaseException | None:
    """Return what is meant for the program rather than the model, also from an exception group.

    That is `ApprovalRequired`, a `ConfigurationError`, or a framework's control flow.
    """
    if isinstance(error, BaseExceptionGroup):
        return next((s for s in map(signal_in, error.exceptions) if s is not None), None)
    steers = frameworks.is_control_flow(error) and not frameworks.is_feedback(error)
    return error if steers or isinstance(error, ApprovalRequired | ConfigurationError) else None
