"""Runs a side effect once for each key, and gives duplicates the first call's result."""

import functools
import logging
import os
import re
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec

from agentguard import kit
from agentguard.algorithms import claim
from agentguard.algorithms.claim import Bid, Claim, Ending, Standing
from agentguard.algorithms.machine import DAY, Holder
from agentguard.errors import ConfigurationError, OutcomeUnknownError, ValidationError
from agentguard.kit import (
    NO_VALUE,
    RUNTIME,
    Cell,
    Handler,
    KeyMaker,
    Per,
    Scope,
    StatefulLayer,
    Tool,
    ToolCall,
    settings,
)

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
        ttl: settings.Duration = DAY,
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
        kit.require_callable_from(tool, "AtMostOnce(key=)", self.key)
        if self.key is None and (injected := tool.parameters.injected()):
            raise ConfigurationError(
                f"what '{tool.name}' does may depend on its injected '{min(injected)}', "
                "so at_most_once needs key="
            )
        scope = self.scope(tool)

        async def run(call: ToolCall) -> Any:
            arguments = kit.digest((_KEYS if self.key is None else _LENIENT_KEYS).of_inputs(call))
            key = _Key(call, await self._find(call, scope, arguments), arguments)
            try:
                return await key.run(inner)
            except BaseException as error:
                if not isinstance(error, GeneratorExit):
                    key.let_go()
                raise

        return run

    @property
    def exposure(self) -> int:
        if self.per is not None:
            return 0
        return kit.lost_sessions.SCOPES if self.key is None else kit.lost_sessions.SCOPES_BY_TENANT

    async def _find(self, call: ToolCall, scope: Scope, arguments: str) -> Cell:
        session = call.session
        if self.key is not None:
            business_key = await kit.consult(call, "AtMostOnce(key=)", self.key, call)
            if business_key is None:
                raise ConfigurationError(f"key= of '{call.tool_name}' returned None")
            key = kit.digest(_KEYS.of_value(call.tool_name, business_key))
            per = _business_scope(call)
        else:
            key = kit.digest(arguments + self._instance_of(call))
            per = None if session is None or session.owner.is_transparent else "session"
        cell = await scope.cell(call, per, key)
        call.idempotency_key = kit.digest(f"{call.tool_name}:{cell.key.split(':', 2)[2]}")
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
        return kit.name_of(call.arguments[receiver])

    def _settle(self, key: Any, status: str, result: Any) -> bool:
        if not (isinstance(key, str) and key.startswith(f"{Claim.kind}:")):
            key = self._stored_key(key)
        with kit.LOCK:
            layers = {chain.tool.options.get("at_most_once") for chain in RUNTIME.chains}
        owners = [layer for layer in layers if layer and layer.tool_of(key)]
        # Namesakes may keep their keys in different stores.
        candidates = [self] if self in owners or not owners else owners
        return any(layer._end(key, status, result) for layer in candidates)

    def _end(self, key: str, status: str, result: Any) -> bool:
        anonymous = _ANONYMOUS_SESSION.search(key)
        store = (anonymous and kit.find_memory_of(anonymous[1])) or self.store()
        packed = store.pack(self.tool_of(key), result) if status == claim.DONE else None
        if status == claim.DONE and packed is None:
            raise ConfigurationError(f"a result of type {type(result).__name__} cannot be stored")
        return store.cell(Claim, key, self.rules).apply(Claim.end, Ending(None, status, packed))

    def _stored_key(self, business_key: Any) -> str:
        tools = {scope.tool.id: scope.tool for scope in self.scopes}
        if self.key is None or len(tools) != 1 or callable(self.per):
            raise ConfigurationError("pass the `key` attribute of the OutcomeUnknownError")
        call = kit.new_call(tools.popitem()[1], (), {})
        per, key = _business_scope(call), kit.digest(_KEYS.of_value(call.tool_name, business_key))
        return self.cell(self.per or per, call.session, call.tool, True, key=key).key

    def tool_of(self, key: str) -> Tool | None:
        """Return the tool of this layer that the key belongs to, if there is one."""
        store = self.store()
        tools = [scope.tool for scope in self.scopes]
        return next((tool for tool in tools if key.startswith(self.stem(store, tool, True))), None)


