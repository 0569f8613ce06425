"""Runs a side effect once for each key, and gives duplicates the first call's result."""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec

from agentguard._support.fingerprint import digest
from agentguard._support.frameworks import is_control_value, is_pause_value
from agentguard._support.identity import name_of
from agentguard._support.locking import LOCK
from agentguard._support.values import NO_VALUE
from agentguard.algorithms import claim
from agentguard.algorithms.claim import Bid, Claim, Ending, Standing
from agentguard.algorithms.machine import DAY, Holder
from agentguard.core import settings
from agentguard.core.call import ToolCall, new_call
from agentguard.core.callbacks import consult, require_callable_from
from agentguard.core.events import emit
from agentguard.core.keys import KeyMaker
from agentguard.core.layer import Handler
from agentguard.core.lost_sessions import SCOPES, SCOPES_BY_TENANT
from agentguard.core.settings import Duration
from agentguard.core.tool import Tool
from agentguard.core.unfinished import run_then
from agentguard.core.waiting import Place, wake_first
from agentguard.errors import ConfigurationError, OutcomeUnknownError, ValidationError
from agentguard.stores.base import Cell
from agentguard.stores.placement import LAYERS, Per, Placement, StatefulLayer, find_anonymous_store

_KEYS = KeyMaker("at_most_once", by_meaning=True, unknown_factories="refuse")
# Beside a business key the arguments are only a cross-check, so a client among them is let be.
_LENIENT_KEYS = KeyMaker(
    "at_most_once", by_meaning=True, opaque=lambda value: "", unknown_factories="leave out"
)
_ANONYMOUS_SESSION = re.compile(r"session=(~\w+):")
_Arguments = ParamSpec("_Arguments")


class _OnClassToo(Generic[_Arguments]):
    """A method that the class has as well, since `at_most_once=True` leaves no object to ask."""

    def __init__(self, method: Callable[Concatenate["AtMostOnce", _Arguments], bool]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type["AtMostOnce"]) -> Callable[_Arguments, bool]:
        bound = functools.partial(self._method, owner() if instance is None else instance)
        return functools.update_wrapper(bound, self._method)


class AtMostOnce(StatefulLayer):
    """Raises `OutcomeUnknownError` rather than repeat a call that may have acted.

    Args:
        key: `f(call)` that returns a business key, such as an order's id. It holds within the
            tenant. By default the key is the arguments, within the session if there is one.
        ttl: Seconds that a result is kept. An unknown outcome is kept for at least 30 days.
        name: Finds its keys by this name, also in other processes.
        store: Keeps its keys here rather than in the default store.
        per: `"all"`, `"session"`, `"tenant"` or `key(call)`: where a key holds.
    """

    machine = Claim
    always_per_tool = True

    @settings.checked
    def __init__(
        self,
        key: Callable[[ToolCall], Any] | None = None,
        ttl: Duration = DAY,
        *,
        name: str | None = None,
        store: Any = None,
        per: Per | None = None,
    ) -> None:
        self.key = None if key is None else settings.callback("key", key)
        super().__init__(settings.seconds("ttl", ttl), name, store, per)

    @_OnClassToo
    def resolve(self, key: Any, result: Any = None) -> bool:
        """Settle an unknown outcome as done, so that duplicates get `result`.

        `key` is an `OutcomeUnknownError`'s, or a business key of the current tenant. Returns False
        if that key's outcome is not unknown.
        """
        return self._settle(key, claim.DONE, result)

    @_OnClassToo
    def release(self, key: Any) -> bool:
        """Settle an unknown outcome as not done, so that the next call with its key runs.

        `key` is an `OutcomeUnknownError`'s, or a business key of the current tenant. Returns False
        if that key's outcome is not unknown.
        """
        return self._settle(key, claim.FREE, None)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        require_callable_from(tool, "AtMostOnce(key=)", self.key)
        if self.key is None and (injected := tool.parameters.injected()):
            raise ConfigurationError(
                f"what '{tool.name}' does may depend on its injected '{min(injected)}', "
                "so at_most_once needs key="
            )
        placement = self.place(tool)

        async def run(call: ToolCall) -> Any:
            arguments = digest((_KEYS if self.key is None else _LENIENT_KEYS).of_inputs(call))
            cell = await self._find(call, placement, arguments)
            holder = Holder(call.call_id, cell.store.lease)
            standing = await _bid(call, cell, Bid(holder, arguments))
            if standing.status != claim.YOURS:
                return _answer_duplicate(call, cell, standing)
            stop_renewing = cell.keep_renewing(Claim.renew, holder)

            async def end(value: Any, error: BaseException | None) -> None:
                stop_renewing()
                if call.unfinished is not None and error is None:
                    value, error = await _check_late_result(call, value)
                await _record(call, cell, _ending(call, cell, value, error))

            try:
                return await run_then(call, inner, end)
            finally:
                if call.unfinished is not None:  # Unknown, until the late result arrives.
                    await _record(call, cell, Ending(holder.id, claim.UNKNOWN))

        return run

    @property
    def exposure(self) -> int:
        if self.per is not None:
            return 0
        return SCOPES if self.key is None else SCOPES_BY_TENANT

    async def _find(self, call: ToolCall, placement: Placement, arguments: str) -> Cell:
        session = call.session
        if self.key is not None:
            business_key = await consult(call, "AtMostOnce(key=)", self.key, call)
            if business_key is None:
                raise ConfigurationError(f"key= of '{call.tool_name}' returned None")
            key = digest(_KEYS.of_value(call.tool_name, business_key))
            per = _business_scope(call)
        else:
            key = digest(arguments + self._instance_of(call))
            per = None if session is None or session.owner.is_transparent else "session"
        cell = await placement.find(call, per, key)
        call.provider_key = digest(f"{call.tool_name}:{cell.key.split(':', 2)[2]}")
        return cell

    def _instance_of(self, call: ToolCall) -> str:
        receiver = call.tool.parameters.receiver
        if receiver is None:
            return ""
        if self.store().is_shared:
            raise ConfigurationError(
                f"'{call.tool_name}' is a method, and other processes cannot tell its instances "
                "apart; in a shared store at_most_once needs key="
            )
        return name_of(call.arguments[receiver])

    def _settle(self, key: Any, status: str, result: Any) -> bool:
        if not (isinstance(key, str) and key.startswith(f"{Claim.kind}:")):
            key = self._stored_key(key)
        with LOCK:
            layers = [layer for layer in LAYERS if isinstance(layer, AtMostOnce)]
        owners = [layer for layer in layers if layer.tool_of(key)]
        # Namesakes may keep their keys in different stores.
        candidates = [self] if self in owners or not owners else owners
        return any(layer._end(key, status, result) for layer in candidates)

    def _end(self, key: str, status: str, result: Any) -> bool:
        anonymous = _ANONYMOUS_SESSION.search(key)
        store = (anonymous and find_anonymous_store(anonymous[1])) or self.store()
        packed = store.pack(self.tool_of(key), result) if status == claim.DONE else None
        if status == claim.DONE and packed is None:
            raise ConfigurationError(f"a result of type {type(result).__name__} cannot be stored")
        return store.cell(Claim, key, self.rules).apply(Claim.end, Ending(None, status, packed))

    def _stored_key(self, business_key: Any) -> str:
        tools = {tool.id: tool for tool, _ in self._owners() if tool is not None}
        if self.key is None or len(tools) != 1 or callable(self.per):
            raise ConfigurationError("pass the `key` attribute of the OutcomeUnknownError")
        call = new_call(tools.popitem()[1], (), {})
        per, key = _business_scope(call), digest(_KEYS.of_value(call.tool_name, business_key))
        return self.cell(self.per or per, call.session, call.tool, True, key=key).key

    def tool_of(self, key: str) -> Tool | None:
        """Return the tool of this layer that the key belongs to, if there is one."""
        store = self.store()
        tools = [tool for tool, _ in self._owners() if tool is not None]
        return next((tool for tool in tools if key.startswith(self.stem(store, tool, True))), None)


