"""Tries again after a failure, when that is safe. Tenacity takes over at the first failure."""

import logging
import random
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from agentguard._support.consumables import Bookmarks
from agentguard._support.redaction import describe_error
from agentguard.core import settings
from agentguard.core.call import WAITING, ToolCall
from agentguard.core.callbacks import consult, require_callable_from
from agentguard.core.events import emit
from agentguard.core.layer import Handler
from agentguard.core.outcomes import classify, original
from agentguard.core.settings import Duration
from agentguard.core.tool import Tool
from agentguard.core.waiting import sleep
from agentguard.failures import Effect, causes, note

if TYPE_CHECKING:
    from tenacity import RetryCallState, Retrying

_NOT_IDEMPOTENT = (
    "agentguard did not retry '{}': it may have acted already. "
    "If it is safe to repeat, declare it idempotent=True."
)
_AT_MOST_ONCE = "agentguard did not retry '{}': it runs at most once, and may have acted already."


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
        initial_delay: Duration = 0.1,
        max_delay: Duration = 30,
        on: type[Exception] | tuple[type[Exception], ...] | Callable[[Any], Any] | None = None,
        wait: Callable[["RetryCallState"], float] | None = None,
    ) -> None:
        self.max_retries = settings.count("max_retries", max_retries, minimum=0)
        self.initial_delay = settings.seconds("initial_delay", initial_delay, zero=True)
        self.max_delay = settings.seconds("max_delay", max_delay, zero=True)
        self.wait = None if wait is None else settings.callback("wait", wait)
        self._on: Callable[[BaseException], Any] | None = None
        if callable(on) and not isinstance(on, type):
            self._on = settings.callback("on", on)
        elif on is not None:
            types = settings.exception_types("on", on)
            self._on = lambda error: isinstance(error, types)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        require_callable_from(tool, "Retry(on=)", self._on)

        async def run(call: ToolCall) -> Any:
            vars(call)["bookmarks"] = Bookmarks(dict(enumerate(call.args)) | call.kwargs)
            try:
                return await inner(call)
            except Exception as error:
                if (retries := await self.take_over(inner, call, error)) is None:
                    raise
            return await retries

        return run if self.max_retries else inner

    async def take_over(
        self, inner: Handler, call: ToolCall, error: Exception
    ) -> Awaitable[Any] | None:
        """Return the further attempts after this first error, or None if there may be none.

        Await them outside the `except` block, so that their errors are not chained to it.
        """
        return self._retry(call, inner, error) if await self._may_retry(call, error) else None

    async def _retry(self, call: ToolCall, inner: Handler, failure: Exception) -> Any:
        """Hand the first failure to tenacity, and make the further attempts that it asks for."""
        for attempt in self._schedule(call):
            state = attempt.retry_state
            if state.attempt_number > 1:
                await _back_off(call, failure, state.upcoming_sleep)
                try:
                    return await inner(call)
                except Exception as error:
                    if not await self._may_retry(call, error):
                        _mark_retried(call, error)
                        if call.stage == WAITING and error.__cause__ is None:
                            raise error from original(failure)  # A refusal; show what led to it.
                        raise
                    failure = error
            state.set_exception((type(failure), original(failure), None))
        _mark_retried(call, failure)
        raise failure

    def _schedule(self, call: ToolCall) -> "Retrying":
        import tenacity

        jitter = tenacity.wait_random(0, self.initial_delay)
        backoff = self.wait or tenacity.wait_exponential(self.initial_delay) + jitter

        def delay(state: "RetryCallState") -> float:
            own = backoff(state)
            if own > self.max_delay:  # Calls that have all reached the cap still spread out.
                own = self.max_delay * (1 if self.wait else random.uniform(0.5, 1))
            return max(own, classify(state.outcome.exception(), call).retry_after or 0.0)

        def must_stop(state: "RetryCallState") -> bool:
            wait, time_left = state.upcoming_sleep, call.time_to_wait
            is_too_long = wait > self.max_delay or (time_left is not None and wait >= time_left)
            return is_too_long or state.attempt_number > self.max_retries

        # We do the sleeping, in the way that suits the tool, and raise the last error ourselves.
        return tenacity.Retrying(
            sleep=lambda _: None, stop=must_stop, wait=delay, retry_error_callback=lambda _: None
        )

    async def _may_retry(self, call: ToolCall, error: Exception) -> bool:
        verdict = classify(error, call)
        tool, cause = call.tool, original(error)
        if not verdict.can_retry or call.has_yielded or _was_retried(call, cause):
            return False
        if tool.at_most_once and call.may_have_acted:
            return _note(cause, _AT_MOST_ONCE.format(tool.name))
        if verdict.effect is Effect.POSSIBLE and not tool.idempotent:
            return _note(cause, _NOT_IDEMPOTENT.format(tool.name))
        if consumed := vars(call)["bookmarks"].rewind(call.inputs):
            return _note(cause, f"agentguard did not retry: '{consumed}' has been read.")
        return self._on is None or bool(await consult(call, "Retry(on=)", self._on, cause))


async def _back_off(call: ToolCall, failure: Exception, delay: float) -> None:
    error = describe_error(original(failure))
    emit("retrying", call, logging.INFO, attempt=call.retry + 1, delay=delay, error=error)
    if delay:
        await sleep(call, delay)
    call.tool.tally.retries += 1
    call.begin_next_attempt()


def _mark_retried(call: ToolCall, error: Exception) -> None:
    """Tell the guards around this one, so that they do not multiply its attempts by theirs."""
    for outer in call.outwards():
        if outer is not call:
            outer.already_retried = (*outer.already_retried[-63:], original(error))


def _was_retried(call: ToolCall, error: BaseException) -> bool:
    if not call.already_retried:
        return False
    if isinstance(error, BaseExceptionGroup):
        return any(_was_retried(call, member) for member in error.exceptions)
    return any(link is known for link in causes(error) for known in call.already_retried)


def _note(error: BaseException, text: str) -> bool:
    note(error, text)
    return False
