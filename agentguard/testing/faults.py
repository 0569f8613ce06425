"""Makes a tool fail, stall or answer badly, beneath its real layers."""

import contextlib
import http
import itertools
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from agentguard._support.kinds import Kind
from agentguard._support.locking import LOCK
from agentguard._support.values import NO_VALUE
from agentguard.chain import Chain
from agentguard.core import settings
from agentguard.core.call import current_call, own_time_left
from agentguard.core.runtime import RUNTIME
from agentguard.core.settings import Duration
from agentguard.core.sync import run_sync
from agentguard.core.tool import Tool
from agentguard.core.waiting import sleep
from agentguard.errors import ConfigurationError, ToolTimeoutError
from agentguard.testing.swapping import changed, find_tool

Error = BaseException | type[BaseException]


class HTTPFault(Exception):
    """An HTTP client's error, which the layers read as they would a real one.

    Args:
        status: From 400 to 599.
        retry_after: Seconds for the `Retry-After` header.
    """

    def __init__(self, status: int, retry_after: float | None = None) -> None:
        if not 400 <= settings.count("status", status) <= 599:
            raise settings.invalid("status", "from 400 to 599", status)
        super().__init__(status, retry_after)
        self.status_code = status
        self.headers = {} if retry_after is None else {"Retry-After": str(retry_after)}

    def __str__(self) -> str:
        phrases = {status.value: status.phrase for status in http.HTTPStatus}
        return f"{self.status_code} {phrases.get(self.status_code, '')}".strip()


class Fault:
    """What goes wrong in one attempt: a delay, and then an error, a response or the real tool.

    Args:
        error: An exception, or its class, to raise.
        delay: Seconds to stall for. Under a `FakeClock` they take no time, and still time out.
        response: What to return, or for a stream to yield, in place of the tool's answer.
        after: Lets the real tool act first, as when only its answer is lost. For a stream, this
            is the number of real items that come first.
    """

    @settings.checked
    def __init__(
        self,
        error: Error | None = None,
        *,
        delay: Duration = 0,
        response: Any = NO_VALUE,
        after: int = False,
    ) -> None:
        is_class = isinstance(error, type) and issubclass(error, BaseException)
        if not (error is None or is_class or isinstance(error, BaseException)):
            raise settings.invalid("a fault", "an exception, a Fault(...) or None", error)
        self.error = error
        self.delay = settings.seconds("delay", delay, zero=True)
        self.response = response
        self.after = (
            int(after) if isinstance(after, bool) else settings.count("after", after, minimum=0)
        )
        self.replaces = error is not None or response is not NO_VALUE
        if error is not None and response is not NO_VALUE:
            raise ConfigurationError("a Fault has an error or a response, not both")
        if not (self.replaces or self.delay):
            raise ConfigurationError("a Fault needs an error, a delay or a response")


class Injection:
    """Chooses each attempt's fault.

    Attributes:
        attempts: How many attempts have reached the tool.
        injected: How many of them met a fault.
    """

    def __init__(self, plan: Iterator[Fault | None]) -> None:
        self.attempts = self.injected = 0
        self._plan = plan

    def next_fault(self) -> Fault | None:
        with LOCK:
            fault = next(self._plan, None)
            self.attempts += 1
            self.injected += fault is not None
        return fault


@contextlib.contextmanager
def inject_faults(
    tool: Callable[..., Any],
    /,
    *faults: Fault | Error | None,
    rate: float | None = None,
    seed: int = 0,
) -> Iterator[Injection]:
    """Within the block, make the tool's attempts go wrong beneath all of its layers.

    Args:
        tool: A guarded function.
        faults: One for each attempt in turn, after which the tool works. None is a sound attempt.
        rate: Instead, the chance that an attempt meets a fault, drawn from those given.
        seed: The same seed gives the same sequence of draws.

    Raises:
        ConfigurationError: The tool is not guarded, or a fault or the rate is impossible.
    """
    script = [item if item is None or isinstance(item, Fault) else Fault(item) for item in faults]
    if not any(script):
        raise ConfigurationError("inject_faults needs a fault, such as ConnectionError")
    plan: Iterator[Fault | None] = iter(script)
    if rate is not None:
        chance, draw = settings.number("rate", rate, zero=True, at_most=1), random.Random(seed)
        plan = (draw.choice(script) if draw.random() < chance else None for _ in itertools.count())
    injection = Injection(plan)

    def change(chain: Chain, _: contextlib.ExitStack) -> None:
        chain.body.function = _faulty(chain.tool, chain.body.function, injection)

    with changed(find_tool(tool), change):
        yield injection


def _faulty(tool: Tool, body: Callable[..., Any], injection: Injection) -> Callable[..., Any]:
    """Return a body of the tool's kind. An attempt with no fault gets the real one untouched."""

    async def real(args: Any, kwargs: Any) -> Any:
        return await body(*args, **kwargs) if tool.is_async else body(*args, **kwargs)

    async def answer(fault: Fault, args: Any, kwargs: Any) -> Any:
        value = await real(args, kwargs) if fault.after else NO_VALUE
        await _strike(fault)
        if fault.replaces:
            return fault.response
        return await real(args, kwargs) if value is NO_VALUE else value

    def items(fault: Fault, args: Any, kwargs: Any) -> Iterator[Any]:
        with contextlib.closing(body(*args, **kwargs)) as source:
            yield from itertools.islice(source, fault.after)
            run_sync(_strike(fault))
            yield from [fault.response] if fault.replaces else source

    async def async_items(fault: Fault, args: Any, kwargs: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(body(*args, **kwargs)) as source:
            for _ in range(fault.after):
                if (item := await anext(source, NO_VALUE)) is not NO_VALUE:
                    yield item
            await _strike(fault)
            if fault.replaces:
                yield fault.response
            else:
                async for item in source:
                    yield item

    runs: dict[Kind, Callable[..., Any]] = {
        Kind.FUNCTION: lambda *given: run_sync(answer(*given)),
        Kind.COROUTINE: answer,
        Kind.GENERATOR: items,
        Kind.ASYNC_GENERATOR: async_items,
    }

    def faulty(*args: Any, **kwargs: Any) -> Any:
        fault = injection.next_fault()
        return body(*args, **kwargs) if fault is None else runs[tool.kind](fault, args, kwargs)

    return faulty


async def _strike(fault: Fault) -> None:
    call = current_call()
    if fault.delay and call is not None:
        time_left = own_time_left(call, call.attempt)
        # A timeout's own timer runs in real time, and would not notice a skipped wait.
        if (
            RUNTIME.clock.sleep is not time.sleep
            and time_left is not None
            and time_left < fault.delay
        ):
            await sleep(call, round(time_left, 2))
            to_deadline = own_time_left(call, None)
            is_deadline = to_deadline is not None and to_deadline <= 0.01
            limit = call.tool.options["deadline"] if is_deadline else call.tool.time_limit
            raise ToolTimeoutError(
                f"'{call.tool_name}' did not answer within {limit:g} s",
                tool_name=call.tool_name,
                timeout=limit,
            )
        await sleep(call, fault.delay)
    if isinstance(fault.error, BaseException):
        raise fault.error.with_traceback(None)  # It may be raised many times.
    if fault.error is not None:
        raise fault.error
