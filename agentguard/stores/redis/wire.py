"""Turns operations into the JSON that the script takes, and its JSON into the machines' replies."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from agentguard.algorithms import ledger
from agentguard.algorithms.buckets import Buckets
from agentguard.algorithms.circuit import Circuit, CircuitRules, Ticket
from agentguard.algorithms.claim import Claim, Ending, Standing
from agentguard.algorithms.ledger import UNLIMITED, Allowance, Ledger, Notice
from agentguard.algorithms.machine import Machine
from agentguard.algorithms.slots import Slots
from agentguard.core.usage import Amounts
from agentguard.stores.base import Operation
from agentguard.stores.redis.channel import word
from agentguard.stores.transport import Target, peek

LIMB = 2**52
_LARGEST = 2**140  # Far above `UNLIMITED`, with room for sums in the highest limb.

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class Request(NamedTuple):
    key_count: int
    keys: bytes
    text: bytes
    read_reply: Callable[[Any], Any]


def request_for(prefix: str, target: Target, operation: Operation[Any], argument: Any) -> Request:
    if write := _ARGUMENTS.get(operation):
        argument = write(argument)
    keys = b"".join([word((prefix + key).encode()) for key, _ in target.members])
    all_rules = [rules for _, rules in target.members]
    machine: Any = target.machine
    head, read_reply = _fixed_parts(machine, operation, target.is_group, *all_rules)
    text = word(f"{head},{_to_json(argument)}]".encode())
    return Request(len(all_rules), keys, text, read_reply)


def to_limbs(amount: int) -> int | list[int]:
    if -LIMB < amount < LIMB:
        return amount
    rest, low = divmod(max(-_LARGEST, min(amount, _LARGEST)), LIMB)
    return [*divmod(rest, LIMB), low]


def _from_limbs(amount: int | list[int]) -> int:
    return amount if isinstance(amount, int) else (amount[0] * LIMB + amount[1]) * LIMB + amount[2]


@functools.lru_cache(maxsize=1024)
def _fixed_parts(
    machine: Any, operation: Operation[Any], is_group: bool, *all_rules: Any
) -> tuple[str, Callable[[Any], Any]]:
    """Return the request up to its argument, and the function that reads its reply."""
    head = _to_json([machine.kind, operation.__name__, is_group, list(map(_rules, all_rules))])
    if operation is peek:
        return head[:-1], lambda reply: (_state(machine, reply[0]), reply[1])
    return head[:-1], _REPLIES.get(operation, lambda reply: reply)


def _rules(rules: Any) -> Any:
    if isinstance(rules, CircuitRules):
        return rules._asdict()
    if isinstance(rules, Allowance):
        return {
            "limits": _bounds(rules.limits),
            "marks": _bounds(rules.marks),
            "period": rules.period,
            "idle": rules.idle,
            "enforced": rules.enforced,
        }
    return rules


def _bounds(amounts: tuple[int, ...]) -> list[Any]:
    return [amount != UNLIMITED and to_limbs(amount) for amount in amounts]


def _order(order: tuple[ledger.Entries, Any]) -> Any:
    return [(resource, to_limbs(amount)) for resource, amount in order[0]], order[1]


def _ending(ending: Ending) -> Any:
    return ending.holder, ending.status, _to_json(ending.result)


def _standing(reply: list[str]) -> Standing:
    return Standing(reply[0], reply[1], json.loads(reply[2]))


def _notices(notices: list[Any]) -> list[Notice]:
    return [Notice(book, item, _from_limbs(used), alert) for book, item, used, alert in notices]


def _state(machine: type[Machine], fields: dict[str, Any]) -> Machine:
    if machine is Ledger:
        fields |= {name: list(map(_from_limbs, fields[name])) for name in ("used", "alerted")}
    elif machine is Claim:
        fields["result"] = json.loads(fields["result"])
    elif machine is Slots:
        fields["leases"] = dict(fields["leases"])  # Lua has one kind of empty table.
    return machine(**fields)


_ARGUMENTS: dict[Any, Callable[[Any], Any]] = {
    ledger.charge: _order,
    ledger.correct: _order,
    Claim.end: _ending,
}
_REPLIES: dict[Any, Callable[[Any], Any]] = {
    ledger.charge: lambda reply: (reply[0], _notices(reply[1])),
    ledger.correct: _notices,
    Ledger.read: lambda reply: Amounts(*map(_from_limbs, reply)),
    Buckets.take: float,
    Buckets.wait_for: float,
    Circuit.admit: lambda reply: Ticket(*reply),
    Claim.bid: _standing,
    Claim.read: _standing,
}
