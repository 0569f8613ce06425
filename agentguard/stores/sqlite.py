"""State in a SQLite file, for the processes of one machine. The machines run in a transaction."""

import contextlib
import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from agentguard._support.locking import LOCK
from agentguard.core.runtime import RUNTIME
from agentguard.errors import ConfigurationError
from agentguard.stores.local_fallback import is_kept_locally
from agentguard.stores.sql import Request, SqlTransport, Work, Write
from agentguard.stores.transport import FORMAT

APPLICATION_ID = int.from_bytes(b"AgGd")

_SCHEMA = (
    "CREATE TABLE states (key TEXT PRIMARY KEY, expires REAL NOT NULL, state TEXT NOT NULL)",
    "CREATE INDEX states_by_expiry ON states (expires)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
# The store's own records. They are apart from `states`, which older versions read too.
_HISTORY = """CREATE TABLE IF NOT EXISTS history
    (key TEXT PRIMARY KEY, expires REAL NOT NULL, state TEXT NOT NULL)"""
_IDENTITY = """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version"""
_LOAD = "SELECT state FROM {} WHERE key = ? AND expires > ?"
_SAVE = """INSERT INTO {} VALUES (?, ?, ?)
    ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, state = excluded.state"""
_DELETE = "DELETE FROM {} WHERE key = ?"
# Each new state clears away more than one old one, so the file never needs a long sweep.
_SWEEP = "DELETE FROM {0} WHERE rowid IN (SELECT rowid FROM {0} WHERE expires <= ? LIMIT 8)"
_KEYS = "SELECT key FROM states WHERE key >= ?1 AND key < ?1 || x'ff' AND expires > ?2 ORDER BY key"

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_Value = TypeVar("_Value")
_TRANSPORTS: "weakref.WeakSet[SqliteTransport]" = weakref.WeakSet()
_jitter = random.SystemRandom()


class _Rows:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.now, self.real_now = RUNTIME.clock.wall(), time.time()

    def load(self, key: str) -> str:
        table, now = self._place_of(key)
        return str((self._database.execute(_LOAD.format(table), (key, now)).fetchone() or [""])[0])

    def save(self, write: Write) -> None:
        table, now = self._place_of(write.key)
        if write.is_new:
            self._database.execute(_SWEEP.format(table), (now,))
        if write.expires > now:
            self._database.execute(_SAVE.format(table), write[:3])
        else:
            self._database.execute(_DELETE.format(table), (write.key,))

    def _place_of(self, key: str) -> tuple[str, float]:
        return ("history", self.real_now) if key.startswith("~") else ("states", self.now)


class SqliteTransport(SqlTransport):
    _database: sqlite3.Connection | None
    _is_durable: bool | None
    _latest: Work | None

    def __init__(self, path: str, timeout: float) -> None:
        self.label = path
        self.timeout = timeout
        self._path = path
        self._file: tuple[int, int] | None = None
        super().__init__()
        with LOCK:
            _TRANSPORTS.add(self)

    def connect(self) -> None:
        self._when_free(lambda database, is_retry: None)

    def send(self, number: int, requests: Sequence[Request]) -> list[Any]:
        # Spend and side effects must outlast a power cut. Breakers and limiters need not.
        is_durable = not all(
            steps and all(is_kept_locally(step.cell.key) for step in steps) for steps, _ in requests
        )

        def run(database: sqlite3.Connection, is_retry: bool) -> list[Any]:
            if is_durable != self._is_durable:
                database.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
                self._is_durable = is_durable
            # At first without the write lock, which a closed breaker or a refusal never needs.
            with self._transaction(database, lock=is_retry):
                if (version := database.execute("PRAGMA user_version").fetchone()[0]) != FORMAT:
                    raise self.too_new(version)
                rows = _Rows(database)
                work = self._work_out(rows, number, requests)
                for write in work.writes:
                    rows.save(write)
                if work.has_exact_writes:
                    rows.save(self._receipt_for(work))
                self._latest = work
            return self._committed(work)

        return self._when_free(run)

    def recall(self, number: int, requests: Sequence[Request]) -> list[Any] | None:
        def take_turn(database: sqlite3.Connection, is_retry: bool) -> None:
            database.executescript("BEGIN IMMEDIATE; ROLLBACK")

        self._when_free(take_turn)  # An outage is not over while the file can only be read.
        work = self._latest
        return self._committed(work) if work and work.number == number else None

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
        super().start_afresh()
        self.lock = threading.RLock()
        self._database = self._is_durable = self._latest = None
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
                    # SQLite would go on with a file that has been deleted or replaced.
                    if self._database and self._file != self._file_at_path():
                        self.close()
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
            database.execute(_HISTORY)
            # On macOS a plain sync stops at the drive's cache.
            database.executescript("PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON")
            self._file = self._file_at_path()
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
                self._latest = None
                raise
        finally:
            if database.in_transaction:
                self._latest = None
                database.rollback()

    def _file_at_path(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_dev, status.st_ino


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
