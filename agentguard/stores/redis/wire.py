"""Turns steps into the JSON that the script takes, and its JSON into the machines' replies."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from agentguard.algorithms.buckets import Buckets
from agentguard.algorithms.circuit import Circuit, CircuitRules, Ticket
from agentguard.algorithms.claim import Claim, Ending, Standing
from agentguard.algorithms.ledger import Ledger
from agentguard.algorithms.machine import Machine
from agentguard.algorithms.paced import Paced
from agentguard.algorithms.slots import Slots
from agentguard.algorithms.steps import Replies
from agentguard.stores import history
from agentguard.stores.base import Step
from agentguard.stores.redis import ledger_wire
from agentguard.stores.transport import peek

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


class Request(NamedTuple):
    keys: list[bytes]
    text: bytes
    steps: Sequence[Step]
    is_exact: bool

    def replies_in(self, answer: list[Any]) -> Replies:
        """Read the script's answer, in which each place is followed by its reply."""
        if not answer:
            return None
        pairs = zip(answer[::2], answer[1::2], strict=True)
        return {place: _reply(self.steps[place], reply) for place, reply in pairs}


def request_for(steps: Sequence[Step], mode: str) -> Request:
    head = f'"{mode}",{"true" if history.relies_on_history(steps) else "false"}'
    text = f"[{','.join([head, *map(_step, steps)])}]"
    is_exact = mode == history.ACCEPT or history.has_exact_state(steps)
    return Request([step.cell.key.encode() for step in steps], text.encode(), steps, is_exact)


def _step(step: Step) -> str:
    cell, operation, argument = step.cell, step.operation, step.argument
    if write := _ARGUMENTS.get(operation):
        argument = write(argument)
    head = f'"{cell.machine.kind}","{operation.__name__}",{_rules(ledger_wire.dated(cell.rules))}'
    return f"[{head},{_to_json(argument)},{'true' if step.is_binding else 'false'}]"


def _reply(step: Step, reply: Any) -> Any:
    if step.operation is peek:
        return _state(step.cell.machine, reply)
    return read(reply) if (read := _REPLIES.get(step.operation)) else reply


@functools.lru_cache(maxsize=1024, typed=True)
def _rules(rules: Any) -> str:
    if isinstance(rules, ledger_wire.Dated):
        rules = ledger_wire.rules_as_data(*rules)
    return _to_json(asdict(rules) if isinstance(rules, CircuitRules) else rules)


def _ending(ending: Ending) -> Any:
    return ending.holder, ending.status, _to_json(ending.result)


def _standing(reply: list[str]) -> Standing:
    return Standing(reply[0], reply[1], json.loads(reply[2]))


def _state(machine: type[Machine], fields: dict[str, Any]) -> Machine:
    if machine is Ledger:
        return ledger_wire.state_from(fields)
    if machine is Claim:
        fields["result"] = json.loads(fields["result"])
    elif machine is Slots:
        fields["leases"] = dict(fields["leases"])  # Lua has one kind of empty table.
    return machine(**fields)


_ARGUMENTS: dict[Any, Callable[[Any], Any]] = {
    **ledger_wire.ARGUMENTS,
    Claim.end: _ending,
}
_REPLIES: dict[Any, Callable[[Any], Any]] = {
    **ledger_wire.REPLIES,
    Buckets.take: float,
    Buckets.wait_for: float,
    Paced.take: float,
    Paced.wait_for: float,
    Circuit.check_hold: lambda reply: Ticket(*reply),
    Circuit.admit: lambda reply: Ticket(*reply),
    Claim.bid: _standing,
    Claim.read: _standing,
}
