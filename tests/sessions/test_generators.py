"""Sessions and generators, which share their reader's context unless they are bound."""

import asyncio
import contextlib
import gc
import inspect
import subprocess
import sys

import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    ConfigurationError,
    current_session,
    guard,
    session,
)
from tests.support.kinds import KINDS, PATIENCE, attempt, call, in_background

streams = pytest.mark.parametrize("kind", KINDS[2:], ids=str)


def tenant():
    return getattr(current_session(), "tenant", None)


paid = guard(tenant, cost=1)


def read(stream):
    return call(lambda: stream)


@streams
def test_a_stream_belongs_to_the_session_that_it_was_called_in(kind):
    stream = guard(kind.make(lambda: paid()), cost=1)
    with session(tenant="a", budget=Budget(max_cost=3)) as own:
        first, second = stream(), stream()
    with session(tenant="b") as readers:
        assert (read(first), tenant()) == ("a", "b")
    assert isinstance(in_background(read, second).result(PATIENCE), BudgetExceededError)
    assert (own.usage.cost, readers.usage.cost) == (3, 0)


def test_a_stream_called_outside_any_session_belongs_to_the_one_at_its_first_item():
    @guard
    def stream():
        while True:
            yield tenant()

    items = stream()
    with session(tenant="a"):
        assert next(items) == "a"
    with session(tenant="b"):
        assert next(items) == "a"


@streams
def test_guarded_and_bound_streams_are_generator_functions(kind):
    is_of_kind = inspect.isasyncgenfunction if kind.is_async else inspect.isgeneratorfunction
    assert is_of_kind(guard(kind.make(tenant)))
    assert is_of_kind(session().bind(kind.make(tenant)))


def test_bind_takes_a_function_of_any_kind(kind):
    bound = session(tenant="a").bind(kind.make(lambda: paid()))
    with session(tenant="b"):
        assert (call(bound), tenant()) == ("a", "b")


@pytest.mark.parametrize("kind", KINDS[1:], ids=str)
def test_bind_takes_a_generator_or_a_coroutine_that_has_been_made(kind):
    bound = session(tenant="a").bind(kind.make(lambda: paid())())
    assert in_background(read, bound).result(PATIENCE) == "a"


def test_a_bound_generator_takes_values_and_errors_and_cleans_up_in_its_session():
    seen = []

    def echo():
        try:
            seen.append((yield))
            yield
        except KeyError:
            yield "caught"
        finally:
            seen.append(tenant())

    bound = session(tenant="a").bind(echo())
    next(bound), bound.send("sent")
    assert bound.throw(KeyError()) == "caught"
    bound.close()
    assert seen == ["sent", "a"]


async def test_a_bound_async_generator_may_be_read_by_a_new_task_for_each_item():
    async def items():
        with session("inner"):
            for _ in range(3):
                yield paid()

    run = session(tenant="a", budget=Budget(max_cost=5))
    bound = run.bind(items())
    assert [await asyncio.ensure_future(anext(bound, None)) for _ in range(4)] == [*"aaa", None]
    assert run.usage.cost == 3


async def test_an_async_generator_that_holds_a_session_is_refused_in_a_new_task():
    async def items():
        with session(tenant="a", budget=Budget(max_cost=5)):
            while True:
                yield attempt(paid)

    async with contextlib.aclosing(items()) as stream:
        assert await asyncio.ensure_future(anext(stream)) == "a"
        await asyncio.sleep(0)
        assert isinstance(await asyncio.ensure_future(anext(stream)), ConfigurationError)


def holding(**settings):
    with session(**settings):
        while True:
            yield current_session().id, paid()


def test_another_tenants_generator_cannot_start_while_one_is_half_read():
    with contextlib.closing(holding(tenant="a")) as first:
        assert next(first) == (None, "a")
        with pytest.raises(ConfigurationError, match="another tenant's"):
            next(holding(tenant="b"))
        assert next(first) == (None, "a")


def test_generators_of_one_tenant_that_are_read_in_turn_each_keep_their_session():
    first, second = holding(id="first"), holding(id="second")
    assert [next(each)[0] for each in (first, second, first, second)] == ["first", "second"] * 2
    first.close()
    assert next(second)[0] == "second"
    second.close()
    assert current_session() is None


def test_guarded_generators_of_two_tenants_may_be_read_in_turn():
    first, second = guard(holding)(tenant="a"), guard(holding)(tenant="b")
    assert [(next(each)[1], tenant()) for each in (first, second, first)] == [
        ("a", None),
        ("b", None),
        ("a", None),
    ]


def test_collecting_an_abandoned_generator_does_not_end_the_session_that_is_current():
    abandoned = [holding(tenant="a")]
    abandoned.append(abandoned)
    in_background(next, abandoned[0]).result(PATIENCE)
    with session(tenant="b", budget=Budget(max_cost=1)):
        del abandoned
        gc.collect()
        assert (paid(), type(attempt(paid))) == ("b", BudgetExceededError)
    assert (current_session(), paid()) == (None, None)


COLLECTED_AT_ANY_POINT = """
import contextvars, gc
from agentguard import Budget, ConcurrencyLimiter, guard, session

@guard(cost=0.01, concurrency_limit=ConcurrencyLimiter(10**6))
def stream():
    with session("inner"):
        yield from range(3)

variables = [contextvars.ContextVar(str(number)) for number in range(40)]
with session(budget=Budget(max_cost=10**6)):
    for threshold in range(1, 400):
        gc.set_threshold(threshold % 40 + 1)
        cycle = [stream()]
        cycle.append(cycle)
        next(cycle[0])
        del cycle
        for variable in variables:
            variable.set([threshold])
        assert all(variable.get() == [threshold] for variable in variables)
"""


def test_streams_that_are_collected_while_context_variables_are_set_do_no_harm():
    done = subprocess.run([sys.executable, "-c", COLLECTED_AT_ANY_POINT], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
