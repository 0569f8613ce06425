"""Carries rows from the calls to the trace file, on a thread of its own."""

import atexit
import collections
import json
import logging
import os
import threading
import time
import weakref
from pathlib import Path
from typing import Any

from agentguard._support.locking import LOCK
from agentguard._support.redaction import describe_error
from agentguard.core.events import emit
from agentguard.observability import trace_format
from agentguard.observability.payloads import redacted
from agentguard.observability.trace_format import Batch

_PAUSE = 0.1
_IDLE = 60.0
"""Seconds that the thread stays without work. Starting it costs a call as much as ten records."""

_BATCH_SIZE = 50_000
_MAX_QUEUED_SIZE = 50_000_000
"""Roughly the characters of arguments and results that may wait."""

_WARN_EVERY = 60.0
_PATIENCE = 30.0
"""Seconds for which another process may hold the file before rows are dropped."""

_WRITERS: "weakref.WeakSet[TraceWriter]" = weakref.WeakSet()
_WRITING = threading.RLock()
"""Held across `fork`: a child must not inherit SQLite's locks from a thread that it lacks."""

_is_exiting = False


class TraceWriter:
    """Queues rows, and never makes its caller wait or fail.

    Attributes:
        dropped: Rows that this process could not write.
    """

    def __init__(self, path: Path, max_bytes: int, max_queued: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._max_queued = max_queued
        self.is_in_use = False
        self.start_afresh()
        with LOCK:
            _WRITERS.add(self)

    def start_afresh(self) -> None:
        self.calls: collections.deque[Any] = collections.deque()
        self.events: collections.deque[Any] = collections.deque()
        self.costs: collections.deque[Any] = collections.deque()
        self.dropped = 0
        self._dropped_in_file = self._dropped_in_log = 0
        self._queued_size = 0
        self._cause = ""
        self._warn_after = 0.0
        self._is_running = False

    def put(self, queue: collections.deque[Any], row: tuple[Any, ...], size: int = 0) -> None:
        if len(queue) < self._max_queued and (not size or self._make_room(size)):
            queue.append(row)
        else:
            self.drop(1, "the queue is full")
        if not self._is_running:
            self._start()

    def drop(self, count: int, cause: str) -> None:
        with LOCK:
            self.dropped += count
            self._cause = cause

    def flush(self) -> None:
        """Write what is queued now, on this thread."""
        with _WRITING:
            queued = max(len(self.calls), len(self.events), len(self.costs))
            for _ in range(queued // _BATCH_SIZE + 1):
                self._write_batch()
        self._warn(now=True)

    def _make_room(self, size: int) -> bool:
        with LOCK:
            fits = self._queued_size + size <= _MAX_QUEUED_SIZE
            self._queued_size += size * fits
        return fits

    def _start(self) -> None:
        with LOCK:
            if self._is_running:
                return
            self._is_running = not _is_exiting
        if self._is_running:
            try:
                # No daemon: a multiprocessing child skips atexit, but does wait for its threads.
                threading.Thread(target=self._run, name="agentguard-recorder", daemon=False).start()
                return
            except RuntimeError:  # The interpreter is shutting down, or has no thread to spare.
                self._is_running = False
        self.flush()

    def _run(self) -> None:
        worked_at = time.monotonic()
        while True:
            if len(self.calls) < _BATCH_SIZE:
                time.sleep(_PAUSE)
            if self._has_work:
                worked_at = time.monotonic()
                with _WRITING:
                    self._write_batch()
            self._warn(now=False)
            if not threading.main_thread().is_alive() and _only_we_remain():
                self._is_running = False
                _finish()  # A daemon thread that goes on calling must not hold up the exit.
                return
            if not self.is_in_use or time.monotonic() > worked_at + _IDLE:
                with LOCK:
                    # Cleared before the look, so that a row that comes after it starts a thread.
                    self._is_running = False
                    if not self._has_work:
                        return
                    self._is_running = True

    @property
    def _has_work(self) -> bool:
        return bool(self.calls or self.events or self.costs)

    def _write_batch(self) -> None:
        settled = len(self.costs)
        calls, events = self._take_calls(), self._take(self.events)
        # A cost must follow its call, which was queued before it.
        is_caught_up = len(calls) < _BATCH_SIZE
        costs = dict(self.costs.popleft() for _ in range(settled if is_caught_up else 0))
        dropped = self.dropped - self._dropped_in_file
        if not (calls or events or costs or dropped):
            return
        try:
            calls = [_encoded(row) if row[-1] or row[-2] else row for row in calls]
            events = [(*row[:-1], json.dumps(row[-1], default=str)) for row in events]
            self.append(Batch(calls, events, list(costs.items()), dropped))
            self._dropped_in_file += dropped
        except Exception as error:
            lost = len(calls) + len(events) + len(costs)
            if trace_format.is_busy(error):  # The rest would wait as long, batch after batch.
                while rest := self._take_calls() + self._take(self.events):
                    lost += len(rest)
            self.drop(lost, describe_error(error))

    def append(self, batch: Batch) -> None:
        """Write the batch, waiting while another process holds the file."""
        gives_up_at = time.monotonic() + _PATIENCE
        while True:
            try:
                with _WRITING:
                    return trace_format.append(self._path, batch, self._max_bytes)
            except Exception as error:
                if not trace_format.is_busy(error) or time.monotonic() >= gives_up_at:
                    raise
            time.sleep(0.01)

    def _take_calls(self) -> list[Any]:
        calls = self._take(self.calls)
        if self._queued_size:
            self._make_room(-sum(map(size_of, calls)))
        return calls

    def _take(self, queue: collections.deque[Any]) -> list[Any]:
        return [queue.popleft() for _ in range(min(len(queue), _BATCH_SIZE))]

    def _warn(self, *, now: bool) -> None:
        with LOCK:
            count = self.dropped - self._dropped_in_log
            if not count or not (now or time.monotonic() >= self._warn_after):
                return
            self._dropped_in_log = self.dropped
            self._warn_after = time.monotonic() + _WARN_EVERY
        emit("records_dropped", None, logging.WARNING, count=count, cause=self._cause)


def size_of(call: tuple[Any, ...]) -> int:
    """A call's row ends in the snapshots of its arguments and its result, or None for each."""
    arguments, result = call[-2:]
    return (arguments[1] if arguments else 0) + (result[1] if result else 0)


def _encoded(call: tuple[Any, ...]) -> tuple[Any, ...]:
    arguments, result = call[-2:]
    return *call[:-2], arguments and _as_json(arguments[0]), result and _as_json(result[0])


def _as_json(data: Any) -> Any:
    """SQLite stores a list or an object as its JSON text by itself, and anything else bare."""
    data = redacted(data)
    return data if type(data) in (dict, list) else json.dumps(data)


def _only_we_remain() -> bool:
    return all(
        thread.daemon or not thread.is_alive() or thread.name == "agentguard-recorder"
        for thread in threading.enumerate()
    )


@atexit.register
def _finish() -> None:
    global _is_exiting
    _is_exiting = True
    with LOCK:
        writers = list(_WRITERS)
    for writer in writers:
        writer.flush()


def _start_child() -> None:
    _WRITING.release()
    for writer in list(_WRITERS):
        writer.start_afresh()  # What is queued is the parent's to write.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_WRITING.acquire, after_in_parent=_WRITING.release, after_in_child=_start_child
    )
