"""Reads a trace file."""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from agentguard.core.usage import to_dollars
from agentguard.observability.trace_format import BUSY_SECONDS, VERSION, TraceError, check_format

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def moment(microseconds: int) -> str:
    """Return a recorded time in ISO 8601, in UTC. Such texts sort in the order of time."""
    return (_EPOCH + timedelta(microseconds=microseconds)).isoformat(timespec="microseconds")


class Trace:
    """The records of one file that pass a filter, as they stood when it was opened.

    Attributes:
        dropped: Records that the file's writers have lost.
        pruned: Old calls that were deleted to keep it under its size cap.
    """

    def __init__(
        self, path: Path, database: sqlite3.Connection, filters: dict[str, Any] | None = None
    ) -> None:
        self.path = path
        self._database = database
        self._filters = filters or {}
        self.dropped, self.pruned = database.execute("SELECT * FROM losses").fetchone()

    def only(self, *, since: datetime | None = None, **equal: str | None) -> "Trace":
        """Return the part from this time on, whose columns have these values. None is any."""
        filters: dict[str, Any] = {f"{column} = ?": value for column, value in equal.items()}
        filters["time >= ?"] = since and (since - _EPOCH) // timedelta(microseconds=1)
        given = {test: value for test, value in filters.items() if value is not None}
        return Trace(self.path, self._database, self._filters | given)

    @contextlib.contextmanager
    def reopened(self) -> Iterator["Trace"]:
        """Give the same part on a connection of its own, for another thread."""
        with open_trace(self.path) as whole:
            yield Trace(self.path, whole._database, self._filters)

    def select(
        self,
        columns: str,
        table: str = "calls",
        rest: str = "",
        values: Sequence[Any] = (),
        within: str = "{}",
    ) -> sqlite3.Cursor:
        """Query the filtered table. `rest` goes on from the WHERE clause; `within` surrounds it."""
        tests = " AND ".join(self._filters) or "TRUE"
        query = within.format(f"SELECT {columns} FROM {table} WHERE {tests} {rest}")
        return self._database.execute(query, (*self._filters.values(), *values))

    def calls(self, rest: str = "ORDER BY rowid", values: Sequence[Any] = ()) -> Iterator[Any]:
        """Yield the calls in their exported form, by default in the order they were written."""
        columns = (
            "time, duration, call_id, parent_id, tenant, session, tool, outcome, code, attempts,"
            " cost, error, arguments, result"
        )
        for row in self.select(columns, "calls", rest, values):
            call = {
                "version": VERSION,
                "type": "call",
                "time": moment(row[0]),
                "tool": row[6],
                "tenant": row[4] or None,
                "session": row[5] or None,
                "call_id": row[2],
                "parent_id": row[3] or None,
                "duration": row[1] / 1e6,
                "attempts": row[9],
                "outcome": row[7],
                "code": row[8] or None,
                "error": row[11] or None,
                "cost": to_dollars(row[10]),
            }
            if row[12] is not None:
                call["arguments"] = json.loads(row[12])
            if row[13] is not None:
                call["result"] = json.loads(row[13])
            yield call

    def events(self, rest: str = "ORDER BY rowid", values: Sequence[Any] = ()) -> Iterator[Any]:
        rows = self.select(
            "time, tool, tenant, session, call_id, name, data", "events", rest, values
        )
        for time, tool, tenant, session, call_id, name, data in rows:
            yield {
                "version": VERSION,
                "type": "event",
                "time": moment(time),
                "tool": tool or None,
                "tenant": tenant or None,
                "session": session or None,
                "call_id": call_id or None,
                "name": name,
                "data": json.loads(data),
            }


@contextlib.contextmanager
def open_trace(file: str | os.PathLike[str]) -> Iterator[Trace]:
    """Open a trace for reading, which holds up no process that is writing to it.

    Raises:
        TraceError: The file is missing, damaged, or not a trace of this format.
    """
    path = Path(file).expanduser()
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise TraceError(f"'{path}' {problem}; configure(record=...) writes a trace")
    # Not mode=ro, which leaves SQLite's two side files behind.
    address = f"{path.absolute().as_uri()}?mode=rw"
    if not os.access(path.absolute().parent, os.W_OK) and not Path(f"{path}-wal").exists():
        address += "&immutable=1"  # Nobody is writing it, and the side files cannot be made.
    try:
        connection = sqlite3.connect(address, timeout=BUSY_SECONDS, uri=True, isolation_level=None)
        with contextlib.closing(connection) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            database.executescript("PRAGMA query_only = 1; PRAGMA threads = 2; BEGIN")
            if not check_format(database, path):
                raise TraceError(f"'{path}' is empty, not an agentguard trace")
            yield Trace(path, database)
    except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
        raise TraceError(f"cannot read '{path}' as an agentguard trace: {error}") from None