def _business_scope(call: ToolCall) -> Per | None:
    return None if call.session is None or call.session.tenant is None else "tenant"


class _Key:
    """One call's bid for a key, and its hold on the key if it gets it."""

    def __init__(self, call: ToolCall, cell: Cell, arguments: str) -> None:
        self._call = call
        self._cell = cell
        # A user's layer may bid twice in one call, and each bid is a holder of its own.
        self._holder = Holder(f"{call.call_id}.{os.urandom(4).hex()}", cell.store.lease)
        self._bid = Bid(self._holder, arguments)
        self._earlier_attempts = len(call.attempts)
        self._is_settled = False

    async def run(self, inner: Handler) -> Any:
        call = self._call
        standing = await self._take()
        if standing.status != claim.YOURS:
            self._is_settled = True
            return _answer_duplicate(call, self._cell, standing)
        self._cell.keep_renewing(self, Claim.renew, self._holder)
        try:
            value = await inner(call)
        except BaseException as error:
            await kit.clean_up(call, functools.partial(self._settle, None, error))
            raise
        await self._settle(value, None)
        return value

    def let_go(self) -> None:
        """Leave no key running after an interrupt. It does nothing to a key that is not ours."""
        if not self._is_settled:
            self._cell.store.stop_renewing(self)
            self._cell.post(Claim.end, self._without_result())
            kit.wake_first(self._cell.id)

    async def _take(self) -> Standing:
        """Take the key, or wait until whoever has it is done."""
        call, cell = self._call, self._cell
        standing = await cell.take(call, Claim.bid, self._bid)
        if standing.status != claim.RUNNING:
            return standing
        holder = standing.holder.partition(".")[0]
        if any(caller.call_id == holder for caller, _ in kit.callers_of(call)):
            return Standing(claim.UNKNOWN)  # The first call made this one, and waits for it.
        with kit.Place(cell.id, call) as place:
            while True:
                if place.is_first:
                    standing = await cell.take(call, Claim.bid, self._bid)
                    if standing.status != claim.RUNNING:
                        return standing
                await place.wait_in_time(call, "the first call with its key", cell.store.poll)

    async def _settle(self, value: Any, error: BaseException | None) -> None:
        self._cell.store.stop_renewing(self)
        attempt = self._call.attempt
        if attempt is None or attempt.unfinished is None:
            await self._record(self._ending(value, error))
        else:
            await self._record(Ending(self._holder.id, claim.UNKNOWN))
            await attempt.unfinished.then(self._settle_late)
        self._is_settled = True

    async def _settle_late(self, value: Any, error: BaseException | None) -> None:
        """A result that comes after the timeout has not been through the result checks."""
        try:
            for result_check in reversed(self._call.tool.result_checks) if error is None else ():
                value = await result_check.check(self._call, value, None)
        except Exception as rejection:
            error = rejection
        await self._record(self._ending(value, error))

    def _ending(self, value: Any, error: BaseException | None) -> Ending:
        if error is not None or kit.is_error_value(value):
            return self._without_result()
        if kit.is_pause_value(value):
            return Ending(self._holder.id, claim.FREE)
        packed = (
            None if kit.is_control_value(value) else self._cell.store.pack(self._call.tool, value)
        )
        return Ending(self._holder.id, claim.DONE, packed)

    def _without_result(self) -> Ending:
        attempts = self._call.attempts[self._earlier_attempts :]
        may_have_acted = any(attempt.may_have_acted for attempt in attempts)
        return Ending(self._holder.id, claim.UNKNOWN if may_have_acted else claim.FREE)

    async def _record(self, ending: Ending) -> None:
        try:
            was_open = await self._cell.tell(self._call, Claim.end, ending)
        finally:
            kit.wake_first(self._cell.id)
        if was_open and ending.status == claim.UNKNOWN:
            kit.emit("outcome_unknown", self._call, logging.WARNING, key=self._cell.key)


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
            kit.emit("duplicate_answered", call, logging.INFO, key=cell.key)
            return result
    raise OutcomeUnknownError(
        f"an earlier call to '{name}' with the same key {reason}; find out what happened, then "
        "pass this error's key to AtMostOnce.resolve or AtMostOnce.release",
        tool_name=name,
        key=cell.key,
    )
