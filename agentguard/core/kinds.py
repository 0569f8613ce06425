"""Tells the four kinds of function apart, whatever the callable is dressed as."""

import enum
import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

_AWAITABLE_HINT = re.compile(r"(?:<class ')?(?:[\w.]+\.)?(?:Awaitable|Coroutine)\b")
_RUNS_A_LOOP = frozenset({"run", "run_until_complete", "run_coroutine_threadsafe"})


class Kind(enum.Enum):
    FUNCTION = "function"
    COROUTINE = "coroutine function"
    GENERATOR = "generator"
    ASYNC_GENERATOR = "async generator"

    @property
    def is_async(self) -> bool:
        return self in (Kind.COROUTINE, Kind.ASYNC_GENERATOR)

    @property
    def is_stream(self) -> bool:
        return self in (Kind.GENERATOR, Kind.ASYNC_GENERATOR)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, also if a hint names something that is not defined yet."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def underlying(function: Callable[..., Any]) -> Any:
    """Return the function behind a partial, a bound method or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.ismethod(function):
        return function.__func__
    if inspect.isroutine(function) or inspect.iscoroutinefunction(function):
        return function
    return function if isinstance(function, type) else type(function).__call__


def kind_of(function: Callable[..., Any]) -> Kind:
    target = underlying(function)
    if inspect.isasyncgenfunction(target):
        return Kind.ASYNC_GENERATOR
    if inspect.isgeneratorfunction(target):
        return Kind.GENERATOR
    if inspect.iscoroutinefunction(target) or _hands_back_an_awaitable(target):
        return Kind.COROUTINE
    return Kind.FUNCTION


def is_awaitable(value: Any) -> bool:
    return hasattr(value, "__await__") and inspect.isawaitable(value)  # The first is far faster.


def discard(awaitable: Any) -> None:
    """Drop an awaitable that will not be awaited, without Python's warning about it."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()


def _hands_back_an_awaitable(function: Any) -> bool:
    """Whether a plain function is async in disguise, as the OpenAI SDK's async `create` is."""
    if not inspect.isfunction(function):
        return False
    if _AWAITABLE_HINT.match(str(signature_of(function).return_annotation)):
        return True
    wraps_a_coroutine = inspect.iscoroutinefunction(inspect.unwrap(function))
    return wraps_a_coroutine and _RUNS_A_LOOP.isdisjoint(function.__code__.co_names)
