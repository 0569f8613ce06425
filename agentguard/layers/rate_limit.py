"""Token buckets that refuse a call, or make it wait its turn."""

import logging
import math
from collections.abc import Awaitable
from typing import Any

from agentguard._support.locking import acquire_in_turn, release, try_acquire
from agentguard.algorithms import buckets
from agentguard.algorithms.buckets import Buckets, Rates, demand_of
from agentguard.core import clock, settings
from agentguard.core.call import ToolCall
from agentguard.core.events import emit
from agentguard.core.layer import Handler
from agentguard.core.settings import Duration
from agentguard.core.tool import Tool
from agentguard.core.unfinished import run_then
from agentguard.core.waiting import LINES, Place, round_up, sleep
from agentguard.errors import ConfigurationError, RateLimitError
from agentguard.stores.base import Cell
from agentguard.stores.placement import Per, StatefulLayer

_ONE_CALL = demand_of(1.0, 0.0)
_SHORTEST_SLEEP = 1e-6  # Anything less may be lost in a clock's rounding.


class RateLimiter(StatefulLayer):
    """Raises `RateLimitError` when calls come faster than any of its rates.

    Each rate is a bucket that holds one period's count, at least 1, and refills evenly.

    Args:
        calls_per_second: A rate.
        calls_per_minute: A rate.
        calls_per_hour: A rate.
        tokens_per_minute: A rate of a model's tokens, for a tool with `cost=LLMCost()`.
        burst: The size of the shortest period's bucket. 1 spaces calls evenly.
        max_wait: Seconds that a call may wait for its turn, rather than be refused.
        name: Finds its state by this name, also in other processes.
        store: Keeps its state here rather than in the default store.
        per: `"all"`, `"tool"`, `"session"`, `"tenant"` or `key(call)`: who shares one state.
    """

    machine = Buckets
    rules: Rates

    @settings.checked
    def __init__(
        self,
        *,
        calls_per_second: float | None = None,
        calls_per_minute: float | None = None,
        calls_per_hour: float | None = None,
        tokens_per_minute: float | None = None,
        burst: int | None = None,
        max_wait: Duration = 0,
        name: str | None = None,
        store: Any = None,
        per: Per | None = None,
    ) -> None:
        rates: list[tuple[int, float, float]] = []
        for bucket, keyword, count, period in (
            (buckets.PER_SECOND, "calls_per_second", calls_per_second, 1),
            (buckets.PER_MINUTE, "calls_per_minute", calls_per_minute, 60),
            (buckets.PER_HOUR, "calls_per_hour", calls_per_hour, 3600),
            (buckets.MODEL_TOKENS, "tokens_per_minute", tokens_per_minute, 60),
        ):
            if count is not None:
                count = settings.number(keyword, count)
                size = max(count, 1) if burst is None or rates else settings.count("burst", burst)
                rates.append((bucket, float(size), count / period))
        if not rates:
            raise ConfigurationError("a RateLimiter needs a rate, such as calls_per_minute=")
        self._max_tokens = rates[-1][1] if tokens_per_minute is not None else None
        self.max_wait = settings.seconds("max_wait", max_wait, zero=True)
        super().__init__(tuple(rates), name, store, per)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        counts_tokens = self._max_tokens is not None and tool.price.is_model_call
        if self._max_tokens is not None and not counts_tokens and self not in tool.policy_layers:
            raise ConfigurationError(
                f"tokens_per_minute cannot count the tokens of '{tool.name}' without cost=LLMCost()"
            )
        placement = self.place(tool)
        rates, queues = self.rules, self.max_wait > 0

        def run(call: ToolCall) -> Awaitable[Any]:
            # In memory, and with nobody to queue behind, a token needs no coroutine of ours.
            state = placement.local
            if state is None or (queues and LINES):
                return run_in_turn(call)
            try:
                if not try_acquire():
                    acquire_in_turn()
                wait = state.take(clock.now(), rates, _ONE_CALL)
            finally:
                release()
            return run_in_turn(call) if wait > 0.0 else inner(call)

        async def run_in_turn(call: ToolCall) -> Any:
            await self._admit(call, await placement.find(call), 0)
            return await inner(call)

        async def run_model(call: ToolCall) -> Any:
            return await self._run_model(call, await placement.find(call), inner)

        return run_model if counts_tokens else run

    async def _run_model(self, call: ToolCall, cell: Cell, inner: Handler) -> Any:
        """Take the tokens that the request may use, and give back those that it did not."""
        bill = await call.tool.price.open_bill(call)
        quote = bill.quote
        if quote.unbounded and not call.tool.observing:
            raise ConfigurationError(quote.unbounded)
        reserved = quote.amounts.total_tokens
        if not await self._admit(call, cell, reserved):
            return await inner(call)

        async def settle(value: Any, error: BaseException | None) -> None:
            used = (await bill.settle(value, error)).total_tokens
            await cell.tell(call, Buckets.give_back, demand_of(0, reserved - used))

        return await run_then(call, inner, settle)

    async def _admit(self, call: ToolCall, cell: Cell, tokens: int) -> bool:
        """Take the call's share. Return False if it was refused, in a guard that only observes."""
        if self._max_tokens is not None and tokens > self._max_tokens:
            wait = math.inf
            reason = f"the request needs {tokens} tokens, and the bucket holds {self._max_tokens:g}"
        else:
            if self.max_wait:
                wait = await self._take_in_turn(call, cell, tokens)
            else:
                wait = await _try_to_take(call, cell, tokens)
            if not wait:
                return True
            wait = round_up(wait)
            reason = f"try again in {wait:g} s"
        message = f"'{call.tool_name}' is over its rate limit; {reason}"
        call.refuse(RateLimitError(message, tool_name=call.tool_name, retry_after=wait))
        return False

    async def _take_in_turn(self, call: ToolCall, cell: Cell, tokens: int) -> float:
        """Return 0 once the call's share is taken, or the wait if that would be too long."""
        time_left = call.time_to_wait
        patience = self.max_wait if time_left is None else min(self.max_wait, time_left)
        if call.tool.observing:
            wait = await _try_to_take(call, cell, tokens)
            return wait if wait > patience else 0.0
        gives_up_at = clock.now() + patience + buckets.SLACK
        with Place(cell.id, call, tokens) as place:
            if place.ahead:
                everyone = demand_of(place.ahead + 1, place.weight_ahead + tokens)
                wait = await cell.ask(call, Buckets.wait_for, everyone)
                while not place.is_first:
                    if wait > patience + buckets.SLACK or clock.now() >= gives_up_at:
                        return wait or patience
                    await place.wait(gives_up_at - clock.now())
            while wait := await _try_to_take(call, cell, tokens):
                if clock.now() + wait > gives_up_at:
                    return wait
                emit("rate_limit_waiting", call, logging.DEBUG, wait=wait)
                await sleep(call, max(wait, _SHORTEST_SLEEP))
        return 0.0


async def _try_to_take(call: ToolCall, cell: Cell, tokens: int) -> float:
    demand = demand_of(1.0, tokens)
    return await cell.ask(
        call, Buckets.take, demand, lambda wait: None if wait else (Buckets.give_back, demand)
    )
