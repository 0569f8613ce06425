"""Tries again after a failure, when that is safe. Tenacity takes over at the first failure."""

import logging
import random
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agentguard import kit
from agentguard.kit import RUNTIME, Bookmarks, Effect, Handler, Tool, ToolCall, settings

if TYPE_CHECKING:
    from tenacity import RetryCallState

_NOT_IDEMPOTENT = (
    "agentguard did not retry '{}': it may have acted already. "
    "If it is safe to repeat, declare it idempotent=True."
)
_AT_MOST_ONCE = "agentguard did not retry '{}': it runs at most once, and may have acted already."
_REMEMBERED_ERRORS = 64


class Retry:
    """Retries failures with exponential backoff and jitter, and obeys `Retry-After`.

    Args:
        max_retries: Attempts after the first.
        initial_delay: Seconds before the first retry. It doubles, and jitter adds up to as much
            again as this first delay.
        max_delay: The longest wait, in seconds. If a server asks for more, the call gives up.
        on: Narrows which failures are retried: exception types, or `f(error) -> bool`.
        wait: A tenacity wait strategy, in place of the backoff.
    """

    @settings.checked
    def __init__(
        self,
        max_retries: int = 3,
        initial_delay: settings.Duration = 0.1,
        max_delay: settings.Duration = 30,
        on: type[Exception] | tuple[type[Exception], ...] | Callable[[Any], Any] | None = None,
        wait: Callable[["RetryCallState"], float] | None = None,
    ) -> None:
        self.max_retries = settings.count("max_retries", max_retries, minimum=0)
        self.initial_delay = settings.seconds("initial_delay", initial_delay, zero=True)
        self.max_delay = settings.seconds("max_delay", max_delay, zero=True)
        self.wait = None if wait is None else settings.callback("wait", wait)
        self.on: Callable[[BaseException], Any] | None = None
        if callable(on) and not isinstance(on, type):
            self.on = settings.callback("on", on)
        elif on is not None:
            types = settings.exception_types("on", on)
            self.on = lambda error: isinstance(error, types)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        kit.require_callable_from(tool, "Retry(on=)", self.on)
        may_consume = tool.may_take_streams

        async def run(call: ToolCall) -> Any:
            bookmarks = Bookmarks.of(call) if may_consume else None
            try:
                return await inner(call)
            except Exception as error:
                retries = _Retries(self, call, inner, bookmarks, error)
                if not await retries.may_follow(error):
                    raise
            # Outside the `except` block, so that their errors are not chained to the first.
            return await retries.run()

        return run if self.max_retries else inner


class _Retries:
    """One call's attempts after its first."""

    def __init__(
        self,
        retry: Retry,
        call: ToolCall,
        inner: Handler,
        bookmarks: Bookmarks | None,
        failure: Exception,
    ) -> None:
        self._retry = retry
        self._call = call
        self._inner = inner
        self._bookmarks = bookmarks
        self._failure = failure

    async def run(self) -> Any:
        import tenacity

        retrying = tenacity.AsyncRetrying(
            retry=self._is_worth_another,
            wait=self._delay,
            stop=self._must_stop,
            before_sleep=self._announce,
            sleep=self._sleep,
            retry_error_callback=lambda _: None,
        )
        async for attempt in retrying:
            state = attempt.retry_state
            if state.attempt_number > 1:
                RUNTIME.tallies[self._call.tool_name].retries += 1
                try:
                    return await self._inner(self._call)
                except Exception as error:
                    self._follow_with(error)
            state.set_exception((type(self._failure), kit.original(self._failure), None))
        self._tell_outer_guards()
        raise self._failure

    async def may_follow(self, error: Exception) -> bool:
        """Whether another attempt can help after this error, and is safe."""
        call, tool, cause = self._call, self._call.tool, kit.original(error)
        verdict, attempt = kit.verdict_on(call, error), call.attempt
        if not verdict.can_retry or attempt is None or attempt.has_yielded:
            return False
        if any(link is known for known in attempt.given_up for link in kit.causes(cause)):
            return False
        if tool.options.get("at_most_once") and attempt.may_have_acted:
            kit.note(cause, _AT_MOST_ONCE.format(tool.name))
            return False
        if verdict.effect is Effect.POSSIBLE and not tool.idempotent:
            kit.note(cause, _NOT_IDEMPOTENT.format(tool.name))
            return False
        if self._retry.on and not await kit.consult(call, "Retry(on=)", self._retry.on, cause):
            return False
        return self._bookmarks is None or self._bookmarks.rewind(error)

    def _follow_with(self, error: Exception) -> None:
        attempt = self._call.attempt
        if attempt and not attempt.started and error.__cause__ is None:
            error.__cause__ = kit.original(self._failure)  # A refusal; show what led to it.
        self._failure = error

    async def _is_worth_another(self, state: "RetryCallState") -> bool:
        return state.attempt_number == 1 or await self.may_follow(self._failure)

    def _delay(self, state: "RetryCallState") -> float:
        import tenacity

        retry, first = self._retry, self._retry.initial_delay
        own = (retry.wait or tenacity.wait_exponential(first) + tenacity.wait_random(0, first))(
            state
        )
        if own > retry.max_delay:  # Calls that have all reached the cap still spread out.
            own = retry.max_delay * (1 if retry.wait else random.uniform(0.5, 1))
        return max(own, kit.verdict_on(self._call, self._failure).retry_after or 0.0)

    def _must_stop(self, state: "RetryCallState") -> bool:
        wait, time_left = state.upcoming_sleep, kit.time_to_wait(self._call)
        is_too_long = wait > self._retry.max_delay or (time_left is not None and wait >= time_left)
        return is_too_long or state.attempt_number > self._retry.max_retries

    def _announce(self, state: "RetryCallState") -> None:
        error = kit.describe_error(kit.original(self._failure))
        figures = {"attempt": self._call.retry + 1, "delay": state.upcoming_sleep, "error": error}
        kit.emit("retrying", self._call, logging.INFO, **figures)

    async def _sleep(self, seconds: float) -> None:
        if seconds:
            await kit.sleep(self._call, float(seconds))

    def _tell_outer_guards(self) -> None:
        """So that they do not multiply these attempts by their own."""
        for _, attempt in kit.callers_of(self._call):
            if attempt is not None:
                known = attempt.given_up[1 - _REMEMBERED_ERRORS :]
                attempt.given_up = (*known, kit.original(self._failure))
