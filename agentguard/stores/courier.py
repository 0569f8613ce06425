"""Gets each command to a shared store and its reply back, for threads and event loops alike.

A sync caller that finds the line free uses it itself. Everything else is left to one thread, which
also tries again after an outage and renews leases.
"""

import contextlib
import math
import queue
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

from agentguard.stores.commands import Command, TaskWaiter, ThreadWaiter
from agentguard.stores.outbox import GRACE, Outbox
from agentguard.stores.transport import Transport

_RETRY_AFTER = 0.2
_RETIRE_AFTER = 30.0


class Courier:
    def __init__(self, transport: Transport, renew_every: float) -> None:
        self.outbox = Outbox(transport)
        self._transport = transport
        self._renew_every = renew_every
        self._renewals: set[Callable[[], None]] = set()
        self._line = threading.Lock()
        self._line_holder = 0
        self._on_duty = threading.Lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._is_closed = False

    async def deliver(self, command: Command, loop: Any, limit: float | None) -> None:
        """Return once the command is settled, the store has stalled, or `limit` seconds are up.

        With no `loop` this blocks, and never suspends.
        """
        outbox = self.outbox
        if not command.must_arrive and outbox.patience() <= 0:
            return
        has_time = limit is None or limit > self._transport.timeout
        may_send = loop is None and has_time and self._transport.is_connected and not outbox
        outbox.fresh.append(command)
        try:
            if may_send and not outbox.failures:
                self._attempt(wait=False)
        finally:
            if outbox:
                self.ring()
        # The garbage collector may close a stream in the very thread that holds the line.
        if command.is_settled or self._line_holder == threading.get_ident():
            return
        command.waiter = waiter = ThreadWaiter() if loop is None else TaskWaiter(loop)
        gives_up_at = math.inf if limit is None else monotonic() + max(limit, GRACE)
        while not command.is_settled and self._on_duty.locked():
            if (seconds := min(outbox.patience(), gives_up_at - monotonic())) <= 0:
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
        """Wait, for at most the timeout, until nothing is left to send. Return how much is."""
        gives_up_at = monotonic() + self._transport.timeout
        while self.outbox and monotonic() < gives_up_at:
            self.ring()
            sleep(0.01)
        return len(self.outbox)

    def close(self) -> None:
        self._is_closed = True
        self._bell.put(None)
        with self._line:
            self._transport.close()

    def _attempt(self, *, wait: bool) -> None:
        if self._line.acquire(wait):
            try:
                self._line_holder = threading.get_ident()
                self.outbox.attempt()
            finally:
                self._line_holder = 0
                self._line.release()

    def _summon(self) -> None:
        if not self._is_closed and self._on_duty.acquire(blocking=False):
            try:
                threading.Thread(target=self._serve, name="agentguard-store", daemon=True).start()
            except RuntimeError:  # The interpreter is shutting down, or has no threads left.
                self._on_duty.release()
                self._attempt(wait=False)

    def _serve(self) -> None:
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
                self._attempt(wait=True)
            if not outbox or (outbox.failures > 1 and not outbox.fresh):
                pause = min(_RETRY_AFTER if outbox else _RETIRE_AFTER, renew_at - monotonic())
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=max(pause, 0))
