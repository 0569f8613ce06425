"""An interrupt at any point of a call leaks no slot and leaves no key running."""

import itertools
import os
import sys

import pytest

import agentguard
from agentguard import (
    Cache,
    ConcurrencyLimiter,
    Cost,
    OutcomeUnknownError,
    current_call,
    guard,
)
from agentguard.core.waiting import LINES
from tests.support.kinds import PATIENCE, in_background

PACKAGE = os.path.dirname(agentguard.__file__)


def interrupted_at(point, function):
    """Interrupt the function where a signal can: as its nth inner function starts or returns."""
    passed = itertools.count()

    def watch(frame, event, argument):
        is_ours = frame.f_code.co_filename.startswith(PACKAGE)
        if is_ours and event in ("call", "c_return") and next(passed) == point:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        function()
    except KeyboardInterrupt:
        return True
    except ConnectionError:
        pass
    finally:
        sys.setprofile(None)
    return next(passed) > point


# One that lands in a generator's or a weak reference's clean-up is printed and lost, as ever.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fails", [False, True], ids=["succeeds", "fails"])
@pytest.mark.parametrize(
    "options",
    [{"at_most_once": True}, {"cache": Cache(60)}, {"cost": Cost(1, lambda _: 0.5)}],
    ids=lambda options: next(iter(options)),
)
def test_an_interrupt_leaves_nothing_held(options, fails):
    limiter, runs = ConcurrencyLimiter(1, max_queued=1), []

    @guard(concurrency_limit=limiter, **options)
    def tool(number: int):
        runs.append(number)
        if fails:
            raise ConnectionError
        return number

    interrupted_at(-1, lambda: tool(-1))
    for point in itertools.count():
        if not interrupted_at(point, lambda point=point: tool(point)):
            break
        assert (limiter.running, LINES, current_call()) == (0, {}, None), point
        duplicate = in_background(tool, point).result(PATIENCE)
        assert duplicate == point or isinstance(duplicate, OutcomeUnknownError | ConnectionError)
        assert runs.count(point) <= (1 if "at_most_once" in options else 2)
    assert point > 50
