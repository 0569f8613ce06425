"""The verdict on an error, and the kinds of failure that each have one."""

import enum
from typing import NamedTuple


class Outcome(enum.Enum):
    FAILED = "failed"
    """The tool, or what it depends on, is not working."""
    DECLINED = "declined"
    """The tool works, and its answer is an error: a 404, an `ignore=` type, `ModelRetry`."""
    REFUSED = "refused"
    """A guard stopped the call before its body ran."""
    INTERRUPTED = "interrupted"
    """No verdict on the tool: cancellation, control flow, or a fault in the program's set-up."""


class Effect(enum.IntEnum):
    """How likely it is that the tool has acted."""

    NONE = 0
    """It surely has not, so an at-most-once key is free again."""
    TURNED_AWAY = 1
    """This request was not served and is not billed, but an earlier one may have been."""
    UNLIKELY = 2
    """Nothing shows that it has."""
    POSSIBLE = 3
    """Only an idempotent tool may run again."""


class Verdict(NamedTuple):
    """Answers three questions about an error.

    Attributes:
        outcome: Is the service unwell? It is if this is `FAILED`.
        effect: May the tool have acted?
        can_retry: Can trying again help?
        retry_after: The seconds that the service asked to wait first, if it did.
        suits_fallback: Whether another source may have the answer.
        is_throttled: Whether the service asks for fewer requests.
    """

    outcome: Outcome
    effect: Effect
    can_retry: bool = False
    retry_after: float | None = None
    suits_fallback: bool = False
    is_throttled: bool = False

    @property
    def is_unwell(self) -> bool:
        return self.outcome is Outcome.FAILED

    def at_least(self, effect: Effect) -> "Verdict":
        return self if self.effect >= effect else self._replace(effect=effect)


class Failure(enum.Enum):
    """What a client's error says happened."""

    NOT_SENT = "the connection was never made"
    THROTTLED = "the service asks for fewer requests"
    UNAVAILABLE = "the service turned the request away for now"
    NO_ANSWER = "the request was sent, and got no clear answer"
    TIMED_OUT = "the request was sent, and its answer did not come in time"
    BUG = "the tool broke, or could not read the answer"
    UNKNOWN = "the error tells nothing"
    REJECTED = "the service refused the request as wrong"
    CONFLICT = "the request is at odds with an earlier one, perhaps its own duplicate"
    EXHAUSTED = "the account is empty, or its quota spent"
    MISTAKE = "a file or a database refused what the caller asked for"
    REPORTED = "a command or a remote tool ran, and reports an error"
    REDIRECTED = "the request was served, and its answer is elsewhere"

    @classmethod
    def of_status(cls, status: int) -> "Failure":
        """Return what an HTTP status says."""
        by_class = {3: cls.REDIRECTED, 4: cls.REJECTED, 5: cls.NO_ANSWER}
        return _BY_STATUS.get(status) or by_class.get(status // 100, cls.BUG)


_BY_STATUS = {
    402: Failure.EXHAUSTED,
    408: Failure.UNKNOWN,
    409: Failure.CONFLICT,
    429: Failure.THROTTLED,
    499: Failure.MISTAKE,  # The caller hung up, perhaps after the work began.
    503: Failure.UNAVAILABLE,
    504: Failure.TIMED_OUT,
    529: Failure.UNAVAILABLE,
}


def unwell(effect: Effect, retry_after: float | None = None) -> Verdict:
    return Verdict(Outcome.FAILED, effect, True, retry_after, suits_fallback=True)


VERDICTS = {
    Failure.NOT_SENT: unwell(Effect.NONE),
    Failure.THROTTLED: unwell(Effect.NONE)._replace(is_throttled=True),
    Failure.UNAVAILABLE: unwell(Effect.TURNED_AWAY),
    Failure.NO_ANSWER: unwell(Effect.POSSIBLE),
    Failure.TIMED_OUT: unwell(Effect.POSSIBLE),
    Failure.BUG: unwell(Effect.POSSIBLE),
    Failure.UNKNOWN: unwell(Effect.UNLIKELY),
    Failure.REJECTED: Verdict(Outcome.DECLINED, Effect.NONE),
    Failure.CONFLICT: Verdict(Outcome.DECLINED, Effect.TURNED_AWAY),
    Failure.EXHAUSTED: Verdict(Outcome.DECLINED, Effect.NONE, suits_fallback=True),
    Failure.MISTAKE: Verdict(Outcome.DECLINED, Effect.UNLIKELY, suits_fallback=True),
    Failure.REPORTED: Verdict(Outcome.DECLINED, Effect.POSSIBLE, True, suits_fallback=True),
    Failure.REDIRECTED: Verdict(Outcome.DECLINED, Effect.POSSIBLE, suits_fallback=True),
}
