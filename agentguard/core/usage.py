"""What calls consume: exact integers inside, `Usage` outside."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, Self

from agentguard.core import settings

# Token prices are fractions of a billionth of a dollar, so money is counted in trillionths.
PICOS_PER_DOLLAR = 10**12


def to_picos(name: str, dollars: Any) -> int:
    """Convert an amount of money, which must be finite and not negative."""
    if type(dollars) is float and 1e-9 <= dollars < 1000:  # Here a float's error cannot show.
        return round(dollars * PICOS_PER_DOLLAR)
    amount = settings.number(name, dollars, zero=True)
    exact = dollars if isinstance(dollars, Decimal) else Decimal(repr(amount))
    numerator, denominator = exact.as_integer_ratio()
    picos = (2 * numerator * PICOS_PER_DOLLAR + denominator) // (2 * denominator)
    return picos or int(amount > 0)  # No price rounds down to free.


def to_dollars(picos: int) -> float:
    return picos / PICOS_PER_DOLLAR


class Amounts(NamedTuple):
    """A figure for each resource that a budget can limit. `cost` is in trillionths of a dollar."""

    cost: int = 0
    tool_calls: int = 0
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Usage:
    """What has been spent. Usages add with `+`.

    Attributes:
        cost: In US dollars.
        tool_calls: Attempts of tools that ran.
        requests: Attempts of model calls that ran.
        input_tokens: Tokens sent to models, cached ones included.
        output_tokens: Tokens that models wrote.
    """

    cost: float = 0.0
    tool_calls: int = 0
    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @classmethod
    def of(cls, amounts: Amounts) -> Self:
        return cls(to_dollars(amounts.cost), *amounts[1:5])

    def __add__(self, other: "Usage") -> "Usage":
        if not isinstance(other, Usage):
            return NotImplemented
        return Usage(
            to_dollars(to_picos("cost", self.cost) + to_picos("cost", other.cost)),
            self.tool_calls + other.tool_calls,
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
        )


@dataclass(frozen=True, slots=True)
class Remaining:
    """What is left of each of a budget's limits, or None where it has none."""

    cost: float | None = None
    tool_calls: int | None = None
    requests: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None

    @classmethod
    def of(cls, limits: Iterable[tuple[int, int]], used: Amounts) -> Self:
        """`limits` has pairs of a resource's index and its limit."""
        left: dict[str, Any] = {used._fields[at]: max(0, limit - used[at]) for at, limit in limits}
        if "cost" in left:
            left["cost"] = to_dollars(left["cost"])
        return cls(**left)
