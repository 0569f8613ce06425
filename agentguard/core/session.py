"""The session that calls belong to. `agentguard.session` makes one."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar, cast

from agentguard._support.ids import unique_id
from agentguard._support.kinds import kind_of
from agentguard.core.context import CALL, SESSION
from agentguard.core.usage import Usage
from agentguard.errors import ConfigurationError

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kept in the context rather than on the session, which several tasks may enter at once.
_ENTERED_FROM: contextvars.ContextVar[tuple["Session | None", ...]] = contextvars.ContextVar(
    "agentguard.entered_from", default=()
)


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

    def __init__(
        self,
        id: str | None,
        tenant: str | None,
        deps: Any,
        budgets: tuple[Any, ...],
        loop_detector: Any,
        approved: tuple[str, ...],
        is_transparent: bool,
    ) -> None:
        self.id = id
        self.tenant = tenant
        self.deps = deps
        self.budgets = budgets
        self.loop_detector = loop_detector
        self.approved = approved
        self.parent: Session | None = None
        self.key = f"~{unique_id()}" if id is None else self._named_key(id)
        self.state: dict[Any, Any] = {}
        """What layers keep for this session alone, and which goes when the session does."""
        self.is_transparent = is_transparent
        self._entered = False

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

    def bind(self, function: _Function) -> _Function:
        """Return `function` wrapped to run in this session, for use in a thread pool."""
        kind = kind_of(function)
        if kind.is_stream:
            raise ConfigurationError("bind the function that reads the stream, not the stream")
        if not self._entered:
            self._join(SESSION.get())
        call = CALL.get()  # Its deadline, and its say in retries, go along too.

        @contextlib.contextmanager
        def inside() -> Iterator[None]:
            session_token, call_token = SESSION.set(self), CALL.set(call)
            try:
                yield
            finally:
                CALL.reset(call_token)
                SESSION.reset(session_token)

        async def bound_coroutine(*args: Any, **kwargs: Any) -> Any:
            with inside():
                return await function(*args, **kwargs)

        def bound(*args: Any, **kwargs: Any) -> Any:
            with inside():
                return function(*args, **kwargs)

        wrapper = bound_coroutine if kind.is_async else bound
        return cast(_Function, functools.wraps(function)(wrapper))

    def __enter__(self) -> Self:
        current = SESSION.get()
        if not self._entered:
            self._join(current)
        elif current and current not in self.outwards() and self not in current.outwards():
            raise ConfigurationError(
                "this session object was first entered elsewhere, so the session around it now "
                "would not be charged; call session(...) again here"
            )
        _ENTERED_FROM.set((*_ENTERED_FROM.get(), current))
        if current is None or self not in current.outwards():
            SESSION.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        # Not a token's reset, which fails when a framework exits from a copy of the context.
        if entered_from := _ENTERED_FROM.get():
            SESSION.set(entered_from[-1])
            _ENTERED_FROM.set(entered_from[:-1])

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()

    def __repr__(self) -> str:
        return f"Session(id={self.id!r}, tenant={self.tenant!r})"

    def _join(self, parent: "Session | None") -> None:
        if parent is not None:
            self.parent = parent
            self.tenant = parent.tenant if self.tenant is None else self.tenant
            self.deps = parent.deps if self.deps is None else self.deps
            if self.loop_detector is None:
                self.loop_detector = parent.loop_detector
            self.approved += parent.approved
            if self.id is not None:
                self.key = self._named_key(self.id)
        self._entered = True

    def _named_key(self, id: str) -> str:
        return f"{key_part(self.tenant or '')}/{key_part(id)}"
