"""Charges a framework's model requests to the enclosing session."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, NamedTuple, TypeVar

from agentguard import (
    Budget,
    ConfigurationError,
    Handler,
    LLMCost,
    ModelRequest,
    TokenUsage,
    Tool,
    ToolCall,
    current_session,
    guard,
)
from agentguard.integrations._bridge import awaited, finish

DEFAULT_OUTPUT_CAP = 4096
_SENT = "_agentguard_was_sent"

UsageReader = Callable[[Any], TokenUsage | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Reply(NamedTuple):
    """`LLMCost` settles by `usage`. If that is None, the reservation stands."""

    value: Any
    usage: TokenUsage | None


def tokens(sent: int, written: int, cache_read: int, cache_write: int) -> TokenUsage | None:
    """The frameworks report zeros when the provider reported nothing, which is not free."""
    if not (sent or written):
        return None
    return TokenUsage(max(sent, cache_read + cache_write), written, cache_read, cache_write)


def session_budgets() -> list[Budget]:
    session = current_session()
    return session.budgets_in_force if session else []


def is_spending_limited() -> bool:
    return any(budget.caps_output for budget in session_budgets())


class ModelMeter:
    def __init__(self, cost: LLMCost | None, output_cap: int = DEFAULT_OUTPUT_CAP) -> None:
        if not isinstance(cost, LLMCost | None):
            raise ConfigurationError(
                f"model_cost must be an LLMCost(...), not a {type(cost).__name__}"
            )
        if type(output_cap) is not int or output_cap < 1:
            raise ConfigurationError("max_output_tokens must be a whole number, at least 1")
        self._costs = cost or LLMCost(), LLMCost(prices={"*": 0})
        self._output_cap = output_cap
        self._guarded: dict[object, list[Callable[..., Any]]] = {}
        self._unpriced: set[str] = set()

    def cap(self, own: int | None) -> int | None:
        """Return the output cap to send. A limit on spending can hold only if there is one."""
        return own or (self._output_cap if is_spending_limited() else None)

    async def priced(
        self, function: Callable[..., Any], model: str, start: Callable[[Any], Any]
    ) -> Any:
        """Return `start(function)`, with the function guarded as a model call."""
        if function not in self._guarded:
            self._guarded[function] = [
                guard(function, name="model", cost=cost, layers=[_NoteSent()])
                for cost in self._costs
            ]
        at_its_price, for_free = self._guarded[function]
        # Where no limit depends on it, a model with no known price still has its tokens counted.
        needs_price = any(budget.caps_cost for budget in session_budgets())
        if needs_price or model not in self._unpriced:
            try:
                return await awaited(start(at_its_price))
            except ConfigurationError as error:
                if needs_price or _SENT in vars(error):
                    raise
        value = await awaited(start(for_free))
        self._unpriced.add(model)
        return value

    async def call(
        self,
        request: ModelRequest,
        send: Callable[[], Any],
        usage_of: UsageReader,
        *,
        is_async: bool = True,
    ) -> Any:
        """Return `send()`, with the request's price reserved before it and settled after it."""
        reply = await self.priced(
            _send_async if is_async else _send,
            request.model,
            lambda metered: metered(request, send, usage_of),
        )
        return reply.value

    async def stream(
        self, request: ModelRequest, events: AsyncGenerator[Any, None], usage_of: UsageReader
    ) -> AsyncGenerator[Any, None]:
        """Pass on the events, which must not have started. The last usage among them settles."""

        async def start(metered: Callable[..., Any]) -> tuple[Any, _Reply | None]:
            replies = metered(request, events, usage_of)
            return replies, await anext(replies, None)

        replies, reply = await self.priced(_relay, request.model, start)
        async with contextlib.aclosing(replies):
            while reply is not None:
                yield reply.value
                reply = await anext(replies, None)


class _NoteSent:
    """Tells an error that came after the price was found from the lack of a price."""

    per_attempt = True

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            try:
                return await inner(call)
            except ConfigurationError as error:
                vars(error)[_SENT] = True
                raise

        return run


def _model_call(function: _Function) -> _Function:
    """Tell `LLMCost` that the first argument describes the request."""
    vars(function)["model_request"] = lambda call: call.args[0]
    return function


@_model_call
async def _send_async(_: ModelRequest, send: Callable[[], Any], usage_of: UsageReader) -> _Reply:
    value = await awaited(send())
    return _Reply(value, usage_of(value))


@_model_call
def _send(request: ModelRequest, send: Callable[[], Any], usage_of: UsageReader) -> _Reply:
    return finish(_send_async(request, send, usage_of))


@_model_call
async def _relay(
    _: ModelRequest, events: AsyncGenerator[Any, None], usage_of: UsageReader
) -> AsyncIterator[_Reply]:
    async with contextlib.aclosing(events):
        async for event in events:
            yield _Reply(event, usage_of(event))
