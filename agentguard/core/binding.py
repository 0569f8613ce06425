"""Makes a function or a stream run in a given session, wherever it is later called or read."""

import contextlib
import contextvars
import functools
import inspect
import sys
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from typing import Any

from agentguard._support import collector
from agentguard._support.entries import ENTRY, Entry, current_entry
from agentguard._support.kinds import Kind, kind_of
from agentguard.core import settings
from agentguard.core.context import CURRENT
from agentguard.core.tracebacks import hide_chain


class Binding:
    """A session, and the guarded call that work in it is made from.

    With no session, a stream takes the one that is current at its first item. With no caller, the
    work is made from whichever call runs it.
    """

    def __init__(self, session: Any, caller: Any = None) -> None:
        self._session = session
        self._caller = caller

    def bind(self, target: Any) -> Any:
        """Return the function, generator or coroutine, wrapped to run in the session."""
        if inspect.iscoroutine(target):
            return self._await(lambda: target)
        if inspect.isgenerator(target) or inspect.isasyncgen(target):
            return self._bind_result(target)
        if not callable(target):
            raise settings.invalid("what is bound", "a function or a generator", target)

        async def bound_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await self._await(lambda: target(*args, **kwargs))

        def bound(*args: Any, **kwargs: Any) -> Any:
            with self.inside():
                return self._bind_result(target(*args, **kwargs))

        kind = kind_of(target)
        wrapper = bound_coroutine if kind is Kind.COROUTINE else bound
        return functools.wraps(target)(as_kind(wrapper, kind))

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        entry = Entry(self._session, self._session.reach if self._session else 0)
        entry.announce()
        tokens: list[Any] = [ENTRY.set(entry)]
        if self._caller is not None:
            tokens.append(CURRENT.set(self._caller))
        try:
            yield
        finally:
            entry.withdraw()
            for token in tokens:
                collector.reset(token)

    def items(self, source: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Pass on a generator's items. It runs in a context of its own, whoever reads it."""
        context, entry = self._own_context()
        resume: Any = source.send
        message: Any = None
        while True:
            try:
                entry.announce()
                item = context.run(resume, message)
            except StopIteration as end:
                return end.value
            except BaseException as error:
                hide_chain(error)
                raise
            finally:
                entry.withdraw()
                message = None
            try:
                resume, message = source.send, (yield item)
            except GeneratorExit:
                context.run(source.close)
                raise
            except BaseException as error:
                resume, message = source.throw, error

    async def async_items(self, source: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        """Like `items`."""
        context, entry = self._own_context()
        step = first_step(source)
        while True:
            try:
                entry.announce()
                item = await _in_context(context, step)
            except StopAsyncIteration:
                return
            except BaseException as error:
                hide_chain(error)
                raise
            finally:
                entry.withdraw()
                del step
            try:
                step = source.asend((yield item))
            except GeneratorExit:
                await _in_context(context, source.aclose())
                raise
            except BaseException as error:
                step = source.athrow(error)

    def _bind_result(self, value: Any) -> Any:
        if inspect.isgenerator(value):
            return self.items(value)
        return self.async_items(value) if inspect.isasyncgen(value) else value

    async def _await(self, start: Callable[[], Awaitable[Any]]) -> Any:
        with self.inside():
            return self._bind_result(await start())

    def _own_context(self) -> tuple[contextvars.Context, Entry]:
        session = self._session or current_entry().session
        context, entry = contextvars.copy_context(), Entry(session, session.reach if session else 0)
        if session is not None:
            context.run(ENTRY.set, entry)
        if self._caller is not None:
            context.run(CURRENT.set, self._caller)
        return context, entry


def as_kind(function: Any, kind: Kind) -> Any:
    """Mark a function that returns a stream as a generator function, for `inspect`.

    A real one runs none of its code until the first item, too late to see where it was called.
    """
    if not kind.is_stream:
        return function
    flag = inspect.CO_ASYNC_GENERATOR if kind.is_async else inspect.CO_GENERATOR
    code = function.__code__.replace(co_flags=function.__code__.co_flags | flag)
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def first_step(generator: AsyncGenerator[Any, Any]) -> Awaitable[Any]:
    """Start an async generator unseen by the loop, which would race its owner to close it."""
    hooks = sys.get_asyncgen_hooks()
    try:
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)


@types.coroutine
def _in_context(context: contextvars.Context, awaitable: Any) -> Generator[Any, Any, Any]:
    resume, message = awaitable.send, None
    while True:
        try:
            signal = context.run(resume, message)
        except StopIteration as done:
            return done.value
        try:
            resume, message = awaitable.send, (yield signal)
        except BaseException as error:
            resume, message = awaitable.throw, error
