"""Keeps track of which session the running code is in, and of those that are open elsewhere.

Each time that a session is entered makes an `Entry`, which a context variable points to. A program
may leave it in another context, or out of order, so only the entry itself knows that it is over.
"""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from agentguard._support import collector
from agentguard._support.locking import after_fork
from agentguard._support.loops import running_loop, running_task

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_CONTEXTLIB = vars(contextlib)


class Entry:
    """One stay in a session.

    Attributes:
        reach: Bits for the kinds of call that the session would make a difference to.
        previous: What the context pointed to before.
        generator: The frame of the generator that holds it, if one does.
        inner: The open entries that generators have made inside this one, by their frames.
        certain: The session, if code that points here is in it beyond doubt.
        is_stale: It is over, but the context that entered it has not been put back.
    """

    __slots__ = (
        "_group",
        "_task",
        "_token",
        "certain",
        "generator",
        "inner",
        "is_interleaved",
        "is_stale",
        "previous",
        "reach",
        "session",
    )
    _task: Any

    def __init__(self, session: Any, reach: int) -> None:
        self.session = session
        self.reach = reach
        self.certain = session if reach else None
        self.inner: dict[FrameType, Entry] | None = None
        self.previous: Entry | None = None
        self.generator: FrameType | None = None
        self.is_stale = self.is_interleaved = False
        self._token: contextvars.Token[Entry] | None = None
        self._group: tuple[int, Any] | None = None

    def enter(self, generator: FrameType | None = None) -> None:
        """Point the context here."""
        self.previous = previous = ENTRY.get()
        self.generator = generator
        if previous.is_interleaved or (generator is not None and previous._is_paused()):
            self.is_interleaved, self.certain = True, None
        if generator is not None and previous.reach:
            if previous.inner is None:
                previous.inner = {}
            previous.inner[generator], previous.certain = self, None
        self.announce()
        self._token = ENTRY.set(self)

    def leave(self) -> None:
        """Put the context back, if it is the one that entered. Otherwise that one does so later."""
        self.withdraw()
        self.is_stale, self.certain = True, None
        if (outer := self.previous) and outer.inner and self.generator:
            outer.inner.pop(self.generator, None)
            outer._reconsider()
        if not collector.is_closing_us():
            _unwind()

    def announce(self) -> None:
        """Let calls that have no session know that this one is open."""
        if self.reach:
            self._task = task = running_task()
            # Such entries need no look from a call on the same loop for as long as the task lives.
            is_bound_to_task = task is not None and self.generator is None
            self._join_group(task.get_loop() if is_bound_to_task else None)
            if is_bound_to_task:
                task.add_done_callback(self._outlive_task)

    def withdraw(self) -> None:
        if self._group is not None:
            if self._group[1] is not None:
                self._task.remove_done_callback(self._outlive_task)
            self._leave_group()
            self._task = None

    def left_by_generator(self) -> "Entry | None":
        """Return an entry inside this one whose generator runs now, in a context that lacks it."""
        frame = inspect.currentframe() if self.inner else None
        while self.inner and frame is not None:
            if (entry := self.inner.get(frame)) is not None:
                return entry
            frame = frame.f_back
        return None

    def _reconsider(self) -> None:
        is_certain = self.reach and not (self.is_stale or self.is_interleaved or self.inner)
        self.certain = self.session if is_certain else None

    def _outlive_task(self, task: object) -> None:
        if self._group is not None:
            self._leave_group()
            self._join_group(None)

    def _join_group(self, loop: Any) -> None:
        self._group = self.reach, loop
        _GROUPS.setdefault(self._group, set()).add(self)
        OPEN.add(self)

    def _leave_group(self) -> None:
        group, self._group = self._group, None
        assert group is not None
        OPEN.discard(self)
        members = _GROUPS.get(group, set())
        members.discard(self)
        if not members and group[1] is not None:  # Only a loop's own thread adds to its groups.
            _GROUPS.pop(group, None)

    def _is_paused(self) -> bool:
        return self.generator is not None and self.generator.f_back is None

    def _is_another_tasks(self, loop: Any) -> bool:
        task = self._task
        is_live = task is not None and task.get_loop() is loop and not task.done()
        return is_live and self._is_paused()


NOWHERE = Entry(None, 0)
ENTRY = contextvars.ContextVar("agentguard.entry", default=NOWHERE)

OPEN: set[Entry] = set()
"""The entries in this process that make a difference to some call. No lock guards them, since
the collector may close a generator that holds one."""

_GROUPS: dict[tuple[int, Any], set[Entry]] = {}


def current_entry() -> Entry:
    """Return the entry that the running code is in."""
    entry = ENTRY.get()
    if entry.is_stale:
        entry = _unwind()
    if not (entry.is_stale or entry.is_interleaved):
        return entry
    standing = [entry for entry in chain() if not entry.is_stale]
    # Of generators that are read in turn, the one that is running is the one that asks.
    for entry in standing:
        if not entry._is_paused():
            if entry.generator is not None or entry.is_interleaved:
                return entry
            break
    return standing[0]


def current_session() -> Any:
    return current_entry().session


def chain() -> Iterator[Entry]:
    """Yield the entry that the context points to, and each one before it."""
    entry: Entry | None = ENTRY.get()
    while entry is not None:
        yield entry
        entry = entry.previous


def open_elsewhere(exposure: int) -> Entry | None:
    """Return an open entry that a call with this exposure may have lost.

    asyncio carries context correctly, so one that another task of this loop holds is not ours.
    """
    loop = None
    for (reach, owner), members in _GROUPS.copy().items():
        if reach & exposure and members:
            loop = loop or running_loop()
            if owner is None or owner is not loop:
                for entry in members.copy():
                    if not entry._is_another_tasks(loop):
                        return entry
    return None


def generator_behind(frame: FrameType) -> FrameType | None:
    """Return the generator that the code in this frame is part of, if it is part of one.

    A generator under `contextmanager` is part of the code that uses it.
    """
    while (caller := frame.f_back) is not None and (
        frame.f_globals is _CONTEXTLIB or caller.f_globals is _CONTEXTLIB
    ):
        frame = caller
    return frame if frame.f_code.co_flags & _GENERATOR else None


def _unwind() -> Entry:
    """Take back the entries that are over, as far as this is the context that made them."""
    while (entry := ENTRY.get()).is_stale and entry._token is not None:
        try:
            ENTRY.reset(entry._token)
        except ValueError:
            break
        # Only copies of the context still point to it, which tasks started inside it have.
        entry._token = entry.generator = entry.previous = None
        entry.is_stale = entry.is_interleaved = False
        entry._reconsider()
    return entry


@after_fork
def _start_outside() -> None:
    """A pool's worker is forked during one request and then serves all. It may be in none."""
    inherited = current_entry()
    ENTRY.set(NOWHERE)
    if inherited.reach and inherited not in OPEN:
        inherited._task = None
        inherited._join_group(None)
