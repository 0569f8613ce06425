"""What every state machine has in common."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

FOREVER = 1e15
"""A number of seconds that never passes. Unlike infinity, it is valid JSON."""

DAY = 86_400.0

Reply = TypeVar("Reply")
Operation: TypeAlias = Callable[[Any, float, Any, Any], Reply]
"""`operation(state, now, rules, argument)`, which is a method of a machine."""

Undoing: TypeAlias = tuple[Operation[Any], Any] | None


class Holder(NamedTuple):
    """Who takes a permit, and for how many seconds it is theirs unless they renew it."""

    id: str
    lease: float


class Machine:
    """A dataclass of JSON values, whose defaults are its fresh state.

    Its operations are given the time and do no I/O. The rules come with every operation and are
    not stored, so a changed limit applies to the state that exists.
    """

    __slots__ = ()

    kind: ClassVar[str]
    """Starts the key of every state of this machine."""

    on_calendar: ClassVar[bool] = False
    """Whether `now` must be UTC, rather than any steady clock."""

    def keep_until(self, now: float, rules: Any) -> float:
        """Return when this state may be forgotten, if no operation comes after this one."""
        return FOREVER

    def reset(self, now: float, rules: Any, _: None = None) -> None:
        """Start afresh."""
        self.__init__()  # type: ignore[misc]

    def drop_holders(self) -> None:
        """End every lease, because the holders are known to be gone."""

    @staticmethod
    def refuses(reply: Any) -> bool:
        """Whether this reply to a request for admission is a no. None is always a yes."""
        return not reply

    @staticmethod
    def undoing(argument: Any, reply: Any, at: float) -> Undoing:
        """Return the operation and argument that take back an admission made at that time."""
        return None
