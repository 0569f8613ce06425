"""The innermost handler: calls the tool itself, and notes how far it got."""

import inspect
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from agentguard._support.kinds import discard, is_awaitable, kind_of
from agentguard._support.values import SCALARS
from agentguard.core.call import RAISED, RAISED_WITHOUT_ACTING, STARTED, ToolCall
from agentguard.core.layer import Handler
from agentguard.core.outcomes import CarriedStopIteration, classify
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError

_STREAMS = (GeneratorType, AsyncGeneratorType)
_PLAIN_VALUES = SCALARS | {dict, list, tuple}


def body_handler(tool: Tool, *, may_await: bool = False) -> Handler:
    """With `may_await`, a plain function may hand back an awaitable."""
    is_async = tool.is_async

    async def run(call: ToolCall) -> Any:
        attempt = call.retry
        call.stage = STARTED
        try:
            # Even an empty `**kwargs` is copied.
            value = tool.body(*call.args, **call.kwargs) if call.kwargs else tool.body(*call.args)
            if is_async:
                return await value
            if type(value) in _PLAIN_VALUES:
                return value
            if may_await and is_awaitable(value):
                return await value
        except BaseException as error:
            if call.retry == attempt:  # An abandoned thread must not speak for a later attempt.
                note_raised(call, error)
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


def note_raised(call: ToolCall, error: BaseException) -> None:
    call.stage = RAISED
    if call.tool.at_most_once and not classify(error, call).effect:
        call.stage = RAISED_WITHOUT_ACTING
