"""Lets one scenario run on every kind of function."""

import asyncio
import functools
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from agentguard import guard

PATIENCE = 30
"""Seconds after which a wait that should end by itself is taken for a hang."""


class Gate:
    """A body returns this to be held, in its kind's own way, until the gate opens."""

    def __init__(self, then="done"):
        self.then = then
        self.opened = threading.Event()
        self.arrivals = []

    def open(self):
        self.opened.set()

    def wait_for(self, count=1):
        until(lambda: len(self.arrivals) >= count)

    def hold(self):
        self.arrivals.append(None)
        assert self.opened.wait(PATIENCE)
        return outcome(self.then)

    async def hold_async(self):
        self.arrivals.append(None)
        while not self.opened.is_set():
            await asyncio.sleep(0.002)
        return outcome(self.then)


class Script:
    """A body that gives its steps in turn, and then the last one again. Errors are raised."""

    def __init__(self, *steps):
        self.steps = steps
        self.runs = []
        self._lock = threading.Lock()

        def tool(x=None):
            with self._lock:
                self.runs.append(x)
                step = steps[min(len(self.runs), len(steps)) - 1]
            return outcome(step)

        self.body = tool

    @property
    def calls(self):
        return len(self.runs)


class Kind:
    def __init__(self, name, is_async, is_stream):
        self.name, self.is_async, self.is_stream = name, is_async, is_stream

    def __str__(self):
        return self.name

    def make(self, body):
        """Return `body` as a function of this kind. A stream yields its value as its one item."""
        body = body.body if isinstance(body, Script) else body

        def function(*args, **kwargs):
            value = body(*args, **kwargs)
            return value.hold() if isinstance(value, Gate) else value

        async def coroutine(*args, **kwargs):
            value = body(*args, **kwargs)
            return await value.hold_async() if isinstance(value, Gate) else value

        def generator(*args, **kwargs):
            yield function(*args, **kwargs)

        async def async_generator(*args, **kwargs):
            yield await coroutine(*args, **kwargs)

        made = [function, coroutine, generator, async_generator][self.is_async + 2 * self.is_stream]
        return functools.wraps(body)(made)

    def guard(self, body, **options):
        """Guard `body` as this kind, and return a plain function that calls it to the end."""
        return functools.partial(call, guard(self.make(body), **options))


KINDS = [
    Kind("function", False, False),
    Kind("coroutine", True, False),
    Kind("generator", False, True),
    Kind("async_generator", True, True),
]
SINGLE_VALUE_KINDS = KINDS[:2]


def call(tool, /, *args, **kwargs):
    """Call a tool of any kind, and return its value or its last item."""
    value = tool(*args, **kwargs)
    if inspect.isgenerator(value):
        return list(value)[-1]
    if inspect.isasyncgen(value) or inspect.iscoroutine(value):
        return asyncio.run(finish(value))
    return value


async def finish(value):
    return await value if inspect.iscoroutine(value) else [item async for item in value][-1]


def outcome(step):
    if isinstance(step, BaseException):
        raise step
    return step


def attempt(function, *args, **kwargs):
    """Return the function's value, or the error that it raised."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def in_background(function, *args):
    """Start the function on a thread. Return a future of its value or its error."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(attempt, function, *args)
    pool.shutdown(wait=False)
    return future


def together(count, function):
    """Call the function on that many threads at once. Return the values and the errors."""
    barrier = threading.Barrier(count)

    def run(_):
        barrier.wait(PATIENCE)
        return attempt(function)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def until(condition):
    gives_up_at = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < gives_up_at, "the condition never came true"
        time.sleep(0.002)
