"""Rate limits that refuse a call, or make it wait its turn."""

import logging
import math
from typing import Any, ClassVar

from agentguard import kit
from agentguard.algorithms import buckets
from agentguard.algorithms.buckets import Buckets, Demand, Rate, Rates, demand_of
from agentguard.algorithms.machine import DAY
from agentguard.algorithms.paced import Paced
from agentguard.errors import ConfigurationError, RateLimitError
from agentguard.kit import (
    RUNTIME,
    Cell,
    Limiter,
    Per,
    Permit,
    Request,
    Requester,
    Step,
    Tool,
    settings,
)

_SHORTEST_SLEEP = 1e-6  # Anything less may be lost in a clock's rounding.


class RateLimiter(Limiter):
    """Raises `RateLimitError` when calls come faster than any of its rates.

    Each rate is a cap on any stretch of its period: what is spent comes back one period later.
    It also guards a block, as `with limiter:` or `async with limiter:`.

    Args:
        calls_per_second: A rate.
        calls_per_minute: A rate.
        calls_per_hour: A rate.
        calls_per_day: A rate.
        tokens_per_minute: A rate of a model's tokens, for a tool with `cost=LLMCost()`.
        burst: Makes the shortest period a bucket of this size that refills evenly.
        adaptive: Slow down when the service throttles, and climb back. A rate is then optional.
        max_wait: Seconds that a call may wait for its turn, rather than be refused.
        name: Finds its state by this name, also in other processes.
        store: Keeps its state here rather than in the default store.
        per: `"all"`, `"tool"`, `"session"`, `"tenant"` or `key(call)`: who shares one state.
    """

    machine: ClassVar[type[Buckets]] = Buckets
    rules: Rates

    @settings.checked
    def __init__(
        self,
        *,
        calls_per_second: float | None = None,
        calls_per_minute: float | None = None,
        calls_per_hour: float | None = None,
        calls_per_day: float | None = None,
        tokens_per_minute: float | None = None,
        burst: int | None = None,
        adaptive: bool = False,
        max_wait: settings.Duration = 0,
        name: str | None = None,
        store: Any = None,
        per: Per | None = None,
    ) -> None:
        rates: list[Rate] = []
        for bucket, keyword, count, period in (
            (buckets.PER_SECOND, "calls_per_second", calls_per_second, 1),
            (buckets.PER_MINUTE, "calls_per_minute", calls_per_minute, 60),
            (buckets.PER_HOUR, "calls_per_hour", calls_per_hour, 3600),
            (buckets.PER_DAY, "calls_per_day", calls_per_day, 86_400),
            (buckets.MODEL_TOKENS, "tokens_per_minute", tokens_per_minute, 60),
        ):
            if count is not None:
                count = settings.number(keyword, count)
                if burst is None or rates:
                    rates.append(buckets.window(bucket, count, period))
                else:
                    rates.append(
                        buckets.even(bucket, settings.count("burst", burst), count / period)
                    )
        self.adaptive = settings.flag("adaptive", adaptive)
        if self.adaptive:
            vars(self)["machine"] = Paced
        if not rates and (burst is not None or not self.adaptive):
            raise ConfigurationError("a RateLimiter needs a rate, such as calls_per_minute=")
        self.max_tokens = rates[-1][1] if tokens_per_minute is not None else None
        self.max_wait = settings.seconds("max_wait", max_wait, zero=True)
        super().__init__(tuple(rates), name, store, per)

    def requester(self, tool: Tool) -> Requester:
        if not (self.max_tokens is None or tool.price.is_model_call or tool.inherits(self)):
            raise ConfigurationError(
                f"tokens_per_minute cannot count the tokens of '{tool.name}' without cost=LLMCost()"
            )
        return super().requester(tool)

    def request(self, cell: Cell, tool: Tool) -> Request:
        return _Share(self, cell, tool, 1.0)

    def request_in_session(self, cell: Cell, tool: Tool) -> Request | None:
        if tool.price.is_model_call and self.max_tokens is not None:
            return _Share(self, cell, tool, 0.0)
        return super().request_in_session(cell, tool)


