"""What a store offers: operations on the states of machines, applied together or not at all."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from agentguard._support.copies import private_copy
from agentguard._support.values import NO_VALUE
from agentguard.algorithms.machine import FOREVER, Machine, Operation, Reply
from agentguard.algorithms.steps import ADMIT, APPLY, BoundStep, Replies
from agentguard.core.call import ToolCall
from agentguard.core.tool import Tool

Receipt: TypeAlias = tuple[float, Replies, bool]
"""When the steps ran, in UTC; their replies; and whether local state answered, in an outage."""


class Cell:
    """One machine's state in one store, with the rules to run it by."""

    __slots__ = ("key", "machine", "rules", "store")

    def __init__(self, store: "Store", machine: type[Machine], key: str, rules: Any) -> None:
        self.store = store
        self.machine = machine
        self.key = key
        self.rules = rules

    @property
    def id(self) -> str:
        """Tells this state from every other in the process."""
        return self.store.id + self.key

    def with_rules(self, rules: Any) -> "Cell":
        """Return a handle on the same state, to run it by other rules."""
        twin = copy.copy(self)
        twin.rules = rules
        return twin

    def apply(self, operation: Operation[Reply], argument: Any = None) -> Reply:
        """Run the operation, blocking until it is done."""
        return cast(Reply, _only(self._batch(operation, argument).run(APPLY)[1]))

    async def ask(self, call: ToolCall, operation: Operation[Reply], argument: Any = None) -> Reply:
        """Run the operation for a call, within its time, and without blocking an event loop.

        Raises:
            StoreUnavailableError: The store did not answer.
        """
        return cast(Reply, _only((await self._batch(operation, argument).ask(call, APPLY))[1]))

    async def take(self, call: ToolCall, operation: Operation[Reply], argument: Any) -> Reply:
        """Like `ask`, for an admission. If the caller never sees the reply, it is taken back."""
        return cast(Reply, _only((await self._batch(operation, argument).ask(call, ADMIT))[1]))

    async def tell(
        self, call: ToolCall, operation: Operation[Reply], argument: Any = None
    ) -> Reply | None:
        """Record an ending. It survives cancellation and outages, and then returns None."""
        return cast(Reply | None, _only(await self._batch(operation, argument).tell(call)))

    def post(self, operation: Operation[Any], argument: Any = None) -> None:
        """Like `tell`, but return at once."""
        self._batch(operation, argument).post()

    def keep_renewing(self, owner: object, operation: Operation[Any], argument: Any) -> None:
        """Run the operation often enough to keep a lease, until `store.stop_renewing(owner)`."""
        if self.store.is_shared:
            self.store.keep_renewing(owner, self._batch(operation, argument))

    def _batch(self, operation: Operation[Any], argument: Any) -> "Batch":
        return self.store.batch([Step(self, operation, argument)])


@dataclass(slots=True)
class Step:
    """One operation. One that is not binding takes nothing if it refuses, but stops no other."""

    cell: Cell
    operation: Operation[Any]
    argument: Any = None
    is_binding: bool = True

    def bound_to(self, state: Machine, place: int) -> BoundStep:
        operation, rules = self.operation, self.cell.rules
        return place, operation, state, rules, self.argument, state.on_calendar, self.is_binding


class Batch:
    """Steps that their store applies as one. It may be used many times.

    These methods suit a store that answers at once. Modes are those of `algorithms.steps`.
    """

    __slots__ = ()

    def run(self, mode: str = ADMIT) -> Receipt:
        """Apply the steps, blocking until that is done."""
        raise NotImplementedError

    async def ask(self, call: ToolCall, mode: str = ADMIT) -> Receipt:
        """Apply the steps for a call. An admission that the call never hears of is taken back."""
        return self.run(mode)

    async def tell(self, call: ToolCall, *, locally: bool = False) -> Replies:
        """Record an ending. With `locally`, it belongs to an admission that local state gave."""
        return self.run(APPLY)[1]

    def post(self, *, locally: bool = False) -> None:
        """Like `tell`, but return at once."""
        self.run(APPLY)


class Store:
    """A place for state. It knows no policy.

    Attributes:
        id: Tells this store from every other in the process.
        is_shared: Whether other processes see it. If not, it shares one lock with all such stores.
        lease: Seconds after which a holder that has not renewed its permit is taken for dead.
        poll: Seconds between a waiter's looks, if other processes can free what it waits for.
    """

    id: str
    is_shared = False
    lease = FOREVER
    poll: float | None = None

    def cell(self, machine: type[Machine], key: str, rules: Any, *, pinned: bool = False) -> Cell:
        """Return a handle on a state. In memory, a `pinned` one lasts as long as the store."""
        raise NotImplementedError

    def batch(self, steps: Sequence[Step]) -> Batch:
        raise NotImplementedError

    def batch_key(self, cell: Cell) -> str:
        """Return what the cells that can go in one batch with this one have in common."""
        return ""

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that start with `prefix`."""
        raise NotImplementedError

    def keep_renewing(self, owner: object, batch: Batch) -> None:
        """Apply the batch several times in each lease."""

    def stop_renewing(self, owner: object) -> None:
        """Let the owner's lease run out, if it has one."""

    def pack(self, tool: Tool | None, result: Any) -> Any:
        """Return a tool's result in the form to store, or None if it cannot be stored."""
        kept = private_copy(result)
        if kept is NO_VALUE:  # One that cannot be copied is shared, unless reading it uses it up.
            return None if hasattr(result, "__next__") or hasattr(result, "__anext__") else [result]
        return [kept]

    def unpack(self, tool: Tool, packed: Any) -> Any:
        """Return the result that was packed, or `NO_VALUE` if it cannot be rebuilt."""
        result = private_copy(packed[0])
        return packed[0] if result is NO_VALUE else result


def undoing(steps: Sequence[Step], receipt: Receipt) -> list[Step]:
    """Return the steps that take an admission back. One that was refused has taken nothing."""
    at, replies, _ = receipt
    undone = []
    for place, step in enumerate(steps):
        cell, reply = step.cell, replies.get(place) if replies else None
        if reply is not None and cell.machine.refuses(reply):
            if step.is_binding:
                return []
        elif opposite := cell.machine.undoing(step.argument, reply, at):
            undone.append(Step(cell, *opposite))
    return undone


def _only(replies: Replies) -> Any:
    return replies[0] if replies else None
