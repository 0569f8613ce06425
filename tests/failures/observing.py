"""Sees the verdict on an error as a user does: by what the layers then do."""

import itertools
from typing import NamedTuple

from agentguard import CircuitBreaker, OutcomeUnknownError, Retry, guard
from agentguard._support.kinds import kind_of
from tests.support.kinds import attempt, call

ALWAYS, IF_IDEMPOTENT, NEVER = "always", "if idempotent", "never"
_names = map("tool_{}".format, itertools.count())


class Seen(NamedTuple):
    opens_breaker: bool
    retried: str
    frees_key: bool
    falls_back: bool


NOT_SERVED = Seen(True, ALWAYS, True, True)
TRY_AGAIN = Seen(True, ALWAYS, False, True)
MAY_HAVE_ACTED = Seen(True, IF_IDEMPOTENT, False, True)
REJECTED = Seen(False, NEVER, True, False)
CONFLICT = Seen(False, NEVER, False, False)
EXHAUSTED = Seen(False, NEVER, True, True)
MISTAKE = Seen(False, NEVER, False, True)
REPORTED = Seen(False, IF_IDEMPOTENT, False, True)


def observe(fail, **options):
    """Run a function that fails in the same way each time, under each of the layers."""
    runs = []

    def body():
        runs.append(None)
        return fail()

    async def async_body():
        return await body()

    def run(times=1, **more):
        runs.clear()
        function = async_body if kind_of(fail).is_async else body
        tool = guard(function, name=next(_names), **options, **more)
        return [attempt(call, tool) for _ in range(times)][-1]

    breaker, retry = CircuitBreaker(failure_threshold=1), Retry(1, initial_delay=0, max_delay=1e9)
    served = run(circuit_breaker=breaker, fallback=lambda: "served") == "served"
    assert isinstance(error := run(retry=retry), Exception), error
    retried = ALWAYS
    if len(runs) == 1:
        run(retry=retry, idempotent=True)
        retried = NEVER if len(runs) == 1 else IF_IDEMPOTENT
    is_kept = isinstance(run(2, at_most_once=True), OutcomeUnknownError)
    return Seen(breaker.state == "open", retried, not is_kept, served)


def raising(make_error):
    def fail():
        raise make_error()

    return fail
