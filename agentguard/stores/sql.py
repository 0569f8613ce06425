"""Runs a batch on the rows of a SQL database. SQLite and Postgres supply the transaction."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from agentguard._support.ids import unique_id
from agentguard._support.signals import pass_on_signal
from agentguard.algorithms.machine import FOREVER, Machine
from agentguard.algorithms.steps import BoundStep, apply_steps
from agentguard.stores import history
from agentguard.stores.base import Cell, Step
from agentguard.stores.history import ACCEPT, MARK, DataLost, Mark, Memory
from agentguard.stores.transport import (
    BATCH_BYTES,
    RECALL_LIMIT,
    Transport,
    peek,
    state_from,
    text_of,
)

Request: TypeAlias = tuple[Sequence[Step], str]


class Rows(Protocol):
    """The database, within one transaction.

    Attributes:
        now: The time for the machines.
        real_now: The time for the store's own records, which no fake clock moves.
    """

    now: float
    real_now: float

    def load(self, key: str) -> str:
        """Return the text of a row, or "" if it is missing or has expired."""


class Write(NamedTuple):
    key: str
    expires: float
    text: str
    is_new: bool


@dataclass(slots=True)
class Work:
    """What a batch comes to. None of it counts until the writes are committed."""

    number: int
    receipts: list[Any]
    writes: list[Write]
    mark: Mark | None = None
    has_exact_writes: bool = False
    at: float = 0.0


@dataclass(slots=True)
class _Loaded:
    """A state, which is read once in a batch and written once at its end."""

    state: Machine
    stored_text: str
    rules: Any = None


class SqlTransport(Transport):
    def __init__(self) -> None:
        self._memory = Memory()
        self.start_afresh()

    def prepare(self, steps: Sequence[Step], mode: str) -> Request:
        return steps, mode

    def start_afresh(self) -> None:
        self._receipt = history.RECEIPT + unique_id()
        self._memory.written = 0

    def _work_out(self, rows: Rows, number: int, requests: Sequence[Request]) -> Work:
        work = Work(number, [], [], at=rows.real_now)
        stored = mark = Mark()
        if is_exact := any(mode == ACCEPT or history.has_exact_state(s) for s, mode in requests):
            stored = mark = Mark(*json.loads(rows.load(MARK) or "[]"))
            if self._memory.is_betrayed_by(mark, int(rows.load(self._receipt) or 0), work.at):
                mark = mark._replace(is_lost=True)
        loaded: dict[str, _Loaded] = {}
        size = 0
        for steps, mode in requests:
            if mode == ACCEPT:
                mark = Mark(unique_id(), work.at)
            if mark.is_lost and history.relies_on_history(steps):
                work.receipts.append(DataLost())
                continue
            known = len(loaded)
            work.receipts.append(self._run(rows, loaded, steps, mode))
            size += sum(len(one.stored_text) for one in list(loaded.values())[known:])
            size += sum(map(_size_of_result, steps))
            if size > BATCH_BYTES:
                break
        for key, one in loaded.items():
            if (text := text_of(one.state)) != (one.stored_text or text_of(type(one.state)())):
                expires = one.state.keep_until(rows.now, one.rules)
                work.writes.append(Write(key, expires, text, not one.stored_text))
                work.has_exact_writes |= type(one.state) in history.EXACT
        if work.has_exact_writes and not mark.id:
            mark = mark._replace(id=unique_id())
        if mark != stored:
            work.writes.append(Write(MARK, FOREVER, json.dumps(mark), False))
        work.mark = mark if is_exact else None
        return work

    def _receipt_for(self, work: Work) -> Write:
        is_new = not self._memory.written
        return Write(self._receipt, work.at + RECALL_LIMIT + 60, str(work.number), is_new)

    def _committed(self, work: Work) -> list[Any]:
        if work.mark is not None:
            self._memory.note(work.mark, work.at, work.number if work.has_exact_writes else 0)
        return work.receipts

    def _run(self, rows: Rows, loaded: dict[str, _Loaded], steps: Sequence[Step], mode: str) -> Any:
        bound: list[BoundStep] = []
        for place, step in enumerate(steps):
            cell = step.cell
            if (one := loaded.get(cell.key) or _load(rows, cell)) is None:
                return self.unreadable(cell.key)
            loaded[cell.key] = one
            one.rules = one.rules if step.operation is peek else cell.rules
            bound.append(step.bound_to(one.state, place))
        try:
            return rows.now, apply_steps(bound, rows.now, rows.now, mode), False
        except Exception as error:  # It must not fail the others in its batch.
            pass_on_signal(error)
            return error


def _load(rows: Rows, cell: Cell) -> _Loaded | None:
    text = rows.load(cell.key)
    try:
        return _Loaded(state_from(cell.machine, text), text)
    except (TypeError, ValueError) as error:
        pass_on_signal(error)
        return None


def _size_of_result(step: Step) -> int:
    result = getattr(step.argument, "result", None)
    return len(result) if isinstance(result, str) else 0
