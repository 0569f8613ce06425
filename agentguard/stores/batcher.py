"""Gets each command to a shared store and its reply back, for threads and event loops alike.

A caller that finds the transport free uses it itself. Everything else is left to one thread, which
also tries again after an outage and renews leases.
"""

import contextlib
import math
import threading
import time
import types
from collections.abc import Callable, Generator
from time import monotonic
from typing import Any

from agentguard.stores.commands import Command, TaskWaiter, ThreadWaiter
from agentguard.stores.pending import GRACE, PendingWrites
from agentguard.stores.transport import Transport

_NEARBY = 0.001
"""Seconds within which a server on the same machine or rack answers."""

_RETRY_AFTER = 0.2
_RETIRE_AFTER = 30.0


class Batcher:
    """One thread at a time uses the transport.

    It blocks on no lock that was made in advance. If gevent were patched in later, such a lock
    would take all greenlets for one thread, or stop them all.
    """

    def __init__(self, transport: Transport, renew_every: float) -> None:
        self.pending = PendingWrites(transport)
        self._transport = transport
        self._renew_every = renew_every
        self._renewals: dict[object, Callable[[], None]] = {}
        self._user: dict[None, int] = {}
        self._thread_runs = threading.Lock()
        self._has_news = self._awaits_transport = False
        self._asleep: threading.Lock | None = None
        self._is_closed = False

    async def deliver(self, command: Command, loop: Any, limit: float | None) -> None:
        """Return once the command is settled, the store has stalled, or `limit` seconds are up.

        With no `loop` this blocks, and never suspends.
        """
        pending = self.pending
        is_idle = pending.is_idle()
        if not (is_idle or command.must_arrive) and pending.is_stalled():
            return
        gives_up_at = math.inf if limit is None else monotonic() + max(limit, GRACE)
        try:
            if is_idle and loop is not None and pending.round_trip < _NEARBY:
                await self._send_from_loop(command, loop)
            else:
                pending.fresh.append(command)
                can_block = loop is None and (limit is None or limit > self._transport.timeout)
                if is_idle and can_block:
                    self._with_transport(pending.attempt)
        finally:
            if pending:
                self._wake_thread()
        # A signal handler may make a call in the very thread that is using the transport.
        if command.is_settled or self._user.get(None) == threading.get_ident():
            return
        command.waiter = waiter = ThreadWaiter() if loop is None else TaskWaiter(loop)
        since = monotonic()
        while not command.is_settled:
            if (seconds := min(pending.patience(since), gives_up_at - monotonic())) <= 0:
                return
            await waiter.wait(seconds)

    def post(self, command: Command, *, first: bool = False) -> None:
        """Send a command that nobody waits for."""
        (self.pending.overdue.appendleft if first else self.pending.fresh.append)(command)
        self._wake_thread()

    def repeat(self, owner: object, renew: Callable[[], None]) -> None:
        """Call `renew` several times in each lease."""
        self._renewals[owner] = renew
        self._start_thread()

    def stop_repeating(self, owner: object) -> None:
        self._renewals.pop(owner, None)

    def _wake_thread(self) -> None:
        self._rouse()
        self._start_thread()

    def _rouse(self) -> None:
        self._has_news = True
        if (asleep := self._asleep) is not None and asleep.locked():
            with contextlib.suppress(RuntimeError):  # Another thread was quicker.
                asleep.release()

    def _sleep(self, seconds: float) -> None:
        asleep = threading.Lock()
        asleep.acquire()
        self._asleep = asleep
        if not self._has_news:
            asleep.acquire(timeout=max(seconds, 0))
        self._asleep, self._has_news = None, False

    def flush(self) -> int:
        """Wait, for at most the timeout, until all is sent. Return how much is not."""
        gives_up_at = monotonic() + self._transport.timeout
        while (self.pending or self._user) and monotonic() < gives_up_at:
            self._wake_thread()
            time.sleep(0.01)
        self._with_transport(self._transport.close)  # SQLite then folds its log into the one file.
        return len(self.pending)

    def close(self) -> None:
        self.retire()
        self._rouse()
        while self._user.get(None) not in (None, threading.get_ident()):
            time.sleep(0.001)
        self._transport.close()

    def retire(self) -> None:
        """End the thread. A greenlet, unlike a thread, goes on in a forked child."""
        self._is_closed = True

    async def _send_from_loop(self, command: Command, loop: Any) -> None:
        """Spare a lone task two changes of thread, by looking for the reply between turns.

        It lets go of the transport meanwhile, so a loop that stops or blocks holds nobody up.
        """
        pending = self.pending
        pending.fresh.append(command)
        if self._with_transport(pending.start, command):
            gives_up_at = monotonic() + _NEARBY
            while monotonic() < gives_up_at:
                await _next_turn()
                if self._with_transport(pending.collect, command) is not False:
                    return

    def _with_transport(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Return what the work does, or None if someone else is using the transport."""
        user, me = self._user, threading.get_ident()
        if user.get(None) == me:
            return None
        try:  # Taken inside, so that a KeyboardInterrupt cannot leave it taken for good.
            return work(*arguments) if user.setdefault(None, me) == me else None
        finally:
            try:
                if user[None] == me:  # No call comes first, after which an interrupt could.
                    del user[None]
            except KeyError:
                pass
            if self._awaits_transport and not user:
                self._rouse()

    def _start_thread(self) -> None:
        if not (self._is_closed or self._thread_runs.locked()):
            try:
                threading.Thread(target=self._serve, name="agentguard-store", daemon=True).start()
            except RuntimeError:  # The interpreter is shutting down, or has no threads left.
                self._with_transport(self.pending.attempt)

    def _serve(self) -> None:
        if not self._thread_runs.acquire(blocking=False):
            return
        try:
            self._work_until_idle()
        finally:
            self._thread_runs.release()
        if self.pending or self._renewals:  # Came in as we were leaving.
            self._start_thread()

    def _work_until_idle(self) -> None:
        pending = self.pending
        busy_at = monotonic()
        renew_at = busy_at + self._renew_every
        while not self._is_closed:
            now = monotonic()
            if pending or self._renewals:
                busy_at = now
            elif now > busy_at + _RETIRE_AFTER:
                return
            if now >= renew_at:
                renew_at = now + self._renew_every
                for renew in self._renewals.copy().values():
                    renew()
            if pending:
                self._awaits_transport = True
                if not self._with_transport(self._take_turn):
                    self._sleep(_RETRY_AFTER)
                    continue
            self._awaits_transport = False
            if not pending or (pending.failures > 1 and not pending.fresh):
                self._sleep(min(_RETRY_AFTER if pending else _RETIRE_AFTER, renew_at - monotonic()))

    def _take_turn(self) -> bool:
        self._awaits_transport = False
        self.pending.attempt()
        return True


@types.coroutine
def _next_turn() -> Generator[None, None, None]:
    """What `asyncio.sleep(0)` does, without loading asyncio into programs that have no loop."""
    yield
