"""Holds a call until a person approves it."""

import logging
import os
from collections.abc import Awaitable, Callable
from decimal import Decimal
from typing import Any

from agentguard._support.fingerprint import digest
from agentguard._support.frameworks import is_control_flow, is_pause, is_pause_value
from agentguard._support.identity import name_of
from agentguard._support.values import SCALARS
from agentguard.algorithms.grants import Grants
from agentguard.algorithms.machine import DAY
from agentguard.core import settings
from agentguard.core.call import ToolCall
from agentguard.core.callbacks import consult, invoke, require_callable_from
from agentguard.core.events import emit
from agentguard.core.keys import KeyMaker
from agentguard.core.layer import Handler
from agentguard.core.lost_sessions import SCOPES
from agentguard.core.outcomes import calls_for_fallback
from agentguard.core.session import key_part
from agentguard.core.settings import Duration
from agentguard.core.tool import Tool
from agentguard.errors import ApprovalDeniedError, ApprovalRequired, ConfigurationError
from agentguard.stores.base import Cell
from agentguard.stores.placement import Placement, StatefulLayer

_TOKEN_LENGTH = 32


def _spell_object(value: Any) -> str:
    """An approval is for this object as the person saw it, so its plain attributes count."""
    attributes = getattr(value, "__dict__", {}).items()
    plain = {n: v for n, v in attributes if type(v) in SCALARS or isinstance(v, Decimal)}
    return name_of(value) + repr(sorted(plain.items()))


_KEYS = KeyMaker("approval", by_meaning=True, opaque=_spell_object)


class Approval(StatefulLayer):
    """Runs the tool only once a person has approved that very call.

    With no approver, the call raises `ApprovalRequired`. It then passes, once, inside
    `session(approved=[error.approval_id])`.

    Args:
        when: `f(call)` that says whether this call needs approval. By default all do.
        approver: `f(call)` that asks a person. Anything but `True` raises `ApprovalDeniedError`.
        ttl: Seconds for which an `approval_id` stays valid.
        name: Finds its open requests by this name, also in other processes.
        store: Keeps them here rather than in the default store.
    """

    machine = Grants
    always_per_tool = True

    @settings.checked
    def __init__(
        self,
        when: Callable[[ToolCall], Any] | None = None,
        approver: Callable[[ToolCall], Any] | None = None,
        *,
        ttl: Duration = 7 * DAY,
        name: str | None = None,
        store: Any = None,
    ) -> None:
        self.when = None if when is None else settings.callback("when", when)
        self.approver = None if approver is None else settings.callback("approver", approver)
        super().__init__(settings.seconds("ttl", ttl), name, store, None)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        require_callable_from(tool, "the approval", self.when, self.approver)
        placement = self.place(tool)

        def proceed(call: ToolCall) -> Awaitable[Any]:
            call.is_approved = True
            return inner(call)

        async def run(call: ToolCall) -> Any:
            if not await self.is_needed(call):
                return await proceed(call)
            if self.approver is not None:
                await _ask(call, self.approver)
                return await proceed(call)
            cell, token = await self._spend_approval(call, placement)
            is_used = True
            try:
                value = await proceed(call)
                is_used = not is_pause_value(value)
                return value
            except BaseException as error:
                goes_to_fallback = tool.has_fallback and calls_for_fallback(error, call)
                # A framework that pauses the tool runs it again, and must get through again.
                is_used = (call.started and not is_pause(error)) or goes_to_fallback
                raise
            finally:
                if not is_used:
                    await cell.tell(call, Grants.restore, token)

        return run

    @property
    def exposure(self) -> int:
        return SCOPES if self.approver is None else 0

    async def is_needed(self, call: ToolCall) -> bool:
        answer = self.when is None or await consult(call, "Approval(when=)", self.when, call)
        if answer is None:  # A forgotten `return` must not switch approval off.
            raise ConfigurationError(
                f"when= of '{call.tool_name}' returned None, not True or False"
            )
        return bool(answer)

    async def _spend_approval(self, call: ToolCall, placement: Placement) -> tuple[Cell, str]:
        """Spend one of the session's approvals for this call, or raise `ApprovalRequired`.

        An id is a digest of the call, one of the session that asked, and a random token.
        """
        session = call.session
        subject = self._subject(call)
        for approval_id in session.approved if session else ():
            if approval_id.startswith(subject):
                key, token = approval_id[:-_TOKEN_LENGTH], approval_id[-_TOKEN_LENGTH:]
                cell = await placement.find(call, key=key_part(key))
                if await cell.ask(call, Grants.spend, token, _restore(token)):
                    emit("approval_granted", call, logging.INFO)
                    return cell, token
        key = subject + digest(session.owner.key if session else "")[:8]
        cell = await placement.find(call, key=key)
        token = await cell.ask(call, Grants.issue, os.urandom(_TOKEN_LENGTH // 2).hex())
        raise ApprovalRequired(
            f"'{call.tool_name}' needs approval; once it is given, make the same call inside "
            "session(approved=[error.approval_id])",
            tool_name=call.tool_name,
            approval_id=key + token,
            arguments=call.inputs,
        )

    def _subject(self, call: ToolCall) -> str:
        instance = ""
        if (receiver := call.tool.parameters.receiver) and not self.store().is_shared:
            instance = name_of(call.arguments[receiver])
        tenant = call.session.tenant if call.session else None
        return digest(repr((call.tool_name, tenant, instance, _KEYS.of_inputs(call))))


def _restore(token: str) -> Callable[[bool], tuple[Any, str] | None]:
    return lambda spent: (Grants.restore, token) if spent else None


async def _ask(call: ToolCall, approver: Callable[[ToolCall], Any]) -> None:
    cause = None
    try:
        with call.clocks_stopped():
            if await invoke(call, "the approver", approver, call) is True:
                emit("approval_granted", call, logging.INFO)
                return
    except Exception as error:
        if isinstance(error, ConfigurationError) or is_control_flow(error):
            raise
        cause = error
    reason = (
        "was denied" if cause is None else f"failed with {type(cause).__name__}, so it is denied"
    )
    raise ApprovalDeniedError(
        f"approval of '{call.tool_name}' {reason}",
        tool_name=call.tool_name,
        approval_id=call.call_id,
        arguments=call.inputs,
    ) from cause
