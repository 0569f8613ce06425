"""What a tool's attempts cost. Budgets and token limiters both read it."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from agentguard._support.values import NO_VALUE
from agentguard.core import settings
from agentguard.core.attempt import Attempt
from agentguard.core.call import ToolCall
from agentguard.core.callbacks import consult
from agentguard.core.layer import Layer
from agentguard.core.lost_sessions import LIMITS_COST, LIMITS_MODEL_CALLS, LIMITS_TOOL_CALLS
from agentguard.core.usage import Amounts, to_picos
from agentguard.errors import ConfigurationError


class Quote(NamedTuple):
    """What to reserve for an attempt."""

    amounts: Amounts
    unbounded: str = ""
    """If the attempt's output has no cap: the advice to give when a limit depends on one."""
    terms: Any = None
    """Whatever the price needs in order to settle."""
    shrink: Callable[[int, int], "Quote | None"] | None = None
    """`shrink(resource, room)` returns a quote for less work that needs at most `room`, if any."""


class Price:
    """A fixed price, and the base of prices that vary from call to call."""

    is_model_call = False
    """Model calls count as requests rather than tool calls, and are never a loop."""

    layer: Layer | None = None
    """Runs inside the attempt, for a price that must follow what the tool returns."""

    callbacks: tuple[Callable[..., Any], ...] = ()

    may_give_back = True
    """Whether an attempt can come to less than its quote, so that others may wait for the rest."""

    def __init__(self, dollars: float | Decimal = 0) -> None:
        self.fixed: Quote | None = Quote(Amounts(to_picos("cost", dollars), tool_calls=1))

    @property
    def is_free(self) -> bool:
        return self.fixed is not None and not self.fixed.amounts.cost

    @property
    def exposure(self) -> int:
        """Which limits of a session apply to a call at this price."""
        count = LIMITS_MODEL_CALLS if self.is_model_call else LIMITS_TOOL_CALLS
        return count if self.is_free else count | LIMITS_COST

    async def quote(self, call: ToolCall) -> Quote:
        """Return what to reserve for an attempt."""
        assert self.fixed is not None
        return self.fixed

    async def actual_use(
        self, call: ToolCall, quote: Quote, value: Any, error: BaseException | None
    ) -> Amounts | None:
        """Return what an attempt that ran really used, or None if that is unknown.

        `value` is `NO_VALUE` if the tool gave none. A rejected result comes with its error.
        """
        return None

    def covers(self, fallback: Callable[..., Any]) -> bool:
        """Whether this price applies to the tool's fallback too."""
        return False

    def take_over_retries(
        self, function: Callable[..., Any]
    ) -> tuple[Callable[..., Any], Callable[[BaseException], bool] | None]:
        """Return the function without any retries of its own, which no budget would see.

        If it had some, the second item says after a failure whether it would have had one left.
        """
        return function, None


class Bill:
    """One attempt's reservation and what it came to, each worked out once for all layers."""

    def __init__(self, quote: Quote) -> None:
        self.quote = quote
        self.used = quote.amounts
        self.charges: list[Any] = []
        """Its permits for ledgers, until each is settled."""

    async def settle(
        self, call: ToolCall, attempt: Attempt, value: Any, error: BaseException | None
    ) -> None:
        """Set `used`: nothing if the attempt never ran. If the price raises, the quote stands."""
        if not attempt.started:
            self.used = Amounts()
            return
        if error is not None or call.tool.is_stream:
            value = attempt.answer
        self.used = await call.tool.price.actual_use(call, self.quote, value, error) or self.used


class Cost(Price):
    """A price that depends on the call.

    Args:
        estimate: Dollars to reserve before each attempt, or `f(call)` that returns them. Make it
            an upper bound: a budget can only hold back what was reserved.
        actual: `f(value)` that returns what the attempt really cost. For a stream that ran to its
            end, `value` is the last item. Without it, or if the tool raises, the estimate stands.
    """

    @settings.checked
    def __init__(
        self,
        estimate: float | Decimal | Callable[[ToolCall], Any],
        actual: Callable[[Any], Any] | None = None,
    ) -> None:
        self.estimate = estimate
        self.actual = None if actual is None else settings.callback("actual", actual)
        if callable(estimate):
            settings.callback("estimate", estimate)
        else:
            self._picos = to_picos("estimate", estimate)
        self.fixed = None
        self.may_give_back = actual is not None
        self.callbacks = tuple(item for item in (estimate, actual) if callable(item))

    async def quote(self, call: ToolCall) -> Quote:
        if callable(self.estimate):
            picos = await _ask(call, "estimate", self.estimate, call)
        else:
            picos = self._picos
        # A price that is not known yet is not free: it must not get past a spent budget.
        return Quote(Amounts(picos or int(self.actual is not None), tool_calls=1))

    async def actual_use(
        self, call: ToolCall, quote: Quote, value: Any, error: BaseException | None
    ) -> Amounts | None:
        if self.actual is None or value is NO_VALUE:
            return None
        try:
            return Amounts(await _ask(call, "actual", self.actual, value), tool_calls=1)
        except ConfigurationError:
            if error is None:
                raise
            return None  # A rejected result may well be unreadable, and has its own error.


async def _ask(call: ToolCall, name: str, function: Callable[..., Any], argument: Any) -> int:
    dollars = await consult(call, f"Cost({name}=)", function, argument)
    return to_picos(f"the {name} cost of '{call.tool_name}'", dollars)


FREE = Price()
