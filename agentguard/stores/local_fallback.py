"""What goes on without the shared store: breakers, limiters, and charges that no limit bears on."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from agentguard.algorithms.buckets import Buckets
from agentguard.algorithms.circuit import Circuit
from agentguard.algorithms.ledger import UNLIMITED, Ledger
from agentguard.algorithms.paced import Paced
from agentguard.algorithms.slots import Slots
from agentguard.algorithms.steps import APPLY, Replies
from agentguard.stores.base import Step
from agentguard.stores.memory import MemoryStore

_KINDS = tuple(f"{machine.kind}:" for machine in (Buckets, Paced, Circuit, Slots))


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
        self.held_open: set[str] = set()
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

    def follow_switches(self, steps: Sequence[Step], replies: Replies) -> None:
        """Keep up with the breakers that are held open, so that an outage does not close them."""
        for place, step in enumerate(steps):
            cell, reply = step.cell, replies.get(place) if replies else None
            if step.operation in (Circuit.admit, Circuit.check_hold, Circuit.hold):
                is_held = step.operation is Circuit.hold or (reply is not None and reply.is_held)
                if is_held != (cell.key in self.held_open):
                    (self.held_open.add if is_held else self.held_open.discard)(cell.key)
                    twin = self._twin(step, cell.rules).cell
                    twin.apply(Circuit.hold if is_held else Circuit.reset)
                if reply is not None and reply.wait:  # The later steps have not run.
                    return
            elif step.operation is Circuit.reset:
                self.held_open.discard(cell.key)

    def _twin(self, step: Step, rules: object) -> Step:
        return replace(step, cell=self._memory.cell(step.cell.machine, step.cell.key, rules))
