"""Turns a call of each kind of function into a `ToolCall`, and runs the one chain on it.

cloudpickle copies the wrappers here with the globals that they name, so they name only functions,
classes and modules.
"""

import functools
import types
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Protocol

from agentguard._support import collector
from agentguard._support.entries import ENTRY, NOWHERE, OPEN, current_session
from agentguard._support.kinds import Kind
from agentguard.core.attempt import Attempt
from agentguard.core.binding import Binding, as_kind
from agentguard.core.call import ToolCall, fallback_of
from agentguard.core.context import CURRENT
from agentguard.core.lost_sessions import check_session
from agentguard.core.origin import is_made_by_model
from agentguard.core.reports import observed, report_error
from agentguard.core.runtime import RUNTIME, Tally
from agentguard.core.streams import Stream, close_source
from agentguard.core.sync import CarriedStopIteration, original, run_sync, suspended
from agentguard.core.tool import Tool
from agentguard.core.tool_lists import refuse_unlisted
from agentguard.core.tracebacks import hide_chain

# Bound once: for a name that is imported, Python 3.11 makes a bound method at every use.
_current, _set_current, _reset_current = CURRENT.get, CURRENT.set, CURRENT.reset
_entry = ENTRY.get


class Chain(Protocol):
    """A tool and its layers.

    Attributes:
        handler: The outermost layer's.
        exposure: What a session could do to its calls, in the bits of `lost_sessions`.
    """

    tool: Tool
    handler: Any
    tally: Tally
    exposure: int
    has_listeners: bool
    code: Any


def driver_for(chain: Chain) -> Any:
    """Return a function of the tool's kind."""
    return _DRIVERS[chain.tool.kind](chain)


@types.coroutine
def _run(chain: Chain, call: ToolCall, args: Any, kwargs: Any) -> Generator[Any, Any, None]:
    """Run one call. As a generator it can be awaited, and also looped over, which is faster."""
    call.tool = chain.tool
    call.args = args
    call.kwargs = kwargs
    call._caller = _current()
    call._first = token = None
    call._later = ()
    entry = _entry()
    call.session = session = entry.certain
    chain.tally.calls += 1
    try:
        token = _set_current(call)
        if session is None and (entry is not NOWHERE or OPEN or RUNTIME.require_session):
            call.session = session = current_session()
            check_session(chain.tool.name, chain.exposure, RUNTIME.require_session)
        handler = chain.handler
        if session is not None and session.tool_lists and not _may_run(call, session):
            handler = refuse_unlisted
        is_observed = RUNTIME.has_audience or chain.has_listeners
        call._result = yield from observed(handler, call) if is_observed else handler(call)
        _reset_current(token)
    except BaseException as error:
        is_put_back = False
        try:
            collector.safely(functools.partial(report_error, call, error))
            if token is not None:
                collector.reset(token)
                is_put_back = True
        finally:
            if not is_put_back:  # An interrupt came as the variable was set, or just now.
                _set_current(call._caller)
        raise


def _may_run(call: ToolCall, session: Any) -> bool:
    """The program's own request to its model is no tool."""
    return session.allows(call.tool) or (
        call.tool.price.is_model_call and not is_made_by_model(call)
    )


def _drive_function(chain: Chain) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        call = ToolCall()
        try:
            for _ in _run(chain, call, args, kwargs):
                raise suspended()
            value = call._result
            call._result = None  # A copy of the context, as in a connection pool, keeps the call.
            return value
        except CarriedStopIteration as carrier:
            stop = original(carrier)
        except BaseException as error:
            hide_chain(error)
            raise
        raise stop

    return guarded


def _drive_coroutine(chain: Chain) -> Callable[..., Any]:
    async def guarded(*args: Any, **kwargs: Any) -> Any:
        call = ToolCall()
        call._caller = None  # In case an interrupt comes before the call has begun.
        try:
            await _run(chain, call, args, kwargs)
            value = call._result
            call._result = None
            return value
        except BaseException as error:
            hide_chain(error)
            raise
        finally:
            if call._caller is not None:
                _end_nested(call)

    return guarded


def _end_nested(call: ToolCall) -> None:
    """Keep a tool that schedules itself again and again from building an endless lineage."""
    call._has_ended = True
    parent = call._caller._call if isinstance(call._caller, Attempt) else call._caller
    if parent is not None and parent._has_ended:
        parent._caller = None


def _drive_stream(chain: Chain) -> Any:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        binding = Binding(current_session())
        if chain.tool.is_async:
            return binding.async_items(_async_items(chain, args, kwargs))
        return binding.items(_items(chain, args, kwargs))

    return as_kind(guarded, chain.tool.kind)


def _items(chain: Chain, args: Any, kwargs: Any) -> Generator[Any, Any, Any]:
    call = ToolCall()
    stream = Stream(_run(chain, call, args, kwargs))
    try:
        while (item := run_sync(stream.advance())) is not None:
            try:
                stream.sent((yield item.value))
            except BaseException as error:
                if collector.is_closing_us():  # Which must not wait for a worker or a store.
                    raise
                stream.thrown(error)
    finally:
        stream.drop()
    return getattr(call, "_result", None)


async def _async_items(chain: Chain, args: Any, kwargs: Any) -> AsyncGenerator[Any, Any]:
    call = ToolCall()
    stream = Stream(_run(chain, call, args, kwargs))
    while (item := await stream.advance()) is not None:
        try:
            stream.sent((yield item.value))
        except BaseException as error:
            stream.thrown(error)
    # The collector may have closed the chain first, and it cannot await the tool's own clean-up.
    if (attempt := (fallback_of(call) or call).attempt) and attempt.source:
        await close_source(attempt.source)


_DRIVERS = {
    Kind.FUNCTION: _drive_function,
    Kind.COROUTINE: _drive_coroutine,
    Kind.GENERATOR: _drive_stream,
    Kind.ASYNC_GENERATOR: _drive_stream,
}
