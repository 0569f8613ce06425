"""State in this process's memory. Every decision is made under the one lock."""

import collections
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from agentguard._support import collector
from agentguard._support.locking import LOCK, acquire_in_turn, after_fork, release, try_acquire
from agentguard.algorithms.machine import Machine, Operation, Reply
from agentguard.algorithms.steps import ADMIT, BoundStep, apply_steps
from agentguard.core.runtime import RUNTIME
from agentguard.stores.base import Batch, Cell, Receipt, Step, Store

_SWEPT_AT_A_TIME = 3
_numbers = itertools.count()
_stores_with_leases: "weakref.WeakSet[MemoryStore]" = weakref.WeakSet()


class _Record:
    """A state, and what is needed to tell when it may be forgotten."""

    __slots__ = ("is_forgotten", "is_pinned", "key", "rules", "state", "used_at")

    def __init__(self, key: str, state: Machine, rules: Any, is_pinned: bool) -> None:
        self.key = key
        self.state = state
        self.rules = rules
        self.is_pinned = is_pinned
        self.is_forgotten = False
        self.used_at = 0.0, 0.0
        """By the steady clock, and in UTC."""

    def has_expired(self) -> bool:
        clock, state = RUNTIME.clock, self.state
        now = clock.wall() if state.on_calendar else clock.now()
        used_at = self.used_at[state.on_calendar]
        return not self.is_pinned and state.keep_until(used_at, self.rules) <= now


class MemoryStore(Store):
    """Forgets a state only when its machine allows, and never to make room."""

    def __init__(self) -> None:
        self.id = f"{next(_numbers)}:"
        self._records: dict[str, _Record] = {}
        self._to_sweep: collections.deque[_Record] | None = None

    def cell(self, machine: type[Machine], key: str, rules: Any, *, pinned: bool = False) -> Cell:
        return _MemoryCell(self, machine, key, rules, pinned)

    def batch(self, steps: Sequence[Step]) -> Batch:
        """The cells may be of any memory stores."""
        return _MemoryBatch(steps)

    def keys(self, prefix: str) -> list[str]:
        with LOCK:
            records = self._records.copy()
        return [key for key, record in records.items() if key.startswith(prefix)]

    def _record(self, cell: "_MemoryCell", in_use: list[_Record]) -> _Record:
        record = self._records.get(cell.key)
        if record is None:
            record = _Record(cell.key, cell.machine(), cell.rules, cell.is_pinned)
            if not cell.is_pinned:
                self._sweep(in_use).append(record)
            self._records[cell.key] = record
            if cell.machine.drop_holders is not Machine.drop_holders:
                _stores_with_leases.add(self)
        elif cell.is_pinned:
            record.is_pinned = True
        return record

    def _sweep(self, in_use: list[_Record]) -> collections.deque[_Record]:
        """Each new state has a few old ones looked at, so no caller waits for a long sweep."""
        queue = self._to_sweep = self._to_sweep or collections.deque()
        for _ in range(min(_SWEPT_AT_A_TIME, len(queue))):
            if (record := queue.popleft()) not in in_use and record.has_expired():
                record.is_forgotten = True
                self._records.pop(record.key, None)
            elif not record.is_pinned:
                queue.append(record)
        return queue


class _MemoryCell(Cell):
    __slots__ = ("is_pinned", "record")
    store: MemoryStore

    def __init__(
        self, store: MemoryStore, machine: type[Machine], key: str, rules: Any, is_pinned: bool
    ) -> None:
        self.store = store
        self.machine = machine
        self.key = key
        self.rules = rules
        self.is_pinned = is_pinned
        self.record: _Record | None = None

    def apply(self, operation: Operation[Reply], argument: Any = None) -> Reply:
        collector.catch_up()
        return super().apply(operation, argument)


class _MemoryBatch(Batch):
    """Holds on to its states, and looks them up again only if one has been forgotten."""

    __slots__ = ("_bound", "_expiring", "_needs_utc", "_steps")

    def __init__(self, steps: Sequence[Any]) -> None:
        self._steps = steps
        self._bound: list[BoundStep] | None = None
        self._expiring: Sequence[_Record] = ()
        self._needs_utc = True

    def run(self, mode: str = ADMIT) -> Receipt:
        clock = RUNTIME.clock
        try:
            if not try_acquire():
                acquire_in_turn()
            now = clock.now()
            utc = clock.wall() if self._needs_utc else now
            if self._expiring:
                for record in self._expiring:
                    record.used_at = now, utc
                    if record.is_forgotten:
                        self._bound = None
            return utc, apply_steps(self._bound or self._bind(now, utc), now, utc, mode), False
        finally:
            try:  # noqa: SIM105 - suppress() costs as much as the whole decision.
                release()
            except RuntimeError:  # An interrupt came before the lock did.
                pass

    def _bind(self, now: float, utc: float) -> list[BoundStep]:
        bound: list[BoundStep] = []
        expiring: list[_Record] = []
        needs_utc = False
        for step in self._steps:
            cell = step.cell
            if (record := cell.record) is None or record.is_forgotten:
                record = cell.record = cell.store._record(cell, expiring)
            bound.append(step.bound_to(record.state, len(bound)))
            needs_utc = needs_utc or cell.machine.on_calendar
            if not record.is_pinned:
                record.rules, record.used_at = cell.rules, (now, utc)
                expiring.append(record)
        self._expiring, self._needs_utc, self._bound = expiring, needs_utc, bound
        return bound


@after_fork
def _drop_the_parents_leases() -> None:
    for store in tuple(_stores_with_leases):
        for record in store._records.values():
            record.state.drop_holders()
