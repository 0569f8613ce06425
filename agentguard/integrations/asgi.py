"""Opens a session around each request of an ASGI application, such as FastAPI or Starlette."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from agentguard import ConfigurationError, Session, current_session
from agentguard.integrations._bridge import awaited

Scope = MutableMapping[str, Any]
_IS_INSIDE = "agentguard.has_session"

_BEFORE_REQUEST: contextvars.ContextVar[contextvars.Context] = contextvars.ContextVar(
    "agentguard.before_request"
)


class GuardSessionMiddleware:
    """Runs a whole request in a session: its endpoint, streamed body and background tasks.

    Args:
        app: The ASGI application.
        session: `f(scope)`, sync or async, that returns the `session(...)` for an HTTP request or
            a WebSocket, or None for one that has none.

    Raises:
        ConfigurationError: `session` is no function, or returns something else.
    """

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        session: Callable[[Scope], Session | Awaitable[Session | None] | None],
    ) -> None:
        if not callable(session):
            raise ConfigurationError("session= must be a function that takes the request's scope")
        self.app = app
        self._session_for = session

    async def __call__(self, scope: Scope, receive: Any, send: Any) -> None:
        if scope["type"] not in ("http", "websocket"):
            await self.app(scope, receive, send)
            return
        # A server may start a connection's next request from inside the one before it.
        is_inherited = current_session() is not None and _IS_INSIDE not in scope
        if is_inherited and (before := _BEFORE_REQUEST.get(None)) is not None:
            await asyncio.create_task(self._serve(scope, receive, send), context=before.copy())
        else:
            await self._serve(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Any, send: Any) -> None:
        session = await awaited(self._session_for(scope))
        if not isinstance(session, Session | None):
            raise ConfigurationError(
                f"session= must return session(...) or None, not a {type(session).__name__}"
            )
        token = None if _IS_INSIDE in scope else _BEFORE_REQUEST.set(contextvars.copy_context())
        scope[_IS_INSIDE] = True
        try:
            with session or contextlib.nullcontext():
                await self.app(scope, receive, send)
        finally:
            if token is not None:
                with contextlib.suppress(ValueError):  # The task is being destroyed.
                    _BEFORE_REQUEST.reset(token)
