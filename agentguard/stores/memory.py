"""State in this process's memory. Every decision is made under the one lock."""

import weakref
from collections.abc import Sequence
from typing import Any

from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK, acquire_in_turn, after_fork, release, try_acquire
from agentguard.algorithms.machine import FOREVER, Machine
from agentguard.core import clock
from agentguard.stores.base import Cell, Operation, Reply, Store

_FIRST_SWEEP = 256
_stores_with_leases: "weakref.WeakSet[MemoryStore]" = weakref.WeakSet()


class MemoryStore(Store):
    """Forgets a state only when its machine allows, and never to make room."""

    def __init__(self) -> None:
        self.id = f"{unique_id()}:"
        self._states: dict[str, Machine] = {}
        self._keep_until: dict[str, float] = {}
        """For each state that is not pinned."""
        self._sweep_at = _FIRST_SWEEP

    def cell(self, machine: type[Machine], key: str, rules: Any, *, pinned: bool = False) -> Cell:
        cell = _KeyedCell(self, machine, key, rules)
        if not pinned:
            return cell
        with LOCK:
            state = self._state(cell)
            self._keep_until.pop(key, None)
        return _PinnedCell(cell, state, rules)

    def group(self, cells: Sequence[Cell]) -> Cell:
        """The cells may be of any memory stores, since all of them share the lock."""
        if any(cell.local is None for cell in cells):
            return _KeyedGroup(cells)
        return _PinnedCell(cells[0], [(cell.local, cell.rules) for cell in cells], None)

    def keys(self, prefix: str) -> list[str]:
        with LOCK:
            return [key for key in tuple(self._states) if key.startswith(prefix)]

    def _state(self, cell: Cell) -> Machine:
        state = self._states.get(cell.key)
        if state is None:
            if len(self._states) >= self._sweep_at:
                self._sweep()
            state = self._states[cell.key] = cell.machine()
            self._keep_until[cell.key] = FOREVER
            if cell.machine.drop_holders is not Machine.drop_holders:
                _stores_with_leases.add(self)
        return state

    def _touch(self, cell: Cell, state: Machine, now: float) -> None:
        if cell.key in self._keep_until:
            keep_until = state.keep_until(now, cell.rules)
            if keep_until > now:
                self._keep_until[cell.key] = keep_until
            else:
                del self._states[cell.key], self._keep_until[cell.key]

    def _sweep(self) -> None:
        """Runs whenever the number of states has doubled, so its cost for each stays constant."""
        now = {False: clock.now(), True: clock.wall()}
        for key, keep_until in tuple(self._keep_until.items()):
            if (state := self._states.get(key)) and keep_until <= now[state.on_calendar]:
                del self._states[key], self._keep_until[key]
        self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._states))


class _PinnedCell(Cell):
    """Holds its state, which is never swept."""

    def __init__(self, like: Cell, state: Any, rules: Any) -> None:
        super().__init__(like.store, like.machine, like.key, rules)
        self.local = state
        self._on_calendar = like.machine.on_calendar

    def apply(self, operation: Operation[Reply], argument: Any = None) -> Reply:
        try:
            if not try_acquire():
                acquire_in_turn()
            now = clock.wall() if self._on_calendar else clock.now()
            return operation(self.local, now, self.rules, argument)
        finally:
            release()

    at_once = apply


class _KeyedCell(Cell):
    """Looks its state up each time, so that a sweep cannot leave it holding a forgotten one."""

    store: MemoryStore

    def apply(self, operation: Operation[Reply], argument: Any = None) -> Reply:
        try:
            acquire_in_turn()
            now = clock.wall() if self.machine.on_calendar else clock.now()
            state = self.store._state(self)
            reply = operation(state, now, self.rules, argument)
            self.store._touch(self, state, now)
        finally:
            release()
        return reply


class _KeyedGroup(Cell):
    def __init__(self, cells: Sequence[Any]) -> None:
        super().__init__(cells[0].store, cells[0].machine, cells[0].key, None)
        self._cells = cells

    def apply(self, operation: Operation[Reply], argument: Any = None) -> Reply:
        try:
            acquire_in_turn()
            now = clock.wall() if self.machine.on_calendar else clock.now()
            members = []
            for cell in self._cells:
                state = cell.store._state(cell)
                if cell.key in cell.store._keep_until:  # The next one's look-up may sweep.
                    cell.store._keep_until[cell.key] = FOREVER
                members.append((state, cell.rules))
            reply = operation(members, now, None, argument)
            for cell, (state, _) in zip(self._cells, members, strict=True):
                cell.store._touch(cell, state, now)
        finally:
            release()
        return reply


@after_fork
def _drop_the_parents_leases() -> None:
    for store in tuple(_stores_with_leases):
        for state in store._states.values():
            state.drop_holders()
