"""What the stores that other processes see have in common, above all what an outage means."""

import atexit
import logging
import re
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK, after_fork
from agentguard._support.values import NO_VALUE
from agentguard.algorithms.machine import Machine
from agentguard.core.call import ToolCall
from agentguard.core.drivers import run_sync
from agentguard.core.events import emit
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError, StoreUnavailableError
from agentguard.stores import results
from agentguard.stores.base import Cell, Operation, Reply, Store, Undo
from agentguard.stores.commands import Command, Outage
from agentguard.stores.courier import Courier
from agentguard.stores.stand_in import StandIn, cannot_refuse, receipt_for_now
from agentguard.stores.transport import Target, Transport, peek

_RENEWALS_PER_LEASE = 3
_MAX_HELD_CHARGES = 50_000
_OPEN_STORES: "weakref.WeakSet[SharedStore]" = weakref.WeakSet()


class SharedStore(Store):
    """State in a database, reached through a transport.

    Attributes:
        label: Names the store in messages, without any password.
    """

    is_shared = True
    poll = 0.02

    def __init__(self, transport: Transport, lease: float) -> None:
        self.id = f"{unique_id()}:"
        self.label = transport.label
        self.lease = lease
        self.transport = transport
        self.stand_in = StandIn()
        self.courier = self._new_courier()
        self.tools_cut_off: set[str] = set()
        """The tools whose listeners have heard of an outage, and not yet of its end."""
        with LOCK:
            _OPEN_STORES.add(self)

    def cell(self, machine: type[Machine], key: str, rules: Any, *, pinned: bool = False) -> Cell:
        return _SharedCell(self, Target(machine, ((_encodable(key), rules),)))

    def group(self, cells: Sequence[Cell]) -> Cell:
        members = tuple([(cell.key, cell.rules) for cell in cells])
        return _SharedCell(self, Target(cells[0].machine, members, is_group=True))

    def keys(self, prefix: str) -> list[str]:
        try:
            return self.transport.keys(_encodable(prefix))
        except ConfigurationError:
            raise
        except Exception as error:
            reason = self.transport.explain(error)
        if self.tools_cut_off and StandIn.keeps(prefix):
            return self.stand_in.keys(prefix)
        raise self.unavailable(reason)

    def peek(self, machine: type[Machine], key: str) -> tuple[Any, float]:
        """Return a copy of a state, and the store's time. It needs no rules and writes nothing."""
        return self.cell(machine, key, None).apply(peek)

    def pack(self, tool: Tool | None, result: Any) -> Any:
        return results.pack(tool, result)

    def unpack(self, tool: Tool, packed: Any) -> Any:
        return results.unpack(tool, packed)

    def flush(self) -> None:
        """Wait, for at most the timeout, until the writes that are still held have been sent."""
        if unsent := self.courier.flush():
            emit("store_writes_lost", None, logging.WARNING, store=self.label, count=unsent)

    def close(self) -> None:
        """Disconnect for good, and drop the writes that are still held."""
        _OPEN_STORES.discard(self)
        self.courier.close()

    def unavailable(self, reason: str, tool_name: str = "") -> StoreUnavailableError:
        problem = f"the store at {self.label} did not answer ({reason}); try again when it is back"
        message = f"'{tool_name}' did not run, because {problem}" if tool_name else problem
        return StoreUnavailableError(message, tool_name=tool_name)

    def report_outage(self, call: ToolCall, reason: str) -> None:
        if call.tool_name not in self.tools_cut_off:
            self.tools_cut_off.add(call.tool_name)
            emit("store_unavailable", call, logging.WARNING, store=self.label, error=reason)

    def report_answer(self, call: ToolCall) -> None:
        if call.tool_name in self.tools_cut_off:
            self.tools_cut_off.discard(call.tool_name)
            emit("store_recovered", call, logging.INFO, store=self.label)

    def start_afresh(self) -> None:
        """Leave the parent's connection, leases and unsent writes to the parent."""
        self.transport.start_afresh()
        self.courier = self._new_courier()

    def _new_courier(self) -> Courier:
        return Courier(self.transport, self.lease / _RENEWALS_PER_LEASE)

    def __repr__(self) -> str:
        return f"SharedStore({self.label!r})"


