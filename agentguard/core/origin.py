"""Marks calls as made by a model rather than by the program."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from agentguard._support import collector
from agentguard.core.call import ToolCall
from agentguard.core.context import CURRENT


class _Mark(NamedTuple):
    inside: object
    """The guarded call that was running. Calls made by the tool's body have another parent."""
    call_id: str | None


_MARK: contextvars.ContextVar[_Mark | None] = contextvars.ContextVar(
    "agentguard.mark", default=None
)
models_mark = _MARK.get
"""Returns None unless the running code is somewhere inside a model's call."""


@contextlib.contextmanager
def called_by_model(call_id: str | None = None) -> Iterator[None]:
    """Mark the guarded calls in this block as a model's, which switches loop detection on.

    Args:
        call_id: The model's own id for the call, for traces.
    """
    token = _MARK.set(_Mark(CURRENT.get(), call_id))
    try:
        yield
    finally:
        collector.reset(token)


def is_made_by_model(call: ToolCall) -> bool:
    mark = models_mark()
    return mark is not None and mark.inside is call._caller


def models_call_id(call: ToolCall) -> str | None:
    mark = models_mark()
    return mark.call_id if mark is not None and is_made_by_model(call) else None
