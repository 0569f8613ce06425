"""A connection to Postgres that sends several statements at once, and never waits past a timeout.

It uses psycopg's `pq` module, since a cursor has no timeout for a server that has gone silent.
Nothing is prepared or set outside a transaction, so a pooler may change servers between two.
"""

import math
import selectors
from typing import Any

from agentguard.errors import ConfigurationError

try:
    import psycopg
    from psycopg import conninfo, pq
except ImportError:
    raise ConfigurationError(
        "a Postgres store needs psycopg 3; run `pip install 'psycopg[binary]'`"
    ) from None

NO_TABLE = "42P01"
DENIED = ("42501", "3F000")


class StatementFailed(Exception):
    def __init__(self, message: str, sqlstate: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


def options_of(url: str, timeout: float) -> dict[str, Any]:
    try:
        options = conninfo.conninfo_to_dict(url)
    except psycopg.Error:  # Its message may quote the password.
        raise ConfigurationError(
            "the Postgres URL cannot be read, or has an option that libpq does not know; its "
            "form is postgresql://user:password@host:5432/database"
        ) from None
    defaults = {"application_name": "agentguard", "connect_timeout": math.ceil(timeout)}
    return defaults | options | {"client_encoding": "UTF8"}


class Connection:
    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        self._connection = psycopg.connect(autocommit=True, **options)
        self._wire = self._connection.pgconn
        self._escaping = pq.Escaping(self._wire)
        self._timeout = timeout

    def literal(self, text: str) -> str:
        return self._escaping.escape_literal(text.encode()).decode()

    def run(self, *statements: str) -> list[list[str | None]]:
        """Return the rows that the statements give, as text."""
        wire, rows, failure = self._wire, [], None
        wire.send_query(";".join(statements).encode())
        while wire.flush():
            self._wait(selectors.EVENT_READ | selectors.EVENT_WRITE)
        while True:
            while wire.is_busy():
                self._wait(selectors.EVENT_READ)
            if (result := wire.get_result()) is None:
                break
            if result.status == pq.ExecStatus.FATAL_ERROR:
                message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY)
                sqlstate = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
                text = (message or result.error_message).decode(errors="replace")
                failure = failure or StatementFailed(text, sqlstate.decode())
            for row in range(result.ntuples):
                values = (result.get_value(row, column) for column in range(result.nfields))
                rows.append([None if value is None else value.decode() for value in values])
        if failure is not None:
            raise failure
        return rows

    def close(self) -> None:
        self._connection.close()

    def _wait(self, events: int) -> None:
        # Looked up now, because gevent may have been patched in since the import.
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self._wire.socket, events)
            if not selector.select(self._timeout):
                raise TimeoutError(f"no reply within {self._timeout:g} s")
        self._wire.consume_input()
