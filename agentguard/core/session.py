"""The session that calls belong to. `agentguard.session` makes one."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn, Self, TypeVar, cast

from agentguard._support.entries import Entry, chain, current_entry, generator_behind
from agentguard._support.ids import unique_id
from agentguard._support.leaves import texts_in
from agentguard._support.trust import MAX_CHARACTERS
from agentguard.core.binding import Binding
from agentguard.core.context import CURRENT
from agentguard.core.tool import Tool
from agentguard.core.tool_lists import ToolList
from agentguard.core.trust import trust_of
from agentguard.core.usage import Usage
from agentguard.errors import ConfigurationError

_Bound = TypeVar("_Bound")


def key_part(text: str) -> str:
    """Escape `text` so that it cannot run into the next part of a store key."""
    return text.replace("%", "%25").replace(":", "%3A").replace("/", "%2F")


class Session:
    """A conversation, request or job whose calls share budgets, tenant and history.

    Attributes:
        id: The name that the program gave it, or None for an anonymous session.
        tenant: Its own tenant, or the enclosing session's.
        deps: Its own dependencies, or the enclosing session's.
        parent: The enclosing session.
        key: Unique to this tenant and id, or to this anonymous session.
    """

    limiters: tuple[Any, ...] = ()
    is_limited = False
    """Whether it, or a session around it, has limiters."""

    def __init__(
        self,
        id: str | None,
        tenant: str | None,
        deps: Any,
        budgets: tuple[Any, ...],
        loop_detector: Any,
        approved: tuple[str, ...],
        is_transparent: bool,
        is_detached: bool,
        reach: int,
    ) -> None:
        self.id = id
        self.tenant = tenant
        self.deps = deps
        self.budgets = budgets
        self.loop_detector = loop_detector
        self.approved = approved
        self.is_transparent = is_transparent
        self.reach = reach
        """What it does to calls, in the bits of `lost_sessions`. 0 if it names no caller."""
        self.parent: Session | None = None
        self.tool_lists: tuple[ToolList, ...] = ()
        self.key = f"~{unique_id()}" if id is None else self._named_key(id)
        self.owner_key = self.key
        """The key of `owner`."""
        self.state: dict[Any, Any] = {}
        """What layers keep for this session alone, and which goes when the session does."""
        self._is_detached = is_detached
        self._has_joined = is_detached
        self._entries: list[Entry] = []

    @property
    def usage(self) -> Usage:
        """What the session has spent or reserved, its inner sessions included."""
        raise NotImplementedError

    @property
    def owner(self) -> "Session":
        """The session that per-session state belongs to.

        A transparent session is part of the one around it.
        """
        return self.parent.owner if self.is_transparent and self.parent else self

    @property
    def budgets_in_force(self) -> list[Any]:
        """Its own budgets, and those of the sessions around it."""
        return [budget for session in self.outwards() for budget in session.budgets]

    def outwards(self) -> Iterator["Session"]:
        """Yield this session, then each one that encloses it."""
        session: Session | None = self
        while session is not None:
            yield session
            session = session.parent

    def bind(self, work: _Bound) -> _Bound:
        """Return `work` wrapped to run in this session, in whichever thread or task it runs.

        Args:
            work: A function of any kind, a generator, an async generator or a coroutine.
        """
        if not self._has_joined:
            self._join(current_entry().session)
        # The running call's deadline, and its say in retries, go along too.
        return cast(_Bound, Binding(self, CURRENT.get()).bind(work))

    def trust(self, *values: Any) -> None:
        """Let `Trusted()` pass what stands in these texts, or anywhere in these lists or records.

        Raises:
            ConfigurationError: A text is longer than all that a session can remember.
        """
        for text in texts_in(
            [list(each) if isinstance(each, Iterator) else each for each in values]
        ):
            if len(text) > MAX_CHARACTERS:
                raise ConfigurationError(f"a session trusts at most {MAX_CHARACTERS:,} characters")
            trust_of(self).said.add(text)

    def allows(self, tool: Tool) -> bool:
        """Whether the tool is among this session's `tools`, and those of each one around it."""
        return all(tool in tools for tools in self.tool_lists)

    def __enter__(self) -> Self:
        self._enter(generator_behind(sys._getframe(1)))
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._leave(sys._getframe(1))

    async def __aenter__(self) -> Self:
        self._enter(generator_behind(sys._getframe(1)))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._leave(sys._getframe(1))

    def __reduce__(self) -> NoReturn:
        raise ConfigurationError(
            "a session cannot be sent to another process; open session(id, tenant=...) in the "
            "worker, with a shared store"
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Session(id={self.id!r}, tenant={self.tenant!r})"

    def _enter(self, generator: FrameType | None) -> None:
        around: Session | None = current_entry().session
        inside = self
        if not self._has_joined:
            self._join(around)
        elif around is not None and not self._is_detached:
            if self in around.outwards():
                inside = around
            elif around not in self.outwards():
                self._require_tenant_of(around)
                raise ConfigurationError(
                    "this session object was first entered elsewhere, so the session around it "
                    "now would not be charged; call session(...) again here"
                )
        entry = Entry(inside, inside.reach)
        self._entries.append(entry)
        entry.enter(generator)

    def _leave(self, frame: FrameType) -> None:
        """End the entry that this exit belongs to. Several tasks may be inside at once."""
        entries = self._entries[:]
        if len(entries) > 1:
            generator = generator_behind(frame)
            entries = [entry for entry in entries if entry.generator is generator] or entries
            entries = [entry for entry in chain() if entry in entries] or entries
        if entries:
            self._entries.remove(entries[0])
            entries[0].leave()

    def _join(self, parent: "Session | None") -> None:
        if parent is not None:
            self._require_tenant_of(parent)
            self.parent = parent
            self.reach |= parent.reach
            if parent.is_limited:
                self.is_limited = True
            self.tenant = parent.tenant if self.tenant is None else self.tenant
            self.deps = parent.deps if self.deps is None else self.deps
            if self.loop_detector is None:
                self.loop_detector = parent.loop_detector
            self.approved += parent.approved
            self.tool_lists += parent.tool_lists
            if self.id is not None:
                self.key = self._named_key(self.id)
            self.owner_key = self.owner.key
        self._has_joined = True

    def _require_tenant_of(self, around: "Session") -> None:
        if None not in (self.tenant, around.tenant) and self.tenant != around.tenant:
            raise ConfigurationError(
                "a session cannot be entered inside another tenant's, which would be charged for "
                "it. If a generator that is half read holds that one, wrap it as "
                "`session(...).bind(generator)` instead. In a worker that was started during a "
                "request, begin afresh with session(..., detached=True)"
            )

    def _named_key(self, id: str) -> str:
        return f"{key_part(self.tenant or '')}/{key_part(id)}"
