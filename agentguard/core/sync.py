"""Lets code that is written once, as async, serve sync callers with no event loop."""

from collections.abc import Awaitable
from types import GeneratorType
from typing import TypeVar

from agentguard.errors import ConfigurationError

_Result = TypeVar("_Result")


def run_sync(awaitable: Awaitable[_Result]) -> _Result:
    """Run an awaitable that never suspends."""
    steps = awaitable if isinstance(awaitable, GeneratorType) else awaitable.__await__()
    try:
        steps.send(None)
        while True:
            steps.throw(suspended())
    except StopIteration as done:
        result: _Result = done.value
        return result


def suspended() -> ConfigurationError:
    return ConfigurationError(
        "a layer awaited something that needs an event loop, but the tool is not async; "
        "use agentguard.sleep(), or check tool.is_async first"
    )


class CarriedStopIteration(Exception):
    """Carries a tool's `StopIteration`, which would become a `RuntimeError` in a coroutine."""

    def __init__(self, error: StopIteration) -> None:
        self.error = error


def original(error: BaseException) -> BaseException:
    """Return the error as the tool raised it."""
    return error.error if isinstance(error, CarriedStopIteration) else error
