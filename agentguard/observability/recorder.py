"""Records calls to a SQLite file, for the `agentguard` command and for replay."""

import errno
import os
import sqlite3
from functools import partial
from pathlib import Path
from typing import Any

from agentguard._support import collector
from agentguard._support.entries import current_session
from agentguard._support.ids import unique_id
from agentguard._support.redaction import describe_error, redact_line
from agentguard._support.values import NO_VALUE
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.events import Event
from agentguard.core.layer import Handler
from agentguard.core.runtime import RUNTIME
from agentguard.core.sync import original
from agentguard.errors import ConfigurationError
from agentguard.observability.endings import (
    IMPLIED_EVENTS,
    attempts_of,
    cost_of,
    ending_of,
    names_of,
    refused_early,
)
from agentguard.observability.payloads import arguments_of, result_of, snapshot
from agentguard.observability.trace_format import Batch, TraceError
from agentguard.observability.trace_writer import TraceWriter, size_of

_NOT_RECORDED = IMPLIED_EVENTS | {"cache_hit", "records_dropped"}
_SMALLEST_FILE = 1_000_000


class Recorder:
    """Where and what to record. Pass it as `configure(record=...)`.

    Args:
        path: The trace file. Several processes on one machine may share it.
        arguments: Also record arguments, with secrets redacted.
        results: Also record results, with secrets redacted.
        max_bytes: The file's size cap. Near it, the oldest records make room.
        max_queued: Calls that may wait to be written; more are dropped and counted.
    """

    @settings.checked
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        arguments: bool = False,
        results: bool = False,
        max_bytes: int = 500_000_000,
        max_queued: int = 200_000,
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
        self._writer = TraceWriter(
            self.path,
            settings.count("max_bytes", max_bytes, minimum=_SMALLEST_FILE),
            settings.count("max_queued", max_queued),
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
        self._writer.is_in_use = True
        RUNTIME.attach(**self._hooks)

    def detach(self) -> None:
        RUNTIME.detach(**self._hooks)
        self._writer.is_in_use = False

    async def _watch(self, call: ToolCall, proceed: Handler) -> Any:
        arguments = snapshot(arguments_of(call)) if self.arguments else None
        time, began = RUNTIME.clock.wall(), RUNTIME.clock.now()
        try:
            value = await proceed(call)
        except BaseException as error:
            collector.safely(partial(self._record, call, time, began, error, arguments, None))
            raise
        result = result_of(call, value) if self.results else NO_VALUE
        self._record(
            call, time, began, None, arguments, None if result is NO_VALUE else snapshot(result)
        )
        return value

    def _record(
        self,
        call: ToolCall,
        time: float,
        began: float,
        error: BaseException | None,
        arguments: tuple[Any, int] | None,
        result: tuple[Any, int] | None,
    ) -> None:
        outcome, code = ending_of(call, error)
        tenant, session = names_of(call.session)
        attempts = call.attempts
        unfinished = attempts[-1].unfinished if attempts else None
        row = (
            int(time * 1e6),
            int((RUNTIME.clock.now() - began) * 1e6),
            call.call_id,
            "" if call.parent is None else call.parent.call_id,
            tenant,
            session,
            call.tool.name,
            outcome,
            code,
            attempts_of(call),
            cost_of(call),
            1 if len(attempts) > 1 or unfinished else 0,
            "" if error is None else describe_error(original(error)),
            arguments,
            result,
        )
        self._writer.put(self._writer.calls, row, size_of(row) if arguments or result else 0)
        if unfinished is not None:
            self._follow_cost(call)

    def _hear(self, event: Event) -> None:
        if event.name == "call_succeeded":
            return
        call = event.call
        names = names_of(call.session if call else current_session())
        if tool := refused_early(event):
            self._record_refusal(event, tool, names)
            return
        if event.name in _NOT_RECORDED:
            return
        where = (call.call_id if call else "", *names)
        row = (int(event.time * 1e6), *where, event.tool_name, event.name, dict(event.data))
        self._writer.put(self._writer.events, row)
        if call is not None and event.name == "retrying":
            self._follow_cost(call)

    def _record_refusal(self, event: Event, tool: str, names: tuple[str, str]) -> None:
        code = event.data["code"]
        error = event.data.get("error") or redact_line(f"{code}: '{event.tool_name}'")
        call = (int(event.time * 1e6), 0, unique_id(), "", *names, tool)
        self._writer.put(self._writer.calls, (*call, "refused", code, 0, 0, 0, error, None, None))

    def _follow_cost(self, call: ToolCall) -> None:
        """An open stream or an abandoned thread settles its cost after the call has returned."""

        async def settled(*_: object) -> None:
            self._writer.put(self._writer.costs, (call.call_id, cost_of(call)))

        if (attempt := call.attempt) and attempt.unfinished is not None:
            attempt.unfinished.add(settled)


def _is_out_of_room(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    return is_full or code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
