"""What the stores that other processes see have in common, above all what an outage means."""

import atexit
import logging
import re
import sys
import weakref
from collections.abc import Sequence
from typing import Any

from agentguard._support import collector
from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK, after_fork
from agentguard._support.loops import running_loop
from agentguard._support.signals import pass_on_signal
from agentguard.algorithms.machine import Machine
from agentguard.algorithms.slots import Slots
from agentguard.algorithms.steps import ADMIT, APPLY, CHECK, Replies
from agentguard.core.call import ToolCall
from agentguard.core.deadlines import out_of_time, time_to_wait
from agentguard.core.events import emit
from agentguard.core.runtime import RUNTIME
from agentguard.core.sync import run_sync
from agentguard.core.tool import Tool
from agentguard.core.waiting import can_await, event_loop
from agentguard.errors import ConfigurationError, StoreUnavailableError
from agentguard.stores import results
from agentguard.stores.base import Batch, Cell, Receipt, Step, Store, undoing
from agentguard.stores.batcher import Batcher
from agentguard.stores.commands import Command, Outage
from agentguard.stores.history import ACCEPT, DataLost
from agentguard.stores.local_fallback import LocalFallback, is_kept_locally, only_keeps_count
from agentguard.stores.optimistic import OptimisticBatch
from agentguard.stores.transport import Transport, peek
from agentguard.stores.urls import Address

_RENEWALS_PER_LEASE = 3
_MAX_HELD_CHARGES = 50_000
_OPEN_STORES: "weakref.WeakSet[SharedStore]" = weakref.WeakSet()


class SharedStore(Store):
    """State in a database, reached through a transport.

    Attributes:
        label: Names the store in messages, without any password.
        tools_cut_off: The tools whose listeners have heard of an outage, and not yet of its end.
    """

    is_shared = True
    poll = 0.02

    def __init__(self, transport: Transport, address: Address) -> None:
        self.id = f"{unique_id()}:"
        self.address = address
        self.label = transport.label
        self.lease = address.lease
        self.transport = transport
        self.local = LocalFallback()
        self.batcher = Batcher(transport, self.lease / _RENEWALS_PER_LEASE)
        self.tools_cut_off: set[str] = set()
        with LOCK:
            _OPEN_STORES.add(self)

    def cell(self, machine: type[Machine], key: str, rules: Any, *, pinned: bool = False) -> Cell:
        return Cell(self, machine, _encodable(key), rules)

    def batch(self, steps: Sequence[Step]) -> Batch:
        can_run = self.transport.can_run(steps[0].cell.machine)
        return _SharedBatch(self, steps) if can_run else OptimisticBatch(*steps)

    def batch_key(self, cell: Cell) -> str:
        return self.id if self.transport.can_run(cell.machine) else cell.id

    def keys(self, prefix: str) -> list[str]:
        try:
            return self.transport.keys(_encodable(prefix))
        except ConfigurationError:
            raise
        except Exception as error:
            pass_on_signal(error)
            reason = self.transport.explain(error)
        if self.tools_cut_off and is_kept_locally(prefix):
            return self.local.keys(prefix)
        raise self.unavailable(reason)

    def keep_renewing(self, owner: object, batch: Batch) -> None:
        self.batcher.repeat(owner, getattr(batch, "renew", batch.post))

    def stop_renewing(self, owner: object) -> None:
        self.batcher.stop_repeating(owner)

    def peek(self, machine: type[Machine], key: str) -> tuple[Any, float]:
        """Return a copy of a state, and the store's time. It needs no rules and writes nothing."""
        now, replies, _ = self.batch([Step(self.cell(machine, key, None), peek)]).run(APPLY)
        return replies and replies[0], now

    def accept_loss(self) -> None:
        """Let every worker go on with what the store holds now."""
        _SharedBatch(self, ()).run(ACCEPT)

    def pack(self, tool: Tool | None, result: Any) -> Any:
        return results.pack(tool, result)

    def unpack(self, tool: Tool, packed: Any) -> Any:
        return results.unpack(tool, packed)

    def flush(self) -> None:
        """Wait, for at most the timeout, until the writes that are still held have been sent."""
        if unsent := self.batcher.flush():
            emit("store_writes_lost", None, logging.WARNING, store=self.label, count=unsent)

    def close(self) -> None:
        """Disconnect for good, and drop the writes that are still held."""
        _OPEN_STORES.discard(self)
        self.batcher.close()

    def unavailable(self, reason: str, tool_name: str = "") -> StoreUnavailableError:
        return self._refusal(f"did not answer ({reason}); try again when it is back", tool_name)

    def has_lost_data(self, tool_name: str) -> StoreUnavailableError:
        return self._refusal(
            "has lost data: it was emptied, rolled back or replaced, so spend may be forgotten and "
            "side effects could run again; to go on with what it holds, run "
            "`agentguard store accept-loss --store URL`",
            tool_name,
        )

    def _refusal(self, problem: str, tool_name: str) -> StoreUnavailableError:
        problem = f"the store at {self.label} {problem}"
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
        self.batcher.retire()
        self.transport.start_afresh()
        self.batcher = Batcher(self.transport, self.lease / _RENEWALS_PER_LEASE)

    def __repr__(self) -> str:
        return f"SharedStore({self.label!r})"


