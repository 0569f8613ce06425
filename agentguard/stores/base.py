"""What a store offers: atomic operations on the states of machines. It knows no policy."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from agentguard._support.copies import private_copy
from agentguard._support.values import NO_VALUE
from agentguard.algorithms.machine import FOREVER, Machine
from agentguard.core.call import ToolCall
from agentguard.core.tool import Tool

Reply = TypeVar("Reply")
Operation: TypeAlias = Callable[[Any, float, Any, Any], Reply]
Undo: TypeAlias = Callable[[Reply], tuple[Operation[Any], Any] | None]
"""Given a reply that its caller never saw, returns the operation and argument that take it back."""


class Cell:
    """One machine's state in one store, with the rules to run it by.

    These methods suit a store that answers at once. One that does I/O overrides them all.

    Attributes:
        id: Tells this state from every other in the process.
        local: The state itself, if it may be read without asking the store.
    """

    local: Any = None

    def __init__(self, store: "Store", machine: type[Machine], key: str, rules: Any) -> None:
        self.store = store
        self.machine = machine
        self.key = key
        self.rules = rules
        self.id = store.id + key

    def apply(self, operation: Operation[Reply], argument: Any = None) -> Reply:
        """Run the operation, blocking until it is done."""
        raise NotImplementedError

    def at_once(self, operation: Operation[Reply], argument: Any = None) -> Reply | None:
        """Run the operation if that takes no I/O. Otherwise do nothing, and return None."""
        return self.apply(operation, argument)

    async def ask(
        self,
        call: ToolCall,
        operation: Operation[Reply],
        argument: Any,
        undo: Undo[Reply] | None = None,
    ) -> Reply:
        """Run an operation that decides whether the call may go on.

        If the caller is cancelled or gives up, and the operation ran all the same, `undo` applies.

        Raises:
            StoreUnavailableError: The store did not answer, and this machine cannot do without it.
        """
        return self.apply(operation, argument)

    async def tell(
        self, call: ToolCall, operation: Operation[Reply], argument: Any
    ) -> Reply | None:
        """Run an operation that records an ending. It survives cancellation, and never fails.

        If the store does not answer, this returns None and the store goes on trying.
        """
        return self.apply(operation, argument)

    def keep_renewing(self, operation: Operation[Any], argument: Any) -> Callable[[], None]:
        """Run the operation often enough to keep a lease. Return a function that stops it."""
        return _do_nothing


class Store:
    """A place for state.

    Attributes:
        id: Tells this store from every other in the process.
        is_shared: Whether other processes see it.
        lease: Seconds after which a holder that has not renewed its permit is taken for dead.
        poll: Seconds between a waiter's looks, if other processes can free what it waits for.
    """

    id: str
    is_shared = False
    lease = FOREVER
    poll: float | None = None

    def cell(self, machine: type[Machine], key: str, rules: Any, *, pinned: bool = False) -> Cell:
        """Return a handle on a state. A `pinned` one is meant to be kept and used often."""
        raise NotImplementedError

    def group(self, cells: Sequence[Cell]) -> Cell:
        """Return a handle whose operations get every cell's `(state, rules)`, atomically."""
        raise NotImplementedError

    def keys(self, prefix: str) -> list[str]:
        """Return the keys that start with `prefix`."""
        raise NotImplementedError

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


def _do_nothing() -> None:
    pass
