"""Runs each batch as one transaction, in two round trips: lock and read, then write and commit."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from agentguard.errors import ConfigurationError
from agentguard.stores.base import Step
from agentguard.stores.history import MARK
from agentguard.stores.postgres import connections
from agentguard.stores.postgres.connections import Connection, StatementFailed
from agentguard.stores.sql import Request, SqlTransport, Work, Write
from agentguard.stores.transport import FORMAT
from agentguard.stores.urls import Address

# Rows are found by a digest, since an index takes no long key.
_SCHEMA = (
    "BEGIN",
    "SELECT pg_advisory_xact_lock(hashtext('agentguard_states'))",
    """CREATE TABLE IF NOT EXISTS agentguard_states (id uuid PRIMARY KEY,
        key text COLLATE "C" NOT NULL, format integer NOT NULL,
        expires double precision NOT NULL, state text NOT NULL) WITH (fillfactor = 70)""",
    "CREATE INDEX IF NOT EXISTS agentguard_states_by_expiry ON agentguard_states (expires)",
    "COMMIT",
)
_CLOCK = "extract(epoch FROM clock_timestamp())"
# A worker that freezes inside its transaction is cut off, so that its locks are freed.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {0};
    SET LOCAL idle_in_transaction_session_timeout = {0}"""
_PUT = "INSERT INTO agentguard_states VALUES {} ON CONFLICT (id) DO UPDATE SET "
# It locks the rows that exist, without writing them, and holds the place of the others.
_LOCK = _PUT + "format = 0 WHERE false"
_SAVE = _PUT + "format = excluded.format, expires = excluded.expires, state = excluded.state"
_LOAD_SMALL = """SELECT key, format, expires, CASE WHEN octet_length(state) < 32768 THEN state END
    FROM agentguard_states WHERE id IN ({})"""
_LOAD = "SELECT state FROM agentguard_states WHERE id = {}"
_SWEEP = """DELETE FROM agentguard_states WHERE id IN (SELECT id FROM agentguard_states
    WHERE expires <= {} ORDER BY expires LIMIT {} FOR UPDATE SKIP LOCKED)"""
_KEYS = "SELECT key FROM agentguard_states WHERE starts_with(key, {}) AND expires > {} ORDER BY key"
_SWEPT_FOR_EACH_NEW_ROW = 8

_inherited: list[Connection] = []
"""A forked child keeps these for good, since closing one would end its parent's session."""


