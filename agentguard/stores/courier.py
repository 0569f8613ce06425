"""Gets each command to a shared store and its reply back, for threads and event loops alike.

A caller that finds the line free uses it itself. Everything else is left to one thread, which
also tries again after an outage and renews leases.
"""

import contextlib
import math
import os
import queue
import threading
import types
from collections.abc import Callable, Generator
from time import monotonic, sleep
from typing import Any

from agentguard.stores.commands import Command, TaskWaiter, ThreadWaiter
from agentguard.stores.outbox import GRACE, Outbox
from agentguard.stores.transport import Transport

_RETRY_AFTER = 0.2
_RETIRE_AFTER = 30.0


class Courier:
    """The line is the right to use the transport, which one thread has at a time."""

    def __init__(self, transport: Transport, renew_every: float) -> None:
        self.outbox = Outbox(transport)
        self._transport = transport
        self._renew_every = renew_every
        self._renewals: set[Callable[[], None]] = set()
        self._line = threading.RLock()
        self._line_holder = 0
        self._on_duty = threading.Lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_closed = False

    async def deliver(self, command: Command, loop: Any, limit: float | None) -> None:
        """Return once the command is settled, the store has stalled, or `limit` seconds are up.

        With no `loop` this blocks, and never suspends.
        """
        outbox = self.outbox
        is_idle = outbox.is_idle()
        if not (is_idle or command.must_arrive) and outbox.is_stalled():
            return
        gives_up_at = math.inf if limit is None else monotonic() + max(limit, GRACE)
        try:
            if is_idle and loop is not None:
                await self._send_from_loop(command, loop)
            else:
                outbox.fresh.append(command)
                if is_idle and (limit is None or limit > self._transport.timeout):
                    self._with_line(outbox.attempt)
        finally:
            if outbox:
                self.ring()
        # The garbage collector may close a stream in the very thread that holds the line.
        if command.is_settled or self._line_holder == threading.get_ident():
            return
        command.waiter = waiter = ThreadWaiter() if loop is None else TaskWaiter(loop)
        since = monotonic()
        while not command.is_settled:
            if (seconds := min(outbox.patience(since), gives_up_at - monotonic())) <= 0:
                return
            await waiter.wait(seconds)

    def post(self, command: Command, *, first: bool = False) -> None:
        """Send a command that nobody waits for."""
        (self.outbox.overdue.appendleft if first else self.outbox.fresh.append)(command)
        self.ring()

    def repeat(self, renew: Callable[[], None]) -> Callable[[], None]:
        """Call `renew` several times in each lease. Return a function that stops that."""
        self._renewals.add(renew)
        self._summon()
        return lambda: self._renewals.discard(renew)

    def ring(self) -> None:
        if self._bell.empty():
            self._bell.put(None)
        self._summon()

    def flush(self) -> int:
        """Wait, for at most the timeout, until all is sent. Return how much is not."""
        gives_up_at = monotonic() + self._transport.timeout
        while (self.outbox or self._line_holder) and monotonic() < gives_up_at:
            self.ring()
            sleep(0.01)
        self._with_line(self._transport.close)  # SQLite then folds its log into the one file.
        return len(self.outbox)

    def close(self) -> None:
        self._is_closed = True
        self._bell.put(None)
        with self._line:
            self._transport.close()

    async def _send_from_loop(self, command: Command, loop: Any) -> None:
        """Spare a lone task two changes of thread.

        It does not hold the line while it waits, so a loop that stops or blocks holds nobody up.
        """
        outbox = self.outbox
        outbox.fresh.append(command)
        if not self._with_line(outbox.start, command):
            return
        await _next_turn()  # A server on this machine has often answered by then.
        command.waiter = waiter = TaskWaiter(loop)
        if (descriptor := self._with_line(outbox.collect, command, True)) is not None:
            try:
                await waiter.wait_until_readable(descriptor, GRACE)
            finally:
                os.close(descriptor)
            self._with_line(outbox.collect, command, False)

    def _with_line(self, work: Callable[..., Any], *arguments: Any, wait: bool = False) -> Any:
        """Return what the work does, or None if someone else has the line."""
        if self._line_holder == (me := threading.get_ident()):
            return None
        try:  # Taken inside, so that a KeyboardInterrupt cannot leave it taken for good.
            if not self._line.acquire(wait):
                return None
            self._line_holder = me
            return work(*arguments)
        finally:
            if self._line_holder == me:
                self._line_holder = 0
            try:  # noqa: SIM105 - an interrupt could come while suppress() is entered.
                self._line.release()
            except RuntimeError:  # It was someone else's.
                pass

    def _summon(self) -> None:
        if not (self._is_closed or self._on_duty.locked()):
            try:
                threading.Thread(target=self._serve, name="agentguard-store", daemon=True).start()
            except RuntimeError:  # The interpreter is shutting down, or has no threads left.
                self._with_line(self.outbox.attempt)

    def _serve(self) -> None:
        if not self._on_duty.acquire(blocking=False):
            return
        try:
            self._work_until_idle()
        finally:
            self._on_duty.release()
        if self.outbox or self._renewals:  # Came in as we were leaving.
            self._summon()

    def _work_until_idle(self) -> None:
        outbox = self.outbox
        busy_at = monotonic()
        renew_at = busy_at + self._renew_every
        while not self._is_closed:
            now = monotonic()
            if outbox or self._renewals:
                busy_at = now
            elif now > busy_at + _RETIRE_AFTER:
                return
            if now >= renew_at:
                renew_at = now + self._renew_every
                for renew in self._renewals.copy():
                    renew()
            if outbox:
                self._with_line(outbox.attempt, wait=True)
            if not outbox or (outbox.failures > 1 and not outbox.fresh):
                pause = min(_RETRY_AFTER if outbox else _RETIRE_AFTER, renew_at - monotonic())
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=max(pause, 0))


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    """What `asyncio.sleep(0)` does, without loading asyncio into programs that have no loop."""
    yield
