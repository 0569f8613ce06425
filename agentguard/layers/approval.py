"""Holds a call until a person approves it."""

import logging
import os
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from agentguard import kit
from agentguard.algorithms.grants import Grants
from agentguard.algorithms.machine import DAY
from agentguard.errors import ApprovalDeniedError, ApprovalRequired, ConfigurationError
from agentguard.kit import (
    SCALARS,
    Cell,
    Handler,
    KeyMaker,
    Scope,
    StatefulLayer,
    Tool,
    ToolCall,
    settings,
)

_TOKEN_LENGTH = 32


def _spell_object(value: Any) -> str:
    """An approval is for this object as the person saw it, so its plain attributes count."""
    attributes = getattr(value, "__dict__", {}).items()
    plain = {n: v for n, v in attributes if type(v) in SCALARS or isinstance(v, Decimal)}
    return kit.name_of(value) + repr(sorted(plain.items()))


_KEYS = KeyMaker("approval", by_meaning=True, opaque=_spell_object)


class Approval(StatefulLayer):
    """Runs the tool only once a person has approved that very call.

    With no approver, the call raises `ApprovalRequired`. It then passes, once, inside
    `session(approved=[error.approval_id])`.

    Args:
        when: `f(call)` that says whether this call needs approval. By default all do.
        approver: `f(call)` that asks a person. Anything but `True` raises `ApprovalDeniedError`.
        on_breach: Also ask about a call that breaks a rule of `allow=`, in place of refusing it.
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
        on_breach: bool = False,
        ttl: settings.Duration = 7 * DAY,
        name: str | None = None,
        store: Any = None,
    ) -> None:
        self.when = None if when is None else settings.callback("when", when)
        self.approver = None if approver is None else settings.callback("approver", approver)
        self.on_breach = settings.flag("on_breach", on_breach)
        super().__init__(settings.seconds("ttl", ttl), name, store, None)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        kit.require_callable_from(tool, "the approval", self.when, self.approver)
        held = self.hold(inner, tool)

        async def run(call: ToolCall) -> Any:
            # A call with breaches has been approved already, further out.
            is_needed = not call.breaches and await self.is_needed(call)
            return await (held if is_needed else inner)(call)

        return run

    def hold(self, inner: Handler, tool: Tool) -> Handler:
        """Return a handler that needs approval for every call."""
        scope = self.scope(tool)

        async def run(call: ToolCall) -> Any:
            if self.approver is not None:
                await _ask(call, self.approver)
                return await inner(call)
            cell, token = await self._spend_approval(call, scope)
            is_used = True
            try:
                value = await inner(call)
                is_used = not kit.is_pause_value(value)
                return value
            except BaseException as error:
                started = any(attempt.started for attempt in call.attempts)
                falls_back = tool.options.get("fallback") and kit.calls_for_fallback(call, error)
                # A framework that pauses the tool runs it again, and must get through again.
                is_used = bool((started and not kit.is_pause(error)) or falls_back)
                raise
            finally:
                if not is_used:
                    await kit.clean_up(call, lambda: cell.tell(call, Grants.restore, token))

        return run

    @property
    def exposure(self) -> int:
        return kit.lost_sessions.SCOPES if self.approver is None else 0

    async def is_needed(self, call: ToolCall) -> bool:
        answer = self.when is None or await kit.consult(call, "Approval(when=)", self.when, call)
        if answer is None:  # A forgotten `return` must not switch approval off.
            raise ConfigurationError(
                f"when= of '{call.tool_name}' returned None, not True or False"
            )
        return bool(answer)

    async def _spend_approval(self, call: ToolCall, scope: Scope) -> tuple[Cell, str]:
        """Spend one of the session's approvals for this call, or raise `ApprovalRequired`.

        An id is a digest of the call, one of the session that asked, and a random token.
        """
        session = call.session
        subject = self._subject(call)
        for approval_id in session.approved if session else ():
            if approval_id.startswith(subject):
                key, token = approval_id[:-_TOKEN_LENGTH], approval_id[-_TOKEN_LENGTH:]
                cell = await scope.cell(call, key=kit.key_part(key))
                if await cell.take(call, Grants.spend, token):
                    kit.emit("approval_granted", call, logging.INFO)
                    return cell, token
        key = subject + kit.digest(session.owner_key if session else "")[:8]
        cell = await scope.cell(call, key=key)
        token = await cell.ask(call, Grants.issue, os.urandom(_TOKEN_LENGTH // 2).hex())
        reasons = dict.fromkeys(f"its '{each.parameter}' {each.reason}" for each in call.breaches)
        why = " and ".join(reasons)
        raise ApprovalRequired(
            f"'{call.tool_name}' needs approval{', because ' * bool(why)}{why}; once it is given, "
            "make the same call inside session(approved=[error.approval_id])",
            tool_name=call.tool_name,
            approval_id=key + token,
            arguments=call.inputs,
            breaches=call.breaches,
        )

    def _subject(self, call: ToolCall) -> str:
        instance = ""
        if (receiver := call.tool.parameters.receiver) and not self.store().is_shared:
            instance = kit.name_of(call.arguments[receiver])
        tenant = call.session.tenant if call.session else None
        return kit.digest(repr((call.tool_name, tenant, instance, _KEYS.of_inputs(call))))


async def _ask(call: ToolCall, approver: Callable[[ToolCall], Any]) -> None:
    cause = None
    try:
        with kit.clocks_stopped(call):
            if await kit.invoke(call, "the approver", approver, call) is True:
                kit.emit("approval_granted", call, logging.INFO)
                return
    except Exception as error:
        if isinstance(error, ConfigurationError) or kit.is_control_flow(error):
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
        breaches=call.breaches,
    ) from cause