class _Share(Request):
    """Takes a call, and the tokens that a model's request may use. It gives back the rest."""

    def __init__(self, limiter: RateLimiter, cell: Cell, tool: Tool, calls: float) -> None:
        super().__init__(cell, limiter.machine.take, demand_of(calls, 0.0), tool)
        self._calls = calls
        self._machine = limiter.machine
        self._adapts = limiter.adaptive and bool(calls)
        self._max_wait = limiter.max_wait
        self._max_tokens = limiter.max_tokens if tool.price.is_model_call else None
        self.varies = self._max_tokens is not None
        self.queues = self.is_binding and limiter.max_wait > 0

    def prepare(self, permit: Permit) -> Demand:
        quote = permit.attempt.bill.quote
        if quote.unbounded and self.is_binding:
            raise ConfigurationError(quote.unbounded)
        if (tokens := quote.amounts.total_tokens) <= self._max_tokens:
            return demand_of(self._calls, tokens)
        reason = f"the request needs {tokens} tokens, and the bucket holds {self._max_tokens:g}"
        permit.objection = _error(permit, math.inf, reason)
        return demand_of(0.0, 0.0)

    def refusal(self, permit: Permit) -> RateLimitError | None:
        would_have_waited = not self.is_binding and permit.reply <= self._patience(permit)
        return None if would_have_waited else _too_soon(permit, permit.reply)

    async def wait(self, permit: Permit) -> None:
        if not self.queues:
            raise _too_soon(permit, permit.reply)
        place, now = permit.place or await self._queue(permit), RUNTIME.clock.now()
        assert permit.gives_up_at is not None
        if not place.is_first:
            if now >= permit.gives_up_at:
                raise _too_soon(permit, await self._wait_behind(permit, place) or self._max_wait)
            await place.wait(permit.gives_up_at - now)
        elif (wait := permit.reply) is not None:
            if now + wait > permit.gives_up_at:
                raise _too_soon(permit, wait)
            kit.emit("rate_limit_waiting", permit.call, logging.DEBUG, wait=wait)
            await kit.sleep(permit.call, max(wait, _SHORTEST_SLEEP))

    def release(self, permit: Permit, error: BaseException | None) -> Step | None:
        reserved = permit.argument[buckets.MODEL_TOKENS]
        unused = demand_of(0, reserved and reserved - permit.attempt.bill.used.total_tokens)
        if self._adapts and error is not None:
            verdict = kit.verdict_on(permit.call, error)
            if verdict.is_throttled or (verdict.is_unwell and verdict.retry_after):
                pause = min(verdict.retry_after or 0.0, DAY)
                return Step(self.cell, Paced.slow_down, (unused, _granted_at(permit), pause))
        return (
            Step(self.cell, Buckets.give_back, (unused, _granted_at(permit))) if reserved else None
        )

    async def _queue(self, permit: Permit) -> kit.Place:
        """Join the line, unless the call's turn would come too late."""
        patience = self._patience(permit) + buckets.SLACK
        permit.gives_up_at = RUNTIME.clock.now() + patience
        place = permit.join_line(permit.argument[buckets.MODEL_TOKENS])
        if place.ahead:
            permit.reply = None  # What it was told does not allow for those ahead.
            if (wait := await self._wait_behind(permit, place)) > patience:
                raise _too_soon(permit, wait)
        return place

    async def _wait_behind(self, permit: Permit, place: kit.Place) -> float:
        tokens = place.weight_ahead + permit.argument[buckets.MODEL_TOKENS]
        return await self.cell.ask(
            permit.call, self._machine.wait_for, demand_of((place.ahead + 1) * self._calls, tokens)
        )

    def _patience(self, permit: Permit) -> float:
        time_left = kit.time_to_wait(permit.call)
        return self._max_wait if time_left is None else min(self._max_wait, time_left)


def _granted_at(permit: Permit) -> float:
    """Return when it was granted, by the clock of its state. In memory, a receipt may be in UTC."""
    assert permit.at is not None
    clock = RUNTIME.clock
    if permit.request.cell.store.is_shared and not permit.is_local:
        return permit.at
    now = clock.now()
    return permit.at if permit.at <= now else now - (clock.wall() - permit.at)


def _too_soon(permit: Permit, wait: float) -> RateLimitError:
    wait = kit.round_up(wait)
    return _error(permit, wait, f"try again in {wait:g} s")


def _error(permit: Permit, wait: float, reason: str) -> RateLimitError:
    name = permit.call.tool_name
    message = f"'{name}' is over its rate limit; {reason}"
    return RateLimitError(message, tool_name=name, retry_after=wait)
