"""The guarded call that the running code is in."""

import contextvars
from typing import Any

CURRENT: contextvars.ContextVar[Any] = contextvars.ContextVar("agentguard.call", default=None)
"""The `ToolCall`, which stands for its first attempt too; or one of its later `Attempt`s."""