class _SharedBatch(Batch):
    def __init__(self, store: SharedStore, steps: Sequence[Step]) -> None:
        self._store = store
        self._steps = steps
        self._requests: dict[str, Any] = {}
        self._has_slots = any(step.cell.machine is Slots for step in steps)
        self._renewal: Command | None = None

    def run(self, mode: str = ADMIT) -> Receipt:
        collector.catch_up()
        store, steps = self._store, self._steps
        command = self._command(mode, must_arrive=False)
        try:
            run_sync(store.batcher.deliver(command, None, None))
        finally:
            if command.receipt is None:
                command.abandon()
        operations = {step.operation.__name__ for step in steps}
        if operations == {"reset"}:
            store.local.run(steps, APPLY)
        if operations in ({"reset"}, {"hold"}):
            store.local.follow_switches(steps, None)
        if command.receipt is not None:
            return command.receipt
        reason = self._why_unanswered(command)
        if store.tools_cut_off and operations == {"read"} and is_kept_locally(steps[0].cell.key):
            return RUNTIME.clock.wall(), store.local.run(steps, APPLY), True
        raise store.unavailable(reason)

    async def ask(self, call: ToolCall, mode: str = ADMIT) -> Receipt:
        store, command = self._store, self._command(mode, must_arrive=False)
        try:
            loop = event_loop(call.tool_name) if can_await(call) else None
            await store.batcher.deliver(command, loop, time_to_wait(call))
            if (receipt := command.receipt) is not None:
                if store.tools_cut_off:
                    store.report_answer(call)
                if receipt[1] or store.local.held_open:
                    store.local.follow_switches(self._steps, receipt[1])
                if self._has_slots and mode == ADMIT:
                    held = {step.cell for step in undoing(self._steps, receipt)}
                    store.local.follow([step for step in self._steps if step.cell in held])
                return receipt
            if command.error is None and time_to_wait(call) == 0:
                raise out_of_time(call, "the store")
            reason = self._why_unanswered(command, call.tool_name)
        except BaseException:
            command.abandon()
            raise
        command.abandon()
        store.report_outage(call, reason)
        return self._do_without(call, mode, reason)

    async def tell(self, call: ToolCall, *, locally: bool = False) -> Replies:
        # What is being closed or collected cannot wait.
        is_closing = not can_await(call) or isinstance(sys.exception(), GeneratorExit)
        if locally or (call.tool.is_async and is_closing):
            return self._post(locally)
        store, command = self._store, self._ending()
        loop = running_loop() if can_await(call) else None
        await store.batcher.deliver(command, loop, time_to_wait(call))
        if command.receipt is not None:
            return command.receipt[1]
        if command.error is not None or store.batcher.pending.is_stalled():
            store.report_outage(call, str(command.error or self._silence))
        return None

    def post(self, *, locally: bool = False) -> None:
        self._post(locally)

    def renew(self) -> None:
        self._store.local.run(self._steps, APPLY)
        if self._renewal is None or self._renewal.receipt is not None:  # One held up is enough.
            self._renewal = self._command(APPLY, must_arrive=True)
            self._store.batcher.post(self._renewal)

    def _post(self, locally: bool) -> Replies:
        store = self._store
        if not locally:
            store.batcher.post(self._ending())
            return None
        if for_later := [step for step in self._steps if not is_kept_locally(step.cell.key)]:
            store.batch(for_later).post()
        return store.local.run(self._steps, APPLY)

    def _do_without(self, call: ToolCall, mode: str, reason: str) -> Receipt:
        """Decide with local state, and hold the charges for later. What must be exact refuses."""
        store, steps = self._store, self._steps
        for_later = [step for step in steps if not is_kept_locally(step.cell.key)]
        has_room = len(store.batcher.pending) < _MAX_HELD_CHARGES
        if for_later and not (has_room and all(map(only_keeps_count, for_later))):
            raise store.unavailable(reason, call.tool_name)
        receipt = RUNTIME.clock.wall(), store.local.run(steps, mode), True
        if for_later and mode != CHECK and (mode == APPLY or undoing(steps, receipt)):
            store.batch(for_later).post()
        return receipt

    def _ending(self) -> Command:
        if self._has_slots:
            self._store.local.follow(self._steps)
        return self._command(APPLY, must_arrive=True)

    def _command(self, mode: str, must_arrive: bool) -> Command:
        if (request := self._requests.get(mode)) is None:
            request = self._requests[mode] = self._store.transport.prepare(self._steps, mode)
        return Command(request, must_arrive, self._take_back if mode == ADMIT else None)

    def _take_back(self, receipt: Receipt) -> None:
        if steps := undoing(self._steps, receipt):
            undo = _SharedBatch(self._store, steps)._command(APPLY, must_arrive=True)
            self._store.batcher.post(undo, first=True)

    def _why_unanswered(self, command: Command, tool_name: str = "") -> str:
        """Return the cause of an outage, and raise anything else."""
        if isinstance(error := command.error, ConfigurationError):
            raise ConfigurationError(*error.args)  # A copy, since many callers may share it.
        if isinstance(error, DataLost):
            raise self._store.has_lost_data(tool_name)
        if error is not None and not isinstance(error, Outage):
            raise error
        return str(error or self._silence)

    @property
    def _silence(self) -> str:
        return f"no reply within {self._store.transport.timeout:g} s"


def _encodable(key: str) -> str:
    """Escape lone surrogates, which an id parsed from JSON may hold and UTF-8 cannot."""
    if key.isascii():
        return key
    return re.sub("[\ud800-\udfff]", lambda match: f"%u{ord(match[0]):X}", key)


@after_fork
def _start_afresh() -> None:
    for store in tuple(_OPEN_STORES):
        store.start_afresh()


@atexit.register
def _send_what_is_left() -> None:
    collector.catch_up()
    for store in tuple(_OPEN_STORES):
        store.flush()
