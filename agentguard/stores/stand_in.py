"""What goes on without the shared store: breakers, limiters, and charges that no limit bears on."""

import sys
from typing import Any

from agentguard.algorithms import ledger
from agentguard.algorithms.buckets import Buckets
from agentguard.algorithms.circuit import Circuit
from agentguard.algorithms.slots import Slots
from agentguard.core import clock
from agentguard.core.call import ToolCall
from agentguard.stores.base import Cell, Operation, Reply
from agentguard.stores.memory import MemoryStore
from agentguard.stores.transport import Target

_KINDS = (Buckets.kind, Circuit.kind, Slots.kind)
_ANSWERED = "answered_by_stand_in"
"""The attribute of a call that holds the ids of the cells whose latest answer came from here."""


class StandIn:
    """This process's own state for breakers and limiters, used while the store does not answer."""

    def __init__(self) -> None:
        self._memory = MemoryStore()
        self.keys = self._memory.keys

    @staticmethod
    def keeps(kind_or_key: str) -> bool:
        return kind_or_key.startswith(_KINDS)

    def apply(self, cell: Cell, operation: Operation[Reply], argument: Any) -> Reply:
        return self._memory.cell(cell.machine, cell.key, cell.rules).apply(operation, argument)

    def ask(self, call: ToolCall, cell: Cell, operation: Operation[Reply], argument: Any) -> Reply:
        vars(call).setdefault(_ANSWERED, set()).add(cell.id)
        return self.apply(cell, operation, argument)

    def follow(
        self, call: ToolCall, cell: Cell, operation: Operation[Any], argument: Any, reply: Any
    ) -> None:
        """Note an answer of the store. A slot that it gave must still count in an outage."""
        if answered := getattr(call, _ANSWERED, None):
            answered.discard(cell.id)
        if operation is Slots.acquire and reply:
            self._memory.cell(Slots, cell.key, sys.maxsize).apply(operation, argument)

    def tell(
        self, call: ToolCall, cell: Cell, operation: Operation[Reply], argument: Any
    ) -> tuple[bool, Reply | None]:
        """Record an ending if it belongs here. Return whether it does so alone, and the reply."""
        is_local = cell.id in getattr(call, _ANSWERED, ())
        if is_local or operation is Slots.release:
            return is_local, self.apply(cell, operation, argument)
        return False, None


def cannot_refuse(target: Target, operation: Operation[Any]) -> bool:
    """Whether this is a charge that only keeps count, so that it can be written later."""
    return operation is ledger.charge and not any(
        rules.enforced and min(rules.limits) < ledger.UNLIMITED for _, rules in target.members
    )


def receipt_for_now() -> ledger.Receipt:
    return clock.wall(), ()