class _SharedCell(Cell):
    store: SharedStore
    _latest: tuple[Any, Any, Any] = (None, None, None)
    """The last operation, its argument and their request. Most calls ask for the same again."""

    def __init__(self, store: SharedStore, target: Target) -> None:
        key, rules = target.members[0]
        super().__init__(store, target.machine, key, None if target.is_group else rules)
        self._target = target
        self._has_stand_in = StandIn.keeps(target.machine.kind)

    def apply(self, operation: Operation[Reply], argument: Any = None) -> Reply:
        store, command = self.store, self._command(operation, argument, must_arrive=False)
        try:
            run_sync(store.courier.deliver(command, None, None))
        finally:
            command.abandon()
        if self._has_stand_in and operation.__name__ == "reset":
            store.stand_in.apply(self, operation, argument)
        if command.reply is not NO_VALUE:
            return cast(Reply, command.reply)
        reason = self._why_unanswered(command)
        if self._has_stand_in and store.tools_cut_off and operation.__name__ == "read":
            return store.stand_in.apply(self, operation, argument)
        raise store.unavailable(reason)

    def at_once(self, operation: Operation[Reply], argument: Any = None) -> Reply | None:
        return None

    async def ask(
        self,
        call: ToolCall,
        operation: Operation[Reply],
        argument: Any,
        undo: Undo[Reply] | None = None,
    ) -> Reply:
        store, courier = self.store, self.store.courier
        can_be_held = (
            cannot_refuse(self._target, operation) and len(courier.outbox) < _MAX_HELD_CHARGES
        )
        command = self._command(operation, argument, can_be_held, undo)
        try:
            await courier.deliver(command, _loop_of(call), call.time_to_wait)
            if (reply := command.reply) is not NO_VALUE:
                if store.tools_cut_off:
                    store.report_answer(call)
                if self._has_stand_in:
                    store.stand_in.follow(call, self, operation, argument, reply)
                return cast(Reply, reply)
            if command.error is None and call.time_to_wait == 0:
                raise call.out_of_time("the store")
            reason = self._why_unanswered(command)
            store.report_outage(call, reason)
        except BaseException:
            command.abandon()
            raise
        if can_be_held:
            return cast(Reply, receipt_for_now())
        command.abandon()
        if self._has_stand_in:
            return store.stand_in.ask(call, self, operation, argument)
        raise store.unavailable(reason, call.tool_name)

    async def tell(
        self, call: ToolCall, operation: Operation[Reply], argument: Any
    ) -> Reply | None:
        store = self.store
        if self._has_stand_in:
            is_local, reply = store.stand_in.tell(call, self, operation, argument)
            if is_local:
                return reply
        command = self._command(operation, argument, must_arrive=True)
        if call.tool.is_async and (call.detached or isinstance(sys.exception(), GeneratorExit)):
            store.courier.post(command)  # What is being closed or collected cannot wait.
            return None
        await store.courier.deliver(command, _loop_of(call), call.time_to_wait)
        if command.reply is not NO_VALUE:
            return cast(Reply, command.reply)
        if command.error is not None or store.courier.outbox.is_stalled():
            store.report_outage(call, str(command.error or self._silence))
        return None

    def keep_renewing(self, operation: Operation[Any], argument: Any) -> Callable[[], None]:
        courier = self.store.courier
        latest: Command | None = None

        def renew() -> None:
            nonlocal latest
            if self._has_stand_in:
                self.store.stand_in.apply(self, operation, argument)
            if latest is None or latest.reply is not NO_VALUE:  # One held up is enough.
                courier.post(latest := self._command(operation, argument, must_arrive=True))

        return courier.repeat(renew)

    def _command(
        self,
        operation: Operation[Any],
        argument: Any,
        must_arrive: bool,
        undo: Undo[Any] | None = None,
    ) -> Command:
        latest = self._latest
        if latest[0] is not operation or latest[1] != argument:
            request = self.store.transport.prepare(self._target, operation, argument)
            self._latest = latest = operation, argument, request
        return Command(
            latest[2], must_arrive, undo and (lambda reply: self._take_back(undo(reply)))
        )

    def _take_back(self, undoing: tuple[Operation[Any], Any] | None) -> None:
        if undoing is not None:
            self.store.courier.post(self._command(*undoing, must_arrive=True), first=True)

    def _why_unanswered(self, command: Command) -> str:
        """Return the cause of an outage, and raise anything else."""
        if isinstance(error := command.error, ConfigurationError):
            raise ConfigurationError(*error.args)  # A copy, since many callers may share it.
        if error is not None and not isinstance(error, Outage):
            raise error
        return str(error or self._silence)

    @property
    def _silence(self) -> str:
        return f"no reply within {self.store.transport.timeout:g} s"


def _encodable(key: str) -> str:
    """Escape lone surrogates, which an id parsed from JSON may hold and UTF-8 cannot."""
    if key.isascii():
        return key
    return re.sub("[\ud800-\udfff]", lambda match: f"%u{ord(match[0]):X}", key)


def _loop_of(call: ToolCall) -> Any:
    """Return the event loop to wait on. An async call that is being collected may have none."""
    if not call.is_async or (asyncio := sys.modules.get("asyncio")) is None:
        return None
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@after_fork
def _start_afresh() -> None:
    for store in tuple(_OPEN_STORES):
        store.start_afresh()


@atexit.register
def _send_what_is_left() -> None:
    for store in tuple(_OPEN_STORES):
        store.flush()
