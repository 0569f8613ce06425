"""The budget's part of the wire format. Amounts too large for Lua go as lists of digits."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from agentguard.algorithms.ledger import UNLIMITED, Allowance, Entries, Ledger, Notice, Statement
from agentguard.core.usage import Amounts

LIMB = 2**52
_LARGEST = 2**140  # Far above `UNLIMITED`, with room for sums in the highest limb.


def rules_as_data(rules: Allowance) -> Any:
    return asdict(rules) | {"limits": _bounds(rules.limits), "marks": _bounds(rules.marks)}


def state_from(fields: dict[str, Any]) -> Ledger:
    fields |= {name: list(map(_from_limbs, fields[name])) for name in ("used", "alerted")}
    return Ledger(**fields)


def _to_limbs(amount: int) -> int | list[int]:
    if -LIMB < amount < LIMB:
        return amount
    rest, low = divmod(max(-_LARGEST, min(amount, _LARGEST)), LIMB)
    return [*divmod(rest, LIMB), low]


def _from_limbs(amount: int | list[int]) -> int:
    return amount if isinstance(amount, int) else (amount[0] * LIMB + amount[1]) * LIMB + amount[2]


def _bounds(amounts: tuple[int, ...]) -> list[Any]:
    return [amount != UNLIMITED and _to_limbs(amount) for amount in amounts]


def _entries(entries: Entries) -> Any:
    return [(resource, _to_limbs(amount)) for resource, amount in entries]


def _order(order: tuple[Any, ...]) -> Any:
    return _entries(order[0]), *order[1:]


def _notices(notices: list[Any]) -> list[Notice]:
    return [Notice(resource, _from_limbs(used), is_alert) for resource, used, is_alert in notices]


ARGUMENTS: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((Ledger.charge, Ledger.count, Ledger.correct, Ledger.cancel), _order),
    Ledger.open: _entries,
}
REPLIES: dict[Any, Callable[[Any], Any]] = {
    Ledger.charge: lambda reply: Statement(reply[0], _notices(reply[1])),
    Ledger.correct: _notices,
    Ledger.read: lambda reply: Amounts(*map(_from_limbs, reply)),
}
