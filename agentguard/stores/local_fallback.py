"""What goes on without the shared store: breakers, limiters, and charges that no limit bears on."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from agentguard.algorithms.buckets import Buckets
from agentguard.algorithms.circuit import Circuit
from agentguard.algorithms.ledger import UNLIMITED, Ledger
from agentguard.algorithms.slots import Slots
from agentguard.algorithms.steps import APPLY, Replies
from agentguard.stores.base import Step
from agentguard.stores.memory import MemoryStore

_KINDS = (f"{Buckets.kind}:", f"{Circuit.kind}:", f"{Slots.kind}:")


def is_kept_locally(key: str) -> bool:
    return key.startswith(_KINDS)


def only_keeps_count(step: Step) -> bool:
    """Whether this is a charge that cannot be refused, so that it can be written later."""
    if step.operation not in (Ledger.charge, Ledger.count, Ledger.open):
        return False
    return not step.cell.rules.enforced or min(step.cell.rules.limits) == UNLIMITED


class LocalFallback:
    """This process's own state for breakers and limiters, used while the store does not answer."""

    def __init__(self) -> None:
        self._memory = MemoryStore()
        self.keys = self._memory.keys

    def run(self, steps: Sequence[Step], mode: str) -> Replies:
        """Apply the steps that are kept here. The replies go by their places among all."""
        places = [place for place, step in enumerate(steps) if is_kept_locally(step.cell.key)]
        own = [self._twin(steps[place], steps[place].cell.rules) for place in places]
        replies = self._memory.batch(own).run(mode)[1] if own else None
        return replies and {places[index]: reply for index, reply in replies.items()}

    def follow(self, steps: Sequence[Step]) -> None:
        """Keep up with the slots that the store gives, since they still count in an outage."""
        if own := [self._twin(step, sys.maxsize) for step in steps if step.cell.machine is Slots]:
            self._memory.batch(own).run(APPLY)

    def _twin(self, step: Step, rules: object) -> Step:
        return replace(step, cell=self._memory.cell(step.cell.machine, step.cell.key, rules))
