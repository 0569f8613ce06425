"""The state machine of one at-most-once key. Its rule is how long a result is kept, in seconds."""

from dataclasses import dataclass
from typing import Any, ClassVar, Final, NamedTuple

from agentguard.algorithms.machine import DAY, Holder, Machine, Undoing

FREE: Final = "free"
RUNNING: Final = "running"
DONE: Final = "done"
UNKNOWN: Final = "unknown"

YOURS: Final = "yours"
OTHER_ARGUMENTS: Final = "other_arguments"

KEEP_UNKNOWN: Final = 30 * DAY
"""An unknown outcome outlasts a short `ttl`: someone has to find out what happened."""


class Bid(NamedTuple):
    holder: Holder
    arguments: str
    """A digest, to catch a business key that is used again for something else."""


class Ending(NamedTuple):
    holder: str | None
    """None when the program settles an unknown outcome."""
    status: str
    result: Any = None
    """As the store packs it, or None if the tool ran but its result could not be kept."""


class Standing(NamedTuple):
    status: str
    holder: str = ""
    result: Any = None


@dataclass(slots=True)
class Claim(Machine):
    kind: ClassVar[str] = "once"

    status: str = FREE
    holder: str = ""
    arguments: str = ""
    lease_ends: float = 0.0
    expires: float = 0.0
    result: Any = None

    def bid(self, now: float, ttl: float, bid: Bid) -> Standing:
        """Take the key if it is free, and otherwise say how it stands."""
        standing = self.read(now, ttl)
        if standing.status != FREE:
            return standing if bid.arguments == self.arguments else Standing(OTHER_ARGUMENTS)
        self.status, self.holder, self.result = RUNNING, bid.holder.id, None
        self.arguments = bid.arguments
        self.renew(now, ttl, bid.holder)
        return Standing(YOURS)

    def renew(self, now: float, ttl: float, holder: Holder) -> None:
        if self.status == RUNNING and self.holder == holder.id:
            self.lease_ends = now + holder.lease
            self.expires = self.lease_ends + max(ttl, KEEP_UNKNOWN)

    def end(self, now: float, ttl: float, ending: Ending) -> bool:
        """Record how the call ended. Return False if that is not the sender's to say."""
        _, _, result = standing = self.read(now, ttl)
        if ending.holder is None:
            is_open = standing.status == UNKNOWN or (standing.status == DONE and result is None)
        else:
            is_open = standing.status in (RUNNING, UNKNOWN) and ending.holder == self.holder
        if is_open:
            self.status, self.result = ending.status, ending.result
            keep_for = {FREE: 0.0, DONE: ttl, UNKNOWN: max(ttl, KEEP_UNKNOWN)}[ending.status]
            self.expires = now + keep_for
        return is_open

    def read(self, now: float, ttl: float, _: None = None) -> Standing:
        if now >= self.expires:
            return Standing(FREE)
        is_orphaned = self.status == RUNNING and now >= self.lease_ends
        return Standing(UNKNOWN if is_orphaned else self.status, self.holder, self.result)

    def reset(self, now: float, ttl: float, _: None = None) -> None:
        self.status, self.result, self.expires = FREE, None, now

    def keep_until(self, now: float, rules: float) -> float:
        return self.expires

    def drop_holders(self) -> None:
        self.lease_ends = 0.0

    @staticmethod
    def refuses(reply: Standing) -> bool:
        return reply.status != YOURS

    @staticmethod
    def undoing(argument: Bid, reply: Standing, at: float) -> Undoing:
        return Claim.end, Ending(argument.holder.id, FREE)
