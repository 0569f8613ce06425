"""Says who should hear of an error, the model or the program, and words it for the model."""

import time

from agentguard._support import frameworks
from agentguard._support.redaction import describe_error
from agentguard.errors import AgentGuardError, ApprovalRequired, ConfigurationError, ModelRetry
from agentguard.failures.judging import judge
from agentguard.failures.verdict import Effect


def feedback_for(error: BaseException) -> str:
    """Return what to tell the model about any error of a tool call.

    A guard's error gives its `feedback`, and `ModelRetry` its message. Anything else is cut down
    to its type and first line, with credentials and file paths redacted.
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
    return f"The tool failed: {describe_error(error).rstrip('.')}. {advice}"


def signal_in(error: BaseException) -> BaseException | None:
    """Return what is meant for the program rather than the model, also from an exception group.

    That is `ApprovalRequired`, a `ConfigurationError`, or a framework's control flow.
    """
    if isinstance(error, BaseExceptionGroup):
        return next((s for s in map(signal_in, error.exceptions) if s is not None), None)
    steers = frameworks.is_control_flow(error) and not frameworks.is_feedback(error)
    return error if steers or isinstance(error, ApprovalRequired | ConfigurationError) else None