def _business_scope(call: ToolCall) -> Per | None:
    return None if call.session is None or call.session.tenant is None else "tenant"


async def _bid(call: ToolCall, cell: Cell, bid: Bid) -> Standing:
    """Take the key, or wait until whoever has it is done."""

    def undo(standing: Standing) -> tuple[Any, Ending] | None:
        is_ours = standing.status == claim.YOURS
        return (Claim.end, Ending(bid.holder.id, claim.FREE)) if is_ours else None

    standing = await cell.ask(call, Claim.bid, bid, undo)
    if standing.status != claim.RUNNING:
        return standing
    if any(outer.call_id == standing.holder for outer in call.outwards()):
        return Standing(claim.UNKNOWN)  # The first call made this one, and would wait for itself.
    with Place(cell.id, call) as place:
        while True:
            if place.is_first:
                standing = await cell.ask(call, Claim.bid, bid, undo)
                if standing.status != claim.RUNNING:
                    return standing
            await place.wait_in_time(call, "the first call with its key", cell.store.poll)


def _answer_duplicate(call: ToolCall, cell: Cell, standing: Standing) -> Any:
    name = call.tool_name
    if standing.status == claim.OTHER_ARGUMENTS:
        raise ValidationError(
            f"'{name}' has already been called for this key, with other arguments",
            tool_name=name,
            errors=[{"field": "key", "expected": "a new key", "got": "a used key"}],
            advice="it has already been called for this item, with other arguments, and can act "
            "on each only once. Do not work around that.",
        )
    reason = "may have acted, and its outcome is unknown"
    if standing.status == claim.DONE:
        reason = "has run, but its result could not be kept"
        result = (
            NO_VALUE if standing.result is None else cell.store.unpack(call.tool, standing.result)
        )
        if result is not NO_VALUE:
            emit("duplicate_answered", call, logging.INFO, key=cell.key)
            return result
    raise OutcomeUnknownError(
        f"an earlier call to '{name}' with the same key {reason}; find out what happened, then "
        "pass this error's key to AtMostOnce.resolve or AtMostOnce.release",
        tool_name=name,
        key=cell.key,
    )


def _ending(call: ToolCall, cell: Cell, value: Any, error: BaseException | None) -> Ending:
    if error is not None:
        return Ending(call.call_id, claim.UNKNOWN if call.may_have_acted else claim.FREE)
    if is_pause_value(value):
        return Ending(call.call_id, claim.FREE)
    packed = None if is_control_value(value) else cell.store.pack(call.tool, value)
    return Ending(call.call_id, claim.DONE, packed)


async def _record(call: ToolCall, cell: Cell, ending: Ending) -> None:
    try:
        was_open = await cell.tell(call, Claim.end, ending)
    finally:
        wake_first(cell.id)
    if was_open and ending.status == claim.UNKNOWN:
        emit("outcome_unknown", call, logging.WARNING, key=cell.key)


async def _check_late_result(call: ToolCall, value: Any) -> tuple[Any, Exception | None]:
    """A result that comes after the timeout has not been through the result checks."""
    try:
        for result_check in reversed(call.tool.result_checks):
            value = await result_check.check(call, value, None)
    except Exception as error:
        return None, error
    return value, None
