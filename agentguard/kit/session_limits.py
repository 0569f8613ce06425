"""Applies the limiters of the sessions around a call."""

import dataclasses
from collections.abc import Iterator, Sequence

from agentguard._support.entries import current_session
from agentguard._support.fingerprint import digest
from agentguard.core.call import ToolCall
from agentguard.core.session import Session, key_part
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError
from agentguard.kit.blocks import BlockGate
from agentguard.kit.gates import Request, Requester
from agentguard.kit.state import memory_of, scope_key, session_of
from agentguard.stores.base import Cell
from agentguard.stores.opening import default_store

_BY_SESSION = (None, "session", "tenant")


class Limiter(BlockGate):
    """A gate that a session can put on all of its tools."""

    def request_in_session(self, cell: Cell, tool: Tool) -> Request | None:
        """Return what the tool's attempts ask. A request to a model is no tool call."""
        return None if tool.price.is_model_call else self.request(cell, tool)

    def visible_cells(self) -> list[Cell]:
        if self.per in _BY_SESSION and (
            given := [
                session for session, limiter in _in_force(current_session()) if limiter is self
            ]
        ):
            return [self.cell_of_session(given[-1])]
        return super().visible_cells()

    def cell_of_session(self, session: Session, tag: str = "") -> Cell:
        """It is found by the session or tenant, so a limiter may be made anew for each request."""
        store = self.own_store or default_store()
        scope = f"session={session.key}"
        if self.per == "tenant":
            session_of("tenant", session, f"the session's {type(self).__name__}")
            scope = f"tenant={key_part(session.tenant or '')}"
        elif session.id is None:
            store = memory_of(session)
        name = "" if self.name is None else key_part(self.name)
        return store.cell(self.machine, f"{self.machine.kind}:{name}:{scope}{tag}", self.rules)


class SessionLimits(Requester):
    varies_by_session = True

    async def requests(self, call: ToolCall) -> Sequence[Request]:
        if call.session is None or not call.session.is_limited:
            return ()
        cells: dict[str, Cell] = {}
        requests, tool = [], call.tool
        if tool.observing:  # That concerns its own guards, and not the session's.
            tool = dataclasses.replace(tool, observing=False)
        for session, limiter in _in_force(call.session):
            cell = await _cell(call, session, limiter)
            if cell.id in cells and cells[cell.id].rules != cell.rules:  # Both of them hold.
                cell = limiter.cell_of_session(session, f":{digest(repr(cell.rules))}")
            if cell.id not in cells and not _is_the_tools_too(limiter, call.tool):
                cells[cell.id] = cell
                requests.append(limiter.request_in_session(cell, tool))
        return [request for request in requests if request is not None]

    def is_settled_for(self, call: ToolCall) -> bool:
        if call.session is None or not call.session.is_limited:
            return True
        return not any(callable(limiter.per) for _, limiter in _in_force(call.session))


def _in_force(innermost: Session | None) -> Iterator[tuple[Session, Limiter]]:
    """Yield each limiter with its session, outermost first."""
    for session in reversed(list(innermost.outwards())) if innermost else ():
        for limiter in session.limiters:
            yield session, limiter


async def _cell(call: ToolCall, session: Session, limiter: Limiter) -> Cell:
    if (per := limiter.per) in _BY_SESSION:
        return limiter.cell_of_session(session)
    if limiter.name is None and limiter.store().is_shared:
        raise ConfigurationError(
            f"a {type(limiter).__name__} that sessions share needs name= in a shared store"
        )
    key = await scope_key(call, per) if callable(per) else ""
    return limiter.cell(per, session, call.tool, per == "tool", key=key)


def _is_the_tools_too(limiter: Limiter, tool: Tool) -> bool:
    """Then the tool asks for the same state, and must not be counted twice."""
    is_same_state = limiter.per is not None and (limiter.name or limiter.per not in _BY_SESSION)
    return bool(is_same_state) and any(limiter is option for option in tool.options.values())
