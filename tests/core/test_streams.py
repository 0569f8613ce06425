"""W4: a stream holds its permits until it ends or is closed."""

import asyncio
import gc
import subprocess
import sys
import threading
import time

import pytest

from agentguard import (
    Budget,
    CircuitBreaker,
    CircuitState,
    ConcurrencyLimiter,
    Cost,
    ToolTimeoutError,
    ValidationError,
    current_call,
    guard,
)
from tests.support.kinds import Gate, outcome, until


class Reader:
    """Steps a sync or an async stream from a plain test."""

    def __init__(self, runner, is_async):
        self.runner, self.is_async = runner, is_async
        self.closed = []

    def tool(self, *attempts, **options):
        """Guard a stream whose attempts each yield, or raise, their steps."""
        attempts = list(attempts)

        def stream():
            try:
                for step in attempts.pop(0):
                    yield step.hold() if isinstance(step, Gate) else outcome(step)
            finally:
                self.closed.append(current_call().tool_name)

        async def async_stream():
            try:
                for step in attempts.pop(0):
                    yield await step.hold_async() if isinstance(step, Gate) else outcome(step)
            finally:
                await asyncio.sleep(0)
                self.closed.append(current_call().tool_name)

        return guard(async_stream if self.is_async else stream, name="feed", **options)

    def do(self, stream, verb, *args):
        if not self.is_async:
            return getattr(stream, verb)(*args)

        async def step():
            return await getattr(stream, "a" + verb)(*args)

        return self.runner.run(step())

    def next(self, stream):
        return self.do(stream, "send", None)

    def rest(self, stream):
        items = []
        try:
            while True:
                items.append(self.next(stream))
        except (StopIteration, StopAsyncIteration):
            return items


@pytest.fixture(params=[False, True], ids=["generator", "async_generator"])
def reader(request):
    with asyncio.Runner() as runner:
        yield Reader(runner, request.param)


@pytest.mark.parametrize("timeout", [None, 20])
@pytest.mark.parametrize("ending", ["exhausted", "closed", "dropped"])
def test_holds_its_slot_until_it_ends(reader, ending, timeout):
    limiter = ConcurrencyLimiter(1)
    stream = reader.tool([1, 2], concurrency_limit=limiter, timeout=timeout)()
    assert limiter.running == 0
    assert reader.next(stream) == 1
    assert (limiter.running, current_call()) == (1, None)
    if ending == "exhausted":
        assert reader.rest(stream) == [2]
    elif ending == "closed":
        reader.do(stream, "close")
    else:
        del stream
        gc.collect()
        until(lambda: reader.runner.run(asyncio.sleep(0)) or not limiter.running)
    assert (limiter.running, reader.closed) == (0, ["feed"])


def test_is_retried_before_its_first_item_only(reader, clock):
    breaker = CircuitBreaker(failure_threshold=2)
    attempts = [ConnectionError()], [1, ConnectionError("mid-stream")], [9]
    stream = reader.tool(*attempts, max_retries=5, circuit_breaker=breaker)()
    assert reader.next(stream) == 1
    with pytest.raises(ConnectionError, match="mid-stream"):
        reader.next(stream)
    assert breaker.state is CircuitState.OPEN


def test_timeout_bounds_the_wait_for_each_item(reader):
    gate = Gate()
    stream = reader.tool([gate], timeout=0.05)()
    with pytest.raises(ToolTimeoutError):
        reader.next(stream)
    gate.open()
    until(lambda: reader.closed)


def test_the_consumers_time_does_not_count_against_the_timeout(reader, clock):
    stream = reader.tool([1, 2, 3], timeout=20)()
    reader.next(stream)
    clock.advance(60)
    assert reader.rest(stream) == [2, 3]


def test_the_deadline_spans_the_stream_but_lets_it_close(reader, clock):
    breaker = CircuitBreaker(failure_threshold=1)
    tool = reader.tool([1, 2], [1, 2], deadline=20, circuit_breaker=breaker)
    late, closed = tool(), tool()
    reader.next(late), reader.next(closed)
    clock.advance(21)
    with pytest.raises(ToolTimeoutError, match="deadline of 20 s"):
        reader.next(late)
    reader.do(closed, "close")
    assert (len(reader.closed), breaker.state) == (2, CircuitState.CLOSED)


async def test_no_timer_cancels_a_slow_consumer():
    @guard(timeout=0.01)
    async def feed():
        yield 1
        yield 2

    items = []
    async for item in feed():
        await asyncio.sleep(0.03)
        items.append(item)
    assert items == [1, 2]


def test_each_item_is_checked_and_a_rejection_closes_the_source(reader):
    stream = reader.tool([1, -1, 2], output_validators=[lambda call, item: item > 0])()
    assert reader.next(stream) == 1
    with pytest.raises(ValidationError):
        reader.next(stream)
    assert reader.closed == ["feed"]


def test_what_the_consumer_throws_in_is_no_failure_of_the_tool(reader):
    breaker = CircuitBreaker(failure_threshold=1)
    stream = reader.tool([1, 2], circuit_breaker=breaker)()
    reader.next(stream)
    with pytest.raises(KeyError):
        reader.do(stream, "throw", KeyError())
    assert breaker.state is CircuitState.CLOSED


def test_a_finished_stream_settles_on_its_last_item_and_a_closed_one_keeps_the_estimate(reader):
    budget = Budget(max_cost=10)
    tool = reader.tool([1, 2], [1, 2], budget=budget, cost=Cost(5, actual=lambda last: last))
    reader.rest(tool())
    assert budget.usage.cost == 2
    stream = tool()
    reader.next(stream)
    reader.do(stream, "close")
    assert budget.usage.cost == 7


@pytest.mark.parametrize("timeout", [None, 20])
def test_sent_values_and_the_return_value_pass_through(timeout):
    @guard(timeout=timeout)
    def doubler():
        return 2 * (yield "ready")

    stream = doubler()
    assert next(stream) == "ready"
    with pytest.raises(StopIteration) as end:
        stream.send(21)
    assert end.value.value == 42


def test_a_generator_under_a_timeout_stays_on_one_thread():
    @guard(timeout=20)
    def threads():
        while True:
            yield threading.get_ident()

    first, second = threads(), threads()
    seen = [(next(first), next(second), guard(time.time, timeout=20)())[:2] for _ in range(5)]
    assert len(set(seen)) == 1


async def test_cancelling_the_consumer_releases_the_stream():
    limiter, gate = ConcurrencyLimiter(1), Gate()

    @guard(concurrency_limit=limiter, timeout=20)
    async def feed():
        yield await gate.hold_async()

    task = asyncio.ensure_future(anext(feed()))
    while not gate.arrivals:
        await asyncio.sleep(0)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert limiter.running == 0


def test_an_open_stream_does_not_keep_the_process_from_exiting():
    program = """
import agentguard
stream = agentguard.guard(lambda: (yield from range(9)), timeout=1000)()
next(stream)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
