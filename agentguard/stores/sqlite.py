"""State in a SQLite file, for the processes of one machine. The machines run in a transaction."""

import contextlib
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from agentguard._support.locking import LOCK
from agentguard.algorithms.machine import Machine
from agentguard.algorithms.steps import BoundStep, apply_steps
from agentguard.core.runtime import RUNTIME
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Cell, Step
from agentguard.stores.local_fallback import is_kept_locally
from agentguard.stores.transport import FORMAT, Transport, peek, state_from, text_of

APPLICATION_ID = int.from_bytes(b"AgGd")

_SCHEMA = (
    "CREATE TABLE states (key TEXT PRIMARY KEY, expires REAL NOT NULL, state TEXT NOT NULL)",
    "CREATE INDEX states_by_expiry ON states (expires)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_IDENTITY = """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version"""
_LOAD = "SELECT state FROM states WHERE key = ? AND expires > ?"
_SAVE = """INSERT INTO states VALUES (?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, state = excluded.state"""
_DELETE = "DELETE FROM states WHERE key = ?"
# Each new state clears away more than one old one, so the file never needs a long sweep.
_SWEEP = "DELETE FROM states WHERE rowid IN (SELECT rowid FROM states WHERE expires <= ? LIMIT 8)"
_KEYS = "SELECT key FROM states WHERE key >= ?1 AND key < ?1 || x'ff' AND expires > ?2 ORDER BY key"

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_Request: TypeAlias = tuple[Sequence[Step], str]
_Value = TypeVar("_Value")
_TRANSPORTS: "weakref.WeakSet[SqliteTransport]" = weakref.WeakSet()
_jitter = random.SystemRandom()


@dataclass(slots=True)
class _Loaded:
    """A state, which is read once in a batch and written once at its end."""

    state: Machine
    stored_text: str
    rules: Any = None

    def save(self, database: sqlite3.Connection, key: str, now: float) -> None:
        text = text_of(self.state)
        if text == (self.stored_text or text_of(type(self.state)())):
            return
        if not self.stored_text:
            database.execute(_SWEEP, (now,))
        if (expires := self.state.keep_until(now, self.rules)) > now:
            database.execute(_SAVE, (key, expires, text))
        else:
            database.execute(_DELETE, (key,))


class SqliteTransport(Transport):
    _database: sqlite3.Connection | None
    _is_durable: bool | None
    _committed: tuple[int, list[Any]] | None

    def __init__(self, path: str, timeout: float) -> None:
        self.label = path
        self.timeout = timeout
        self._path = path
        self.start_afresh()
        with LOCK:
            _TRANSPORTS.add(self)

    def prepare(self, steps: Sequence[Step], mode: str) -> _Request:
        return steps, mode

    def connect(self) -> None:
        self._when_free(lambda database, is_retry: None)

    def send(self, number: int, requests: Sequence[_Request]) -> list[Any]:
        # Spend and side effects must outlast a power cut. Breakers and limiters need not.
        is_durable = not all(is_kept_locally(s.cell.key) for steps, _ in requests for s in steps)

        def run(database: sqlite3.Connection, is_retry: bool) -> list[Any]:
            if is_durable != self._is_durable:
                database.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
                self._is_durable = is_durable
            # At first without the write lock, which a closed breaker or a refusal never needs.
            with self._transaction(database, lock=is_retry):
                if (version := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
                    raise self.too_new(version)
                now = RUNTIME.clock.wall()
                loaded: dict[str, _Loaded] = {}
                replies = [self._run(database, now, loaded, *request) for request in requests]
                for key, one in loaded.items():
                    one.save(database, key, now)
                self._committed = number, replies
            return replies

        return self._when_free(run)

    def recall(self, number: int, requests: Sequence[_Request]) -> list[Any] | None:
        def take_turn(database: sqlite3.Connection, is_retry: bool) -> None:
            database.executescript("BEGIN IMMEDIATE; ROLLBACK")

        self._when_free(take_turn)  # An outage is not over while the file can only be read.
        return self._committed[1] if self._committed and self._committed[0] == number else None

    def keys(self, prefix: str) -> list[str]:
        return self._when_free(
            lambda database, _: [
                key for (key,) in database.execute(_KEYS, (prefix, RUNTIME.clock.wall()))
            ]
        )

    def close(self) -> None:
        with self.lock:
            database, self._database, self.is_connected = self._database, None, False
            if database is not None:
                database.close()

    def start_afresh(self) -> None:
        self.lock = threading.RLock()
        self._database = self._is_durable = self._committed = None
        self.is_connected = False

    def explain(self, error: Exception) -> str:
        if not os.path.isdir(os.path.dirname(self._path)):
            return "its folder does not exist"
        return super().explain(error)

    def _when_free(self, work: Callable[[sqlite3.Connection, bool], _Value]) -> _Value:
        """SQLite's own waiting backs off so far that busy writers starve one who has waited."""
        gives_up_at, is_retry = time.monotonic() + self.timeout, False
        while True:
            try:
                with self.lock:
                    return work(self._database or self._open(), is_retry)
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", 0) & 0xFF not in _BUSY:
                    self.close()
                    raise
                if time.monotonic() >= gives_up_at:
                    raise
            time.sleep(_jitter.uniform(0.0002, 0.004))
            is_retry = True

    def _open(self) -> sqlite3.Connection:
        database = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            if self._is_blank(database):
                with self._transaction(database, lock=True):
                    for statement in _SCHEMA if self._is_blank(database) else ():
                        database.execute(statement)
            database.execute("PRAGMA journal_mode = WAL").fetchone()
        except BaseException:
            database.close()
            raise
        self._database, self._is_durable, self.is_connected = database, None, True
        return database

    def _is_blank(self, database: sqlite3.Connection) -> bool:
        """Refuse a file that is neither blank nor ours, before anything is written to it."""
        try:
            application, version, objects = database.execute(_IDENTITY).fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_NOTADB:
                raise
        else:
            if application == APPLICATION_ID and version > FORMAT:
                raise self.too_new(version)
            if (application, version) == (APPLICATION_ID, FORMAT):
                return False
            if not (application or version or objects):
                return True
        raise ConfigurationError(
            f"{self.label} is not an agentguard store, so it is left as it is; "
            "give the store a file of its own"
        )

    @contextlib.contextmanager
    def _transaction(self, database: sqlite3.Connection, *, lock: bool) -> Iterator[None]:
        try:
            database.execute("BEGIN IMMEDIATE" if lock else "BEGIN")
            try:
                yield
                database.commit()
            except sqlite3.Error:  # After some errors SQLite has rolled back by itself.
                self._committed = None
                raise
        finally:
            if database.in_transaction:
                self._committed = None
                database.rollback()

    def _run(
        self,
        database: sqlite3.Connection,
        now: float,
        loaded: dict[str, _Loaded],
        steps: Sequence[Step],
        mode: str,
    ) -> Any:
        try:
            bound: list[BoundStep] = []
            for place, step in enumerate(steps):
                cell = step.cell
                one = loaded[cell.key] = loaded.get(cell.key) or self._load(database, now, cell)
                one.rules = one.rules if step.operation is peek else cell.rules
                bound.append(step.bound_to(one.state, place))
            return now, apply_steps(bound, now, now, mode), False
        except sqlite3.Error:
            raise
        except Exception as error:  # It must not fail the others in its batch.
            return error

    def _load(self, database: sqlite3.Connection, now: float, cell: Cell) -> _Loaded:
        text = (database.execute(_LOAD, (cell.key, now)).fetchone() or [""])[0]
        try:
            return _Loaded(state_from(cell.machine, text), text)
        except (TypeError, ValueError):
            raise self.unreadable(cell.key) from None


_forking = threading.local()


def _close_before_fork() -> None:
    """A child that inherits a connection believes it holds the parent's locks, and loses writes."""
    with LOCK:
        transports = sorted(_TRANSPORTS, key=id)
    _forking.locks = contextlib.ExitStack()
    for transport in transports:
        _forking.locks.enter_context(transport.lock)
        transport.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_before_fork, after_in_parent=lambda: _forking.locks.close())
