"""The layout of a trace file, and the one place that writes it."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

APPLICATION_ID = 0x41477472
VERSION = 1

BUSY_SECONDS = 5.0

# Times are microseconds, since the epoch where they are moments. Money is trillionths of a dollar.
CALL_COLUMNS = (
    "time", "duration", "call_id", "parent_id", "tenant", "session", "tool", "outcome", "code",
    "attempts", "cost", "provisional", "error", "arguments", "result",
)  # fmt: skip
EVENT_COLUMNS = ("time", "call_id", "tenant", "session", "tool", "name", "data")

_SCHEMA = (
    f"CREATE TABLE calls ({', '.join(CALL_COLUMNS)})",
    f"CREATE TABLE events ({', '.join(EVENT_COLUMNS)})",
    "CREATE TABLE losses (dropped, pruned)",
    "INSERT INTO losses VALUES (0, 0)",
    "CREATE INDEX provisional_calls ON calls (call_id) WHERE provisional",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_PIECE = 500
"""Rows encoded in one go, during which no other thread can run."""

_FULL_AT = 0.75
"""The share of the size cap past which old rows go. The rest is room for the next batch."""


class TraceError(Exception):
    """A trace file is missing, damaged, or not one that this version reads."""


class Batch(NamedTuple):
    calls: Sequence[Sequence[Any]] = ()
    events: Sequence[Sequence[Any]] = ()
    costs: Sequence[tuple[str, int]] = ()
    """The ids and final costs of calls that were recorded with a provisional one."""
    dropped: int = 0


def check_format(database: sqlite3.Connection, path: Path) -> bool:
    """Return whether the file is a trace, or False if it is still blank."""
    owner, version, tables = database.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if not (owner or version or tables):
        return False
    if owner != APPLICATION_ID:
        raise TraceError(f"'{path}' is a database, but not an agentguard trace")
    if version != VERSION:
        raise TraceError(
            f"'{path}' is a trace of format {version}, and this agentguard knows format {VERSION}"
        )
    return True


def is_busy(error: BaseException) -> bool:
    """Whether another process holds the file, so that a later try may succeed."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def append(path: Path, batch: Batch, max_bytes: int) -> None:
    """Add the batch to the file, whole or not at all. A file that is not there is made.

    The connection lasts for one batch, so that none crosses a `fork` or outlives a moved file.
    """
    if not path.exists():  # SQLite would let every user of the machine read it.
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    connection = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)
    with contextlib.closing(connection) as database:
        if not check_format(database, path):
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("BEGIN IMMEDIATE")
            for statement in () if check_format(database, path) else _SCHEMA:
                database.execute(statement)
            database.execute("COMMIT")
        database.executescript("PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE")
        for table, rows in (("calls", batch.calls), ("events", batch.events)):
            _insert(database, table, rows, max_bytes)
        if batch.costs:
            database.execute(
                "UPDATE calls SET cost = json_extract(value, '$[1]') FROM json_each(?)"
                " WHERE provisional AND call_id = json_extract(value, '$[0]')",
                (json.dumps(batch.costs),),
            )
        if batch.dropped:
            database.execute("UPDATE losses SET dropped = dropped + ?", (batch.dropped,))
        database.execute("COMMIT")


def _insert(
    database: sqlite3.Connection, table: str, rows: Sequence[Sequence[Any]], max_bytes: int
) -> None:
    # One statement for all rows. `executemany` gives up the interpreter's lock for each row, and
    # beside a busy thread it then waits 5 ms to get it back.
    if not rows:
        return
    pieces = (rows[start : start + _PIECE] for start in range(0, len(rows), _PIECE))
    text = f"[{','.join(_to_json(piece)[1:-1] for piece in pieces)}]"
    if len(text) > max_bytes / 10 and len(rows) > 1:
        _insert(database, table, rows[: len(rows) // 2], max_bytes)
        _insert(database, table, rows[len(rows) // 2 :], max_bytes)
        return
    values = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(len(rows[0])))
    # The OFFSET keeps the subquery apart, so that a row's text is made once, not for each column.
    source = "SELECT value FROM json_each(?) LIMIT -1 OFFSET 0"
    database.execute(f"INSERT INTO {table} SELECT {values} FROM ({source})", (text,))
    while _bytes_used(database) > max_bytes * _FULL_AT and _prune(database):
        pass


def _bytes_used(database: sqlite3.Connection) -> int:
    (used,) = database.execute(
        "SELECT (page_count - freelist_count) * page_size"
        " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    ).fetchone()
    return int(used)


def _prune(database: sqlite3.Connection) -> bool:
    """Delete the oldest twentieth of the calls and of the events. Return False if there is none."""
    calls, events = (
        database.execute(
            f"DELETE FROM {table} WHERE rowid <= (SELECT min(rowid) FROM {table}) * 0.95"
            f" + (SELECT max(rowid) FROM {table}) * 0.05 + 0.5"
        ).rowcount
        for table in ("calls", "events")
    )
    database.execute("UPDATE losses SET pruned = pruned + ?", (calls,))
    return bool(calls or events)
