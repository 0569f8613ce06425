"""One operation on its way to a shared store, and the two ways to wait for it."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

from agentguard._support.values import NO_VALUE


class Outage(Exception):
    """The store did not answer. The message says why."""


class Command:
    """An operation that its caller and the courier both hold.

    Each side sets its own field and then reads the other's, so neither needs a lock, which the
    garbage collector could ask for again while it closes a stream.

    Attributes:
        request: The operation, as the transport prepared it.
        must_arrive: Whether it is sent even after its caller has stopped waiting.
        reply: The store's answer, or `NO_VALUE`.
        error: Why there is no answer so far.
    """

    __slots__ = ("_take_back", "error", "is_abandoned", "must_arrive", "reply", "request", "waiter")

    def __init__(
        self, request: Any, must_arrive: bool, take_back: Callable[[Any], None] | None = None
    ) -> None:
        self.request = request
        self.must_arrive = must_arrive
        self.reply: Any = NO_VALUE
        self.error: Exception | None = None
        self.is_abandoned = False
        self.waiter: ThreadWaiter | TaskWaiter | None = None
        self._take_back = [take_back] if take_back else []

    @property
    def is_settled(self) -> bool:
        return self.reply is not NO_VALUE or self.error is not None

    @property
    def is_wanted(self) -> bool:
        return self.must_arrive or not (self.is_abandoned or self.error)

    def finish(self, outcome: Any) -> None:
        """Take the store's reply, or the error that it gave for this operation alone."""
        if isinstance(outcome, Exception):
            self.error, self.must_arrive = outcome, False
        else:
            self.reply = outcome
            if self.is_abandoned:
                self._undo()

    def abandon(self) -> None:
        """Say that the caller will never act on the reply, so that its effect is taken back."""
        self.is_abandoned = True
        if self.reply is not NO_VALUE:
            self._undo()

    def _undo(self) -> None:
        with contextlib.suppress(IndexError):  # Both sides may get here, and only one can pop.
            self._take_back.pop()(self.reply)


class ThreadWaiter:
    def __init__(self) -> None:
        self._signal = threading.Lock()
        self._signal.acquire()

    async def wait(self, seconds: float) -> None:
        self._signal.acquire(timeout=seconds)

    def wake(self) -> None:
        if self._signal.locked():
            self._signal.release()


class TaskWaiter:
    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self._woken = loop.create_future()

    async def wait(self, seconds: float) -> None:
        timer = self.loop.call_later(seconds, self.wake)
        try:
            await self._woken
        finally:
            timer.cancel()
        self._woken = self.loop.create_future()

    async def wait_until_readable(self, descriptor: int, seconds: float) -> None:
        """Like `wait`, but also return once there is something to read."""
        self.loop.add_reader(descriptor, self.wake)
        try:
            await self.wait(seconds)
        finally:
            self.loop.remove_reader(descriptor)

    def wake(self) -> None:
        if not self._woken.done():
            self._woken.set_result(None)


def wake_callers(commands: Iterable[Command]) -> None:
    """Wake whoever waits for these. Each event loop is disturbed once, however many it has."""
    by_loop: dict[Any, list[TaskWaiter]] = {}
    for command in commands:
        if isinstance(waiter := command.waiter, TaskWaiter):
            by_loop.setdefault(waiter.loop, []).append(waiter)
        elif waiter is not None:
            waiter.wake()
    for loop, waiters in by_loop.items():
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(_wake_tasks, waiters)


def _wake_tasks(waiters: list[TaskWaiter]) -> None:
    for waiter in waiters:
        waiter.wake()
