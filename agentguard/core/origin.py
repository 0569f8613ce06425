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
    cautions: list[str]


_MARK: contextvars.ContextVar[_Mark | None] = contextvars.ContextVar(
    "agentguard.mark", default=None
)
models_mark = _MARK.get
"""Returns None unless the running code is somewhere inside a model's call."""


@contextlib.contextmanager
def called_by_model(call_id: str | None = None) -> Iterator[list[str]]:
    """Mark the guarded calls in this block as a model's, which switches loop detection on.

    It gives a list, in which layers leave the lines that the model should read with the result.

    Args:
        call_id: The model's own id for the call, for traces.
    """
    token = _MARK.set(mark := _Mark(CURRENT.get(), call_id, []))
    try:
        yield mark.cautions
    finally:
        collector.reset(token)


def is_made_by_model(call: ToolCall) -> bool:
    mark = models_mark()
    return mark is not None and mark.inside is call._caller


def caution_model(call: ToolCall, line: str) -> None:
    """Have the model that made this call, if one did, read a line with the result."""
    if (mark := models_mark()) is not None and is_made_by_model(call):
        mark.cautions.append(line)


def models_call_id(call: ToolCall) -> str | None:
    mark = models_mark()
    return mark.call_id if mark is not None and is_made_by_model(call) else None
