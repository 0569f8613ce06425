"""The session and the call that the running code is in."""

import contextvars
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentguard.core.call import ToolCall
    from agentguard.core.session import Session

SESSION: contextvars.ContextVar["Session | None"] = contextvars.ContextVar(
    "agentguard.session", default=None
)
CALL: contextvars.ContextVar["ToolCall | None"] = contextvars.ContextVar(
    "agentguard.call", default=None
)
