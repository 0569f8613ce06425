"""The innermost handler: calls the tool itself, and notes how far it got."""

import inspect
from collections.abc import Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from agentguard._support.kinds import discard, is_awaitable, kind_of
from agentguard._support.values import SCALARS
from agentguard.core.attempt import STARTED
from agentguard.core.call import ToolCall, attempt_of
from agentguard.core.layer import Handler
from agentguard.core.sync import CarriedStopIteration
from agentguard.core.tool import Tool
from agentguard.core.verdicts import note_raised
from agentguard.errors import ConfigurationError

_STREAMS = (GeneratorType, AsyncGeneratorType)
_PLAIN_VALUES = SCALARS | {dict, list, tuple}


class Body:
    """What an attempt calls: the tool's function, unless a test has swapped it."""

    __slots__ = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def body_handler(tool: Tool, body: Body, *, may_await: bool = False) -> Handler:
    """With `may_await`, a plain function may hand back an awaitable."""
    is_async = tool.is_async

    async def run(call: ToolCall) -> Any:
        attempt: Any = attempt_of(call) if call._later else call._first
        attempt.stage = STARTED
        try:
            function = body.function
            # Even an empty `**kwargs` is copied.
            value = function(*call.args, **call.kwargs) if call.kwargs else function(*call.args)
            if is_async:
                return await value
            if type(value) in _PLAIN_VALUES:
                return value
            if may_await and is_awaitable(value):
                return await value
        except BaseException as error:
            note_raised(call, attempt, error)
            if isinstance(error, StopIteration):
                raise CarriedStopIteration(error) from None
            raise
        _refuse_unguarded_work(tool, value)
        return value

    return run


def _refuse_unguarded_work(tool: Tool, value: Any) -> None:
    if is_awaitable(value):
        discard(value)
        raise ConfigurationError(
            f"'{tool.name}' is a plain function but returned an awaitable, whose work would "
            "go unguarded; define it with `async def`, or annotate it `-> Awaitable[...]`"
        )
    if isinstance(value, _STREAMS) and kind_of(inspect.unwrap(tool.function)).is_stream:
        raise ConfigurationError(
            f"'{tool.name}' is a generator behind another decorator, so its items would go "
            "unguarded; put @guard below that decorator"
        )
