"""Charges a framework's model requests to the enclosing session."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from agentguard._support.kinds import is_awaitable
from agentguard.core.sync import run_sync
from agentguard.errors import ConfigurationError
from agentguard.guard import guard
from agentguard.sessions import current_session
from agentguard.spend import LLMCost, ModelRequest, TokenUsage, figures
from agentguard.spend.cost import affordable_cap
from agentguard.spend.responses import usage_of as usage_in

CapSetter = Callable[[int], Any]
UsageReader = Callable[[Any], TokenUsage | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Reply(NamedTuple):
    """`LLMCost` settles by `usage`. If that is None, the reservation stands."""

    value: Any
    usage: TokenUsage | None


class ModelMeter:
    """Reserves and settles the requests that a framework makes, for an adapter.

    Args:
        cost: The user's prices, if they gave any.
        output_cap: For a request that has none, under a limit on spending.
    """

    DEFAULT_OUTPUT_CAP = figures.DEFAULT_OUTPUT_CAP

    def __init__(self, cost: LLMCost | None, output_cap: int = DEFAULT_OUTPUT_CAP) -> None:
        if not isinstance(cost, LLMCost | None):
            raise ConfigurationError(
                f"model_cost must be an LLMCost(...), not a {type(cost).__name__}"
            )
        if type(output_cap) not in (int, figures.DefaultCap) or output_cap < 1:
            raise ConfigurationError("max_output_tokens must be a whole number, at least 1")
        self._cost = (cost or LLMCost())._if_known()
        self._output_cap = int(output_cap)
        self._may_lower_cap = output_cap is self.DEFAULT_OUTPUT_CAP
        self._guarded: dict[object, Callable[..., Any]] = {}

    @staticmethod
    def tokens(
        sent: int,
        written: int,
        cache_read: int,
        cache_write: int,
        *,
        cache_write_1h: int = 0,
        original: Any = None,
    ) -> TokenUsage | None:
        """The frameworks report zeros when the provider reported nothing, which is not free.

        `original` is what the framework kept of the provider's response, which may say more.
        """
        itemised = None if original is None else usage_in(original)
        if itemised and itemised.input_tokens >= sent and itemised.output_tokens >= written:
            return itemised
        if not (sent or written):
            return None
        counts = TokenUsage(max(sent, cache_read + cache_write), written, cache_read, cache_write)
        return figures.Consumption(counts, (("cache_write_1h_tokens", cache_write_1h),)).as_usage()

    @staticmethod
    def is_spending_limited() -> bool:
        session = current_session()
        return session is not None and any(each.caps_output for each in session.budgets_in_force)

    def cap(self, own: int | None) -> int | None:
        """Return the output cap to send. A limit on spending can hold only if there is one."""
        return own or (self._output_cap if self.is_spending_limited() else None)

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, guarded as a model call."""
        if function not in self._guarded:
            self._guarded[function] = guard(function, name="model", cost=self._cost)
        return self._guarded[function]

    async def call(
        self,
        request: ModelRequest,
        send: Callable[[], Any],
        usage_of: UsageReader,
        *,
        is_async: bool = True,
        set_cap: CapSetter | None = None,
    ) -> Any:
        """Return `send()`, with the request's price reserved before it and settled after it.

        Give `set_cap` if the user set no output cap. It is told the one to send, which may be lower
        than the request's, just before `send` is called.
        """
        metered = self.guarded(_send_async if is_async else _send)
        reply = metered(*self._adjustable(request, set_cap), send, usage_of)
        return (await reply if is_async else reply).value

    async def stream(
        self,
        request: ModelRequest,
        events: AsyncGenerator[Any, None],
        usage_of: UsageReader,
        *,
        set_cap: CapSetter | None = None,
    ) -> AsyncGenerator[Any, None]:
        """Pass on the events, which must not have started. The last usage among them settles."""
        replies = self.guarded(_relay)(*self._adjustable(request, set_cap), events, usage_of)
        async with contextlib.aclosing(replies):
            async for reply in replies:
                yield reply.value

    def _adjustable(
        self, request: ModelRequest, set_cap: CapSetter | None
    ) -> tuple[ModelRequest, Callable[[], Any]]:
        if set_cap is None or (cap := request.max_output_tokens) is None:
            return request, lambda: None
        return replace(request, _may_lower_cap=self._may_lower_cap), lambda: set_cap(
            affordable_cap(cap)
        )


def _model_call(function: _Function) -> _Function:
    """Tell `LLMCost` that the first argument describes the request."""
    vars(function)["model_request"] = lambda call: call.args[0]
    return function


@_model_call
async def _send_async(
    _: ModelRequest, prepare: Callable[[], Any], send: Callable[[], Any], usage_of: UsageReader
) -> _Reply:
    prepare()
    if is_awaitable(value := send()):
        value = await value
    return _Reply(value, usage_of(value))


@_model_call
def _send(request: ModelRequest, *rest: Any) -> _Reply:
    return run_sync(_send_async(request, *rest))


@_model_call
async def _relay(
    _: ModelRequest,
    prepare: Callable[[], Any],
    events: AsyncGenerator[Any, None],
    usage_of: UsageReader,
) -> AsyncIterator[_Reply]:
    prepare()
    async with contextlib.aclosing(events):
        async for event in events:
            yield _Reply(event, usage_of(event))
