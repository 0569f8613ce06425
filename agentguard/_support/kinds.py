"""Tells the four kinds of function apart, whatever the callable is dressed as."""

import contextlib
import dis
import enum
import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

_AWAITABLE_HINT = re.compile(r"(?:<class ')?(?:[\w.]+\.)?(?:Awaitable|Coroutine)\b")
_ARGUMENT_STEPS = ("LOAD_FAST", "PUSH_NULL", "BUILD_MAP", "DICT_MERGE")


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
    if inspect.iscoroutinefunction(target):
        return Kind.COROUTINE
    if not inspect.isfunction(target):
        return Kind.FUNCTION
    if _AWAITABLE_HINT.match(str(signature_of(target).return_annotation)):
        return Kind.COROUTINE
    # The OpenAI SDK's async `create`, for one, is a plain decorator around a coroutine function.
    wrapped = getattr(target, "__wrapped__", None)
    return kind_of(wrapped) if wrapped and _passes_through(target, wrapped) else Kind.FUNCTION


def is_awaitable(value: Any) -> bool:
    return hasattr(value, "__await__") and inspect.isawaitable(value)  # The first is far faster.


def discard(awaitable: Any) -> None:
    """Drop an awaitable that will not be awaited, without Python's warning about it."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()


def _passes_through(wrapper: Any, wrapped: Any) -> bool:
    """Whether the wrapper says `return wrapped(*args, **kwargs)`.

    One that does anything else with the call, such as run it to its end, is a plain function.
    """
    code = wrapper.__code__
    visible = {name: wrapper.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, wrapper.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            visible[name] = cell.cell_contents
    names = {name for name, value in visible.items() if value is wrapped}
    if not names:
        return False
    steps = [
        "WRAPPED"
        if step.opname in ("LOAD_DEREF", "LOAD_GLOBAL") and step.argval in names
        else step.opname
        for step in dis.get_instructions(wrapper)
        if not step.opname.startswith(_ARGUMENT_STEPS)
    ]
    return "WRAPPED CALL_FUNCTION_EX RETURN_VALUE" in " ".join(steps)
