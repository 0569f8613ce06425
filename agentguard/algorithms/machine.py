"""What every state machine has in common.

A machine is a dataclass of JSON values, and its defaults are its fresh state. An operation is a
function `(state, now, rules, argument) -> reply`. The rules come with every operation and are not
stored, so a changed limit applies to the state that exists.
"""

from typing import Any, ClassVar, NamedTuple

FOREVER = 1e15
"""A number of seconds that never passes. Unlike infinity, it is valid JSON."""

DAY = 86_400.0


class Holder(NamedTuple):
    """Who takes a permit, and for how many seconds it is theirs unless they renew it."""

    id: str
    lease: float


class Machine:
    __slots__ = ()

    kind: ClassVar[str]
    """Starts the key of every state of this machine."""

    on_calendar: ClassVar[bool] = False
    """Whether `now` must be UTC, rather than any steady clock."""

    def keep_until(self, now: float, rules: Any) -> float:
        """Return when this state may be forgotten, if no further operation comes."""
        raise NotImplementedError

    def drop_holders(self) -> None:
        """End every lease, because the holders are known to be gone."""
