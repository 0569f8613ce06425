"""The call that the running code is in."""

import contextvars
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentguard.core.call import ToolCall

CALL: contextvars.ContextVar["ToolCall | None"] = contextvars.ContextVar(
    "agentguard.call", default=None
)
