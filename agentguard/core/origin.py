"""Marks calls as made by a model rather than by the program."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from agentguard.core.call import ToolCall
from agentguard.core.context import CALL


class _Mark(NamedTuple):
    inside: ToolCall | None
    """The guarded call that was running. Calls made by the tool's body have another parent."""
    call_id: str | None


_MARK: contextvars.ContextVar[_Mark | None] = contextvars.ContextVar(
    "agentguard.mark", default=None
)


@contextlib.contextmanager
def called_by_model(call_id: str | None = None) -> Iterator[None]:
    """Mark the guarded calls in this block as a model's, which switches loop detection on.

    Args:
        call_id: The model's own id for the call, for traces.
    """
    token = _MARK.set(_Mark(CALL.get(), call_id))
    try:
        yield
    finally:
        _MARK.reset(token)


def is_made_by_model(call: ToolCall) -> bool:
    mark = _MARK.get()
    return mark is not None and mark.inside is call.parent


def models_call_id(call: ToolCall) -> str | None:
    mark = _MARK.get()
    return mark.call_id if mark is not None and mark.inside is call.parent else None
