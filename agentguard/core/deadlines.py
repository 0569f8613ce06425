"""How long a call may still wait, by its own deadline and the limits of the calls around it."""

import contextlib
from collections.abc import Iterator

from agentguard._support.locking import LOCK
from agentguard.core.call import ToolCall, callers_of, own_time_left
from agentguard.core.stopwatch import Stopwatch, least
from agentguard.errors import ToolTimeoutError


def stopwatch_of(call: ToolCall) -> Stopwatch:
    if call._stopwatch is None:
        call._stopwatch = Stopwatch()
    return call._stopwatch


def time_to_wait(call: ToolCall) -> float | None:
    """Like `call.time_left`, but between attempts, where its own `timeout` does not apply."""
    left = own_time_left(call, None)
    for caller, attempt in callers_of(call) if call._caller is not None else ():
        left = least(left, own_time_left(caller, attempt))
    return left


def out_of_time(call: ToolCall, waiting_for: str) -> ToolTimeoutError:
    """Return the error for a call whose time ran out before its body could run."""
    lineage = [(call, None), *callers_of(call)]
    late = next((each for each, attempt in lineage if own_time_left(each, attempt) == 0), call)
    is_deadline = own_time_left(late, None) == 0
    return ToolTimeoutError(
        f"'{call.tool_name}' ran out of time while waiting for {waiting_for}",
        tool_name=call.tool_name,
        timeout=late.tool.options["deadline"] if is_deadline else late.tool.time_limit,
        started=False,
    )


@contextlib.contextmanager
def clocks_stopped(call: ToolCall) -> Iterator[None]:
    """Stop every timeout and deadline around this call, while a person decides."""
    stopwatches = [each._stopwatch for each in call.outwards() if each._stopwatch]
    with LOCK:
        for stopwatch in stopwatches:
            stopwatch.pause()
    try:
        yield
    finally:
        with LOCK:
            for stopwatch in stopwatches:
                stopwatch.resume()
