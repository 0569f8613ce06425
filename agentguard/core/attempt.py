"""One try at running a tool."""

from collections.abc import Awaitable, Callable
from typing import Any, Final, TypeAlias

from agentguard._support.locking import LOCK
from agentguard._support.values import NO_VALUE
from agentguard.core.sync import run_sync
from agentguard.failures import Effect, Verdict

# How far an attempt has got. Plain integers, because an enum's members are slow to read.
WAITING: Final = 0
STARTED: Final = 1  # The body is running, or has answered.
RAISED: Final = 2

Sequel: TypeAlias = Callable[[Any, BaseException | None], Awaitable[None]]
"""`await sequel(value, error)`, for how some work ended."""


class Attempt:
    """One try: what it holds, how far it got, and what it cost.

    Attributes:
        number: 0 for a call's first attempt, 1 for its second, and so on.
        error: What the tool's body raised, if it did, and `verdict` what that means.
        answer: Its result while that is being checked, or the last item of a finished stream.
        has_yielded: Whether it is a stream's, and has given an item.
        cost: What it has been charged, in trillionths of a dollar.
        bill: Its reservation, if the price is not fixed.
        permits: What it has to give back or report when it ends, if anything.
        unfinished: Set if its work goes on: in an abandoned thread, or an SDK's open stream.
        ends_at: When its timeout runs out, on its call's stopwatch.
        source: A stream's generator.
        runs: Follows its run of the tool, if a user's layer inside it could make another.
        given_up: Errors on which a guard inside it has used up its retries.
    """

    __slots__ = ("__dict__", "cost", "stage")
    stage: int
    cost: int

    # The defaults are on the class, so that an attempt pays only for what it comes to hold.
    number = 0
    error: BaseException | None = None
    verdict: Verdict | None = None
    answer: Any = NO_VALUE
    has_yielded = False
    bill: Any = None
    permits: Any = None
    unfinished: "Unfinished | None" = None
    ends_at: float | None = None
    source: Any = None
    runs: Any = None
    given_up: tuple[BaseException, ...] = ()

    _call: Any = None
    """Only a later attempt points to its call. For the first, that would be a reference cycle."""

    @property
    def started(self) -> bool:
        """Whether the tool's body has begun."""
        return self.stage != WAITING

    @property
    def may_have_acted(self) -> bool:
        if self.stage == RAISED and self.verdict is not None:
            return self.verdict.effect is not Effect.NONE
        return self.started

    async def when_finished(
        self, sequel: Sequel, value: Any = None, error: BaseException | None = None
    ) -> None:
        """Run `sequel` on its ending: the one given, unless its work is still going on."""
        if self.unfinished is None:
            await sequel(value, error)
        else:
            await self.unfinished.then(sequel)


class Unfinished:
    """Puts off what is to be done at the end of an attempt until its work really ends."""

    def __init__(self) -> None:
        self._sequels: list[Sequel] = []
        self._ending: tuple[Any, BaseException | None] | None = None

    async def then(self, sequel: Sequel) -> None:
        """Run `sequel` when the work ends, or now if it already has."""
        with LOCK:
            if self._ending is None:
                self._sequels.append(sequel)
                return
        await sequel(*self._ending)

    def add(self, sequel: Sequel) -> None:
        """Like `then`, from sync code."""
        run_sync(self.then(sequel))

    async def finish(self, value: Any, error: BaseException | None) -> None:
        """End the work. Only the first call counts."""
        with LOCK:
            if self._ending is not None:
                return
            self._ending = value, error
        await self._run_sequels(value, error)

    async def _run_sequels(self, value: Any, error: BaseException | None) -> None:
        if self._sequels:
            try:
                await self._sequels.pop(0)(value, error)
            finally:  # One that raises must not keep the others from releasing what they hold.
                await self._run_sequels(value, error)
