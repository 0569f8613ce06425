"""Runs a sync attempt on a worker thread, so that the caller can leave when it is late.

A thread cannot be stopped safely. A late one is abandoned: it runs to its end, unheard.
"""

import collections
import contextlib
import contextvars
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from agentguard._support.locking import LOCK, after_fork
from agentguard._support.redaction import describe_error
from agentguard.core.attempt import STARTED, WAITING, Attempt, Unfinished
from agentguard.core.call import ToolCall, attempt_of, own_time_left
from agentguard.core.events import emit
from agentguard.core.layer import Handler
from agentguard.core.streams import Source, StreamEnded
from agentguard.core.sync import run_sync
from agentguard.core.tool import Tool
from agentguard.errors import ConcurrencyLimitError, ToolTimeoutError

MAX_ABANDONED = 64
"""How many abandoned threads a tool may have before its calls are refused."""

IDLE_SECONDS = 5.0

_idle: list["_Worker"] = []
_abandoned: collections.Counter[str] = collections.Counter()
after_fork(_idle.clear)
after_fork(_abandoned.clear)


class _Job:
    """One attempt, or one item of a stream."""

    __slots__ = (
        "attempt",
        "call",
        "context",
        "done",
        "error",
        "has_ended",
        "inner",
        "ticket",
        "value",
    )

    def __init__(
        self, call: ToolCall, attempt: Attempt, inner: Handler, context: contextvars.Context
    ) -> None:
        self.attempt = attempt
        self.call = call
        self.inner = inner
        self.context = context
        self.value: Any = None
        self.error: BaseException | None = None
        self.has_ended = False
        self.ticket = [True]
        """Whoever pops it decides: the worker that it runs, or the caller that it does not."""
        self.done = threading.Lock()
        self.done.acquire()

    def run(self) -> Unfinished | None:
        """Return what waits for its end, if the caller has left meanwhile."""
        try:
            self.ticket.pop()
            self.value = self.context.run(_run, self.inner, self.call)
        except BaseException as error:
            self.error = error
        with LOCK:
            self.has_ended = True
            return self.attempt.unfinished

    def withdraw(self) -> bool:
        """Keep an interrupted caller's job from starting. Return False if it is too late."""
        try:
            return self.ticket.pop()
        except IndexError:
            return False


def _run(inner: Handler, call: ToolCall) -> Any:
    return run_sync(inner(call))


class _Worker:
    """A daemon thread that takes one job at a time, and retires when it has been idle a while."""

    def __init__(self) -> None:
        self._job: _Job | None = None
        self._has_job = threading.Lock()
        self._has_job.acquire()
        threading.Thread(target=self._serve, name="agentguard-worker", daemon=True).start()

    def give(self, job: _Job) -> None:
        self._job = job
        self._has_job.release()

    def rest(self) -> None:
        _idle.append(self)

    def _serve(self) -> None:
        while True:
            if self._has_job.acquire(True, IDLE_SECONDS):
                self._work()
                continue
            with contextlib.suppress(ValueError):  # A caller has just taken us, or a stream has.
                _idle.remove(self)
                return

    def _work(self) -> None:
        job, self._job = self._job, None
        assert job is not None
        unfinished = job.run()
        if unfinished is not None:
            _finish_late(job, unfinished)
        if job.attempt.source is None:
            self.rest()
        job.done.release()


def abandon_when_late(
    inner: Handler,
    start: Callable[[ToolCall, Attempt], float],
    expire: Callable[[ToolCall, Attempt], ToolTimeoutError],
) -> Handler:
    async def run(call: ToolCall) -> Any:
        if sys.is_finalizing():  # The workers are gone, and an open stream is being closed.
            return await inner(call)
        tool, attempt = call.tool, attempt_of(call)
        if _abandoned and not attempt.has_yielded and _abandoned[tool.id] >= MAX_ABANDONED:
            raise _too_many_abandoned(tool)
        time_left: float | None = start(call, attempt)
        worker, context = _thread_for(attempt.source)
        job = _Job(call, attempt, inner, context)
        try:
            worker.give(job)
            while time_left and not job.done.acquire(True, min(time_left, 86_400)):
                time_left = own_time_left(call, attempt)  # Its clock may have been stopped.
        except BaseException:
            if not job.withdraw():
                _abandon(job)
            raise
        if not time_left and _abandon(job):
            raise expire(call, attempt)
        attempt.ends_at = None
        if job.error is None:
            return job.value
        try:
            raise job.error
        finally:
            job.error = None  # The error's traceback leads back to the job.

    return run


def _thread_for(source: Source | None) -> tuple[_Worker, contextvars.Context]:
    if source is not None and source.thread is not None:
        return source.thread  # type: ignore[no-any-return]
    try:
        worker = _idle.pop()
    except IndexError:  # Nobody waits for a worker: a healthy call must not queue behind hung ones.
        worker = _Worker()
    thread = worker, contextvars.copy_context()
    if source is not None:  # A generator may hold things that belong to its thread or context.
        source.thread, source.on_close = thread, worker.rest
    return thread


def _abandon(job: _Job) -> bool:
    """Leave the job running. Return False if it has ended after all."""
    attempt = job.attempt
    with LOCK:
        if job.has_ended:
            return False
        attempt.unfinished = Unfinished()
        _abandoned[job.call.tool.id] += 1
    if attempt.stage == WAITING:  # The worker has not begun yet, but it will.
        attempt.stage = STARTED
    return True


def _finish_late(job: _Job, unfinished: Unfinished) -> None:
    tool_id = job.call.tool.id
    with LOCK:
        _abandoned[tool_id] -= 1
        if not _abandoned[tool_id]:
            del _abandoned[tool_id]
    error = None if isinstance(job.error, StreamEnded) else job.error
    try:
        job.context.run(run_sync, unfinished.finish(job.value, error))
    except Exception as problem:  # There is no caller left to raise it to.
        error = problem
    described = None if error is None else describe_error(error)
    emit("abandoned_call_ended", job.call, logging.INFO, error=described)


def _too_many_abandoned(tool: Tool) -> ConcurrencyLimitError:
    return ConcurrencyLimitError(
        f"'{tool.name}' has {MAX_ABANDONED} timed-out calls that are still running; it takes no "
        "more until one ends. Give the tool's own I/O a timeout",
        tool_name=tool.name,
        max_running=MAX_ABANDONED,
    )
