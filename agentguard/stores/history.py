"""Tells whether a store still holds all that this process has seen in it.

A store keeps one `Mark`, and for each process the number of its last batch that wrote. A mark that
is missing or different shows that it was emptied or replaced, and a number that has gone back shows
a roll-back. Whoever notices writes that into the mark, so that all refuse, newcomers too.
`redis/batch.lua` mirrors `Memory.is_betrayed_by`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from agentguard.algorithms.claim import Claim
from agentguard.algorithms.grants import Grants
from agentguard.algorithms.ledger import UNLIMITED, Ledger
from agentguard.stores.base import Step
from agentguard.stores.transport import RECALL_LIMIT

ACCEPT: Final = "accept"
"""The mode of a request with no steps, which declares the store good as it now is."""

MARK: Final = "~history"
RECEIPT: Final = "~receipt:"

EXACT: Final = (Ledger, Claim, Grants)
"""The machines whose loss would mean an overspend or a repeat."""


class DataLost(Exception):
    """The store answered, but it has lost data that this request depends on."""


class Mark(NamedTuple):
    id: str = ""
    accepted_at: float = 0.0
    is_lost: bool = False


@dataclass(slots=True)
class Memory:
    """What this process knows of a store. Times are the store's.

    Attributes:
        id: That of the mark, once there is one.
        seen_at: When the store was last found whole.
        written: The number of this process's last batch that changed an exact state.
    """

    id: str = ""
    seen_at: float = 0.0
    written: int = 0
    written_at: float = 0.0

    def is_betrayed_by(self, mark: Mark, receipt: int, now: float) -> bool:
        if not self.id or mark.accepted_at > self.seen_at:
            return False
        is_rolled_back = receipt < self.written and now < self.written_at + RECALL_LIMIT
        return mark.id != self.id or is_rolled_back

    def note(self, mark: Mark, now: float, written: int) -> None:
        """Take in what a batch with exact states found. `written` is 0 if it changed none."""
        if mark.is_lost:
            return
        if mark.accepted_at > self.seen_at:
            self.written = 0
        self.id, self.seen_at = mark.id, now
        if written:
            self.written, self.written_at = written, now


def has_exact_state(steps: Sequence[Step]) -> bool:
    return any(step.cell.machine in EXACT for step in steps)


def relies_on_history(steps: Sequence[Step]) -> bool:
    """Whether the answer would be wrong after a loss. Endings are recorded in any case."""
    return any(map(_relies_on_history, steps))


def _relies_on_history(step: Step) -> bool:
    if step.operation in (Ledger.charge, Ledger.read):
        return bool(step.cell.rules.enforced and min(step.cell.rules.limits) != UNLIMITED)
    return step.operation in (Claim.bid, Grants.issue, Grants.spend)
