"""Sends commands in order and in batches, and sees that none is applied twice.

One batch is out at a time. If its reply is lost, nothing else is sent until the store has said
whether it ran.
"""

import collections
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any

from agentguard._support.signals import errors_ignored, pass_on_signal
from agentguard.errors import ConfigurationError
from agentguard.stores.commands import Command, Outage, wake_callers
from agentguard.stores.transport import RECALL_LIMIT, Transport

GRACE = 0.1
"""Seconds that a caller waits for a store that has just failed, or when its own time is up."""

_BATCH_SIZE = 64
_RECENT = 5.0


@dataclass(slots=True)
class _Batch:
    number: int
    commands: list[Command]
    sent_at: float

    @property
    def requests(self) -> list[Any]:
        return [command.request for command in self.commands]


class PendingWrites:
    """Any thread may add to the queues. Only one at a time may start, collect or attempt.

    Attributes:
        fresh: Commands whose callers are waiting.
        overdue: Commands that go first: those that an outage held up, and undos.
        round_trip: Seconds that the latest batch took.
        failures: How many attempts in a row have failed.
    """

    def __init__(self, transport: Transport) -> None:
        self.fresh: collections.deque[Command] = collections.deque()
        self.overdue: collections.deque[Command] = collections.deque()
        self.failures = 0
        self.round_trip = 0.0
        self._transport = transport
        self._batches = 0
        self._in_doubt: _Batch | None = None
        self._failed_at = self._attempted_at = -math.inf
        self._stalls_at: float | None = None

    def __len__(self) -> int:
        batch = self._in_doubt
        return len(self.fresh) + len(self.overdue) + (len(batch.commands) if batch else 0)

    def is_idle(self) -> bool:
        """Whether the store is connected and well, and nothing is waiting for it."""
        is_busy = self.fresh or self.overdue or self._in_doubt or self.failures
        return not is_busy and self._transport.is_connected

    def patience(self, since: float) -> float:
        """Return for how much longer a caller who came at `since` should wait for an answer.

        It runs from the start of the latest attempt, so a long queue that moves is no outage.
        """
        stalls_at = self._stalls_at
        if stalls_at is None:
            stalls_at = max(since, self._attempted_at) + self._allowance(since)
        return stalls_at - monotonic()

    def is_stalled(self) -> bool:
        return self.patience(monotonic()) <= 0

    def attempt(self) -> None:
        """Send one batch, or tell the waiting callers why that failed."""
        began = monotonic()
        self._stalls_at = began + self._allowance(began)
        try:
            if not self._transport.is_connected:
                self._transport.connect()
            if self._in_doubt is not None:
                self._resolve(self._in_doubt)
            self._send(began)
            self.failures, self._failed_at = 0, -math.inf
        except ConfigurationError as error:
            self.failures += 1
            self._fail(error)
        except Exception as error:
            pass_on_signal(error)
            self.failures += 1
            # A connection that was closed while idle fails at once, and is worth a second try.
            if self.failures > 1 or monotonic() - began > self._transport.timeout / 2:
                self._failed_at = monotonic()
                self._fail(Outage(self._transport.explain(error)))
        finally:
            self._attempted_at, self._stalls_at = monotonic(), None

    def start(self, command: Command) -> bool:
        """Send the one waiting command, if that can be done without blocking.

        Its batch is in doubt until `collect` or the next `attempt` has read the reply.
        """
        is_alone = len(self) == 1 and self.fresh and self.fresh[0] is command
        if is_alone and self._transport.is_connected:
            batch = self._new_batch(monotonic())
            batch.commands += _taken_from(self.fresh, 1)
            with errors_ignored():  # The next attempt finds out what happened.
                if self._transport.start(batch.number, command.request):
                    return True
                self._requeue(batch)
        return False

    def collect(self, command: Command) -> bool:
        """Read the reply to a command that was started. Return False if it has yet to come."""
        if (batch := self._in_doubt) is not None and batch.commands[:1] == [command]:
            with errors_ignored():
                if not self._transport.has_reply():
                    return False
                self._resolve(batch)
        return True

    def _allowance(self, now: float) -> float:
        return GRACE if now < self._failed_at + _RECENT else self._transport.timeout + GRACE

    def _send(self, now: float) -> None:
        batch = self._new_batch(now)
        for queue in (self.overdue, self.fresh):
            if queue:
                batch.commands += _taken_from(queue, _BATCH_SIZE - len(batch.commands))
        batch.commands = [command for command in batch.commands if command.is_wanted]
        self._finish(batch, batch.commands and self._transport.send(batch.number, batch.requests))

    def _new_batch(self, now: float) -> _Batch:
        self._batches += 1
        self._in_doubt = batch = _Batch(self._batches, [], now)
        return batch

    def _resolve(self, batch: _Batch) -> None:
        receipts = self._transport.recall(batch.number, batch.requests)
        if receipts is not None:
            self._finish(batch, receipts)
        elif monotonic() - batch.sent_at < RECALL_LIMIT:
            self._requeue(batch)
        else:
            self._in_doubt = None

    def _requeue(self, batch: _Batch) -> None:
        self._in_doubt = None
        for command in reversed(batch.commands):
            if command.receipt is None and (command.must_arrive or command.error is None):
                (self.overdue if command.must_arrive else self.fresh).appendleft(command)

    def _finish(self, batch: _Batch, receipts: list[Any]) -> None:
        for command, receipt in zip(batch.commands, receipts, strict=False):
            command.finish(receipt)
        self._in_doubt, self.round_trip = None, monotonic() - batch.sent_at
        if len(receipts) < len(batch.commands):
            self._requeue(batch)
        wake_callers(batch.commands[: len(receipts)])

    def _fail(self, error: Exception) -> None:
        waiting = [self.fresh.popleft() for _ in range(len(self.fresh))]
        self.overdue.extend(command for command in waiting if command.must_arrive)
        waiting += self._in_doubt.commands if self._in_doubt else ()
        for command in waiting:
            command.error = error
        wake_callers(waiting)


def _taken_from(queue: collections.deque[Command], most: int) -> Iterator[Command]:
    """No Python runs while a list takes these, so an interrupt cannot drop one on the way."""
    return itertools.islice(iter(queue.popleft, None), min(most, len(queue)))
