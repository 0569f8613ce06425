"""Lets one `async def` serve a framework's sync and async hooks."""

import inspect
from collections.abc import Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def finish(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine that was given only sync callables, and so never suspends."""
    try:
        work.send(None)
    except StopIteration as done:
        result: _Result = done.value
        return result
    work.close()
    raise RuntimeError("an async tool cannot run in a sync agent; use the framework's async API")
