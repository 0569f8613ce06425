"""One request on its way to a shared store, and the two ways to wait for it."""

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

from agentguard.stores.base import Receipt


class Outage(Exception):
    """The store did not answer. The message says why."""


class Command:
    """A request that its caller and the batcher both hold.

    Each side sets its own field and then reads the other's, so neither needs a lock.

    Attributes:
        request: The steps, as the transport prepared it.
        must_arrive: Whether it is sent even after its caller has stopped waiting.
        receipt: The store's answer, once it has come.
        error: Why there is no answer so far.
    """

    __slots__ = (
        "_take_back",
        "error",
        "is_abandoned",
        "must_arrive",
        "receipt",
        "request",
        "waiter",
    )

    def __init__(
        self, request: Any, must_arrive: bool, take_back: Callable[[Any], None] | None = None
    ) -> None:
        self.request = request
        self.must_arrive = must_arrive
        self.receipt: Receipt | None = None
        self.error: Exception | None = None
        self.is_abandoned = False
        self.waiter: ThreadWaiter | TaskWaiter | None = None
        self._take_back = [take_back] if take_back else []

    @property
    def is_settled(self) -> bool:
        return self.receipt is not None or self.error is not None

    @property
    def is_wanted(self) -> bool:
        return self.must_arrive or not (self.is_abandoned or self.error)

    def finish(self, outcome: Any) -> None:
        """Take the store's reply, or the error that it gave for this operation alone."""
        if isinstance(outcome, Exception):
            self.error, self.must_arrive = outcome, False
        else:
            self.receipt = outcome
            if self.is_abandoned:
                self._undo()

    def abandon(self) -> None:
        """Say that the caller will never act on the reply, so that its effect is taken back."""
        self.is_abandoned = True
        if self.receipt is not None:
            self._undo()

    def _undo(self) -> None:
        with contextlib.suppress(IndexError):  # Both sides may get here, and only one can pop.
            self._take_back.pop()(self.receipt)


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