class PostgresTransport(SqlTransport):
    _connection: Connection | None = None
    _in_doubt: Work | None

    def __init__(self, address: Address) -> None:
        self.timeout = address.timeout
        self._prefix = address.prefix
        self._options = options = connections.options_of(address.place, address.timeout)
        server = f"{options.get('host', 'localhost')}:{options.get('port', 5432)}"
        self.label = f"postgresql://{server}/{options.get('dbname', '')}"
        self.password = options.get("password") or os.environ.get("PGPASSWORD")
        self._begin = _BEGIN.format(max(1, round(address.timeout * 1000)))
        super().__init__()

    def connect(self) -> None:
        self.close()
        self._connection = Connection(self._options, self.timeout)
        with self._exchange() as connection:
            if connection.run("SELECT to_regclass('agentguard_states')") == [[None]]:
                connection.run(*_SCHEMA)

    def send(self, number: int, requests: Sequence[Request]) -> list[Any]:
        self._in_doubt = None
        steps = [step for own, _ in requests for step in own]
        keys = {MARK, self._receipt, *(step.cell.key for step in steps)}
        locked = {step.cell.key for step in steps if not _seldom_writes(step)}
        with self._exchange() as connection:
            while True:
                rows = self._open(connection, keys, locked and locked | {self._receipt})
                work = self._work_out(rows, number, requests)
                if (changed := {write.key for write in work.writes}) <= locked:
                    break
                connection.run("ROLLBACK")
                locked |= changed
            if work.writes:
                self._in_doubt = work
                added = len((locked | {self._receipt}) - rows.found.keys())
                connection.run(*self._saving(connection, work, rows.now, added))
            else:
                connection.run("ROLLBACK")
        return self._committed(work)

    def recall(self, number: int, requests: Sequence[Request]) -> list[Any] | None:
        with self._exchange() as connection:
            # The batch holds this lock until it has been committed or rolled back.
            latest = self._open(connection, [self._receipt], [self._receipt]).load(self._receipt)
            connection.run("ROLLBACK")
        work = self._in_doubt
        return self._committed(work) if work and latest == str(number) else None

    def keys(self, prefix: str) -> list[str]:
        with contextlib.closing(Connection(self._options, self.timeout)) as connection:
            try:
                rows = connection.run(_KEYS.format(connection.literal(self._name(prefix)), _CLOCK))
            except StatementFailed as error:
                self._require_rights(error)
                if error.sqlstate != connections.NO_TABLE:
                    raise
                return []
        keys = (str(key).removeprefix(self._prefix).replace("%00", "\0") for (key,) in rows)
        return [key for key in keys if not key.startswith("~")]

    def close(self) -> None:
        connection, self._connection, self.is_connected = self._connection, None, False
        if connection is not None:
            connection.close()

    def start_afresh(self) -> None:
        super().start_afresh()
        if self._connection is not None:
            _inherited.append(self._connection)
        self._connection = self._in_doubt = None
        self.is_connected = False

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[Connection]:
        """One that is cut short is never continued. Hanging up ends its transaction."""
        assert self._connection is not None
        self.is_connected = False
        try:
            yield self._connection
        except BaseException as error:
            self.close()
            self._require_rights(error)
            raise
        self.is_connected = True

    def _require_rights(self, error: BaseException) -> None:
        if isinstance(error, StatementFailed) and error.sqlstate in connections.DENIED:
            raise ConfigurationError(
                f"{self.label} refuses the store's user ({self.explain(error)}); GRANT it SELECT, "
                "INSERT, UPDATE and DELETE on agentguard_states, or CREATE on the schema if that "
                "table has yet to be made"
            ) from None

    def _open(
        self, connection: Connection, keys: Collection[str], locked: Collection[str]
    ) -> "_Rows":
        statements = [self._begin]
        if locked:  # All lock in one order, so that none can deadlock.
            blanks = (self._row(connection, Write(key, 0, "", True)) for key in sorted(locked))
            statements.append(_LOCK.format(",".join(blanks)))
        names = {self._name(key): key for key in keys}
        *found, (now,) = connection.run(
            *statements, _LOAD_SMALL.format(",".join(map(_id_of, names))), f"SELECT {_CLOCK}"
        )
        rows = _Rows(connection, float(str(now)))
        for name, version, expires, text in found:
            if int(str(version)) > FORMAT:
                raise self.too_new(int(str(version)))
            if float(str(expires)) > rows.now:
                rows.found[names[str(name)]] = str(name), text
        return rows

    def _saving(self, connection: Connection, work: Work, now: float, added: int) -> Iterator[str]:
        writes = [*work.writes, self._receipt_for(work)]
        if work.mark is None:  # Breakers and limiters need not wait for the disk.
            yield "SET LOCAL synchronous_commit = off"
        yield _SAVE.format(",".join(self._row(connection, write) for write in writes))
        if added:
            yield _SWEEP.format(repr(now), added * _SWEPT_FOR_EACH_NEW_ROW)
        yield "COMMIT"

    def _row(self, connection: Connection, write: Write) -> str:
        name = self._name(write.key)
        key, text = connection.literal(name), connection.literal(write.text)
        return f"({_id_of(name)},{key},{FORMAT},'{float(write.expires)!r}',{text})"

    def _name(self, key: str) -> str:
        return (self._prefix + key).replace("\0", "%00")


class _Rows:
    def __init__(self, connection: Connection, now: float) -> None:
        self.now = self.real_now = now
        self.found: dict[str, tuple[str, str | None]] = {}
        self._connection = connection

    def load(self, key: str) -> str:
        name, text = self.found.get(key, ("", ""))
        if text is None:  # A large one is read only if the batch gets as far as that.
            text = next(iter(self._connection.run(_LOAD.format(_id_of(name)))), [""])[0]
        return text or ""


def _seldom_writes(step: Step) -> bool:
    """Such a state is first read with no lock, so a breaker does not line up all tenants."""
    return step.operation.__name__ in ("admit", "check_hold", "read", "peek")


@functools.lru_cache(maxsize=1024)
def _id_of(name: str) -> str:
    return f"'{hashlib.sha256(name.encode()).hexdigest()[:32]}'"
