"""Records calls to a SQLite file, for the `agentguard` command and for replay."""

import errno
import os
import sqlite3
from pathlib import Path
from typing import Any

from agentguard.core import clock, settings
from agentguard.core.call import NO_VALUE, ToolCall
from agentguard.core.drivers import run_sync
from agentguard.core.errors import ConfigurationError
from agentguard.core.events import AUDIENCE, Event
from agentguard.core.layer import Handler
from agentguard.core.outcomes import original
from agentguard.core.redaction import describe_error
from agentguard.observability.endings import IMPLIED_EVENTS, attempts_of, ending_of, session_of
from agentguard.observability.payloads import arguments_of, result_of
from agentguard.observability.trace_format import Batch, TraceError
from agentguard.observability.trace_writer import TraceWriter

_NOT_RECORDED = IMPLIED_EVENTS | {"cache_hit", "records_dropped"}
_SMALLEST_FILE = 1_000_000


class Recorder:
    """Where and what to record. Pass it as `configure(record=...)`.

    Args:
        path: The trace file. Several processes on one machine may share it.
        arguments: Also record arguments, with secrets redacted.
        results: Also record results, with secrets redacted.
        max_bytes: The file's size cap. Near it, the oldest records make room.
        max_queued: Calls that may wait to be written; more are dropped and counted. By default
            200,000, or 20,000 with arguments or results.
    """

    @settings.checked
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        arguments: bool = False,
        results: bool = False,
        max_bytes: int = 500_000_000,
        max_queued: int | None = None,
    ) -> None:
        if (
            not isinstance(path, str | os.PathLike)
            or path in ("", ":memory:")
            or "://" in str(path)
        ):
            raise settings.invalid("record", "the path of a file, such as 'traces.db'", path)
        self.path = Path(path).expanduser().absolute()
        self.arguments = settings.flag("arguments", arguments)
        self.results = settings.flag("results", results)
        has_payloads = arguments or results
        if max_queued is None:
            max_queued = 20_000 if has_payloads else 200_000
        self._blank = NO_VALUE if has_payloads else None
        self._writer = TraceWriter(
            self.path,
            settings.count("max_bytes", max_bytes, minimum=_SMALLEST_FILE),
            settings.count("max_queued", max_queued),
            has_payloads,
        )
        self._hooks: dict[str, Any] = {"listener": self._hear, "watcher": self._watch}

    @property
    def dropped(self) -> int:
        """How many records this process has lost to a full queue or a file it could not write."""
        return self._writer.dropped

    def flush(self) -> None:
        """Write what is waiting, and return when it is in the file."""
        self._writer.flush()

    def prepare(self) -> None:
        """Make the file, so that a wrong path is found at start-up."""
        try:
            self._writer.append(Batch())
        except (OSError, sqlite3.Error, TraceError) as error:
            if not _is_out_of_room(error):  # That must not keep the program from starting.
                cause = getattr(error, "strerror", None) or error
                raise ConfigurationError(f"cannot record to '{self.path}': {cause}") from None

    def attach(self) -> None:
        AUDIENCE.add(**self._hooks)

    def detach(self) -> None:
        AUDIENCE.remove(**self._hooks)

    async def _watch(self, call: ToolCall, proceed: Handler) -> Any:
        arguments = arguments_of(call) if self.arguments else self._blank
        time, began = clock.wall(), clock.now()
        try:
            value = await proceed(call)
        except BaseException as error:
            self._record(call, time, began, error, arguments, self._blank)
            raise
        result = result_of(call, value) if self.results else self._blank
        self._record(call, time, began, None, arguments, result)
        return value

    def _record(
        self,
        call: ToolCall,
        time: float,
        began: float,
        error: BaseException | None,
        arguments: Any,
        result: Any,
    ) -> None:
        outcome, code = ending_of(call, error)
        tenant, session = session_of(call)
        row = (
            int(time * 1e6),
            int((clock.now() - began) * 1e6),
            call.call_id,
            "" if call.parent is None else call.parent.call_id,
            tenant,
            session,
            call.tool.name,
            outcome,
            code,
            attempts_of(call),
            call.cost,
            1 if call.retry or call.unfinished else 0,
            "" if error is None else describe_error(original(error)),
            arguments,
            result,
        )
        self._writer.put(self._writer.calls, row)
        if call.unfinished is not None:
            self._follow_cost(call)

    def _hear(self, event: Event) -> None:
        if event.name in _NOT_RECORDED:
            return
        call = event.call
        where = (call.call_id, *session_of(call)) if call else ("", "", "")
        row = (int(event.time * 1e6), *where, event.tool_name, event.name, dict(event.data))
        self._writer.put(self._writer.events, row)
        if call is not None and event.name == "retrying":
            self._follow_cost(call)

    def _follow_cost(self, call: ToolCall) -> None:
        """An open stream or an abandoned thread settles its cost after the call has returned."""

        async def settled(*_: object) -> None:
            self._writer.put(self._writer.costs, (call.call_id, call.cost))

        if call.unfinished is not None:
            run_sync(call.unfinished.then(settled))


def _is_out_of_room(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    return is_full or code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
