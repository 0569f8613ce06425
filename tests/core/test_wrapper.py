"""W1-W3: the wrapper is transparent."""

import asyncio
import contextlib
import functools
import inspect
import pickle
import traceback
import typing
from collections.abc import Awaitable
from dataclasses import dataclass

import openai
import pytest

from agentguard import (
    Budget,
    CircuitBreaker,
    CircuitState,
    ConcurrencyLimiter,
    ConfigurationError,
    RateLimiter,
    ToolTimeoutError,
    ValidationError,
    current_call,
    guard,
    session,
)
from tests.support.kinds import Script, call


@guard(max_retries=1)
def module_level(order: "DefinedLater", note: "str" = "") -> int:
    """Count the order's items."""
    return order.items


@dataclass
class DefinedLater:
    items: int


def every_layer():
    return {
        "timeout": 20,
        "deadline": 20,
        "circuit_breaker": CircuitBreaker(),
        "rate_limit": RateLimiter(calls_per_second=100),
        "concurrency_limit": ConcurrencyLimiter(1),
        "budget": Budget(max_cost=1),
        "cost": 0.01,
    }


def test_keeps_kind_name_docstring_signature_and_annotations(kind):
    def search(query: str, /, limit: int = 3, *more: int, exact: bool = False, **rest: str) -> str:
        """Find things."""

    plain = kind.make(search)
    tool = guard(plain, **every_layer())
    assert inspect.isfunction(tool)
    for is_kind in (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    ):
        assert is_kind(tool) == is_kind(plain)
    assert (tool.__name__, tool.__doc__, tool.__wrapped__) == ("search", "Find things.", plain)
    assert inspect.signature(tool) == inspect.signature(search)
    assert tool.__annotations__ == search.__annotations__


def test_parameters_may_have_any_name(kind):
    def tool(func: int, call: int, self: int, args: int, kwargs: int, bind: int):
        return current_call().arguments

    names = dict(func=1, call=2, self=3, args=4, kwargs=5, bind=6)  # noqa: C408
    assert kind.guard(tool)(**names) == names


def test_methods_class_methods_and_static_methods_in_either_order():
    class Shop:
        rate = 2

        @guard
        def price(self, count: int):
            return self.rate * count

        @classmethod
        @guard
        def inside(cls, count: int):
            return cls.rate * count

        @guard
        @classmethod
        def outside(cls, count: int):
            return cls.rate * count

        @guard
        @staticmethod
        def static(count: int):
            return 2 * count

    shop = Shop()
    for method in (shop.price, Shop.inside, Shop.outside, shop.static, guard(shop.price)):
        assert method("3") == 6
        with pytest.raises(ValidationError, match="'count' expected int"):
            method("many")


def test_partials_and_callable_objects(kind):
    def scale(factor: int, value: int):
        return factor * value

    class Doubler:
        __call__ = kind.make(lambda self, value: 2 * value)

    partial = guard(functools.partial(kind.make(scale), 2))
    assert (partial.__name__, guard(Doubler()).__name__) == ("scale", "Doubler")
    assert typing.get_type_hints(partial) == {"value": int}
    assert call(partial, "4") == 8
    assert call(guard(Doubler()), 4) == 8


def test_a_module_level_tool_pickles_and_resolves_forward_hints():
    assert pickle.loads(pickle.dumps(module_level)) is module_level
    assert module_level({"items": "3"}) == 3


def test_a_string_hint_finds_a_class_of_the_enclosing_function():
    @dataclass
    class Local:
        size: int

    @guard
    def measure(thing: "Local", count: "int"):
        return thing.size * count

    assert measure({"size": 2}, "3") == 6


def test_a_hint_that_never_resolves_is_reported_and_spares_the_others(events):
    @guard
    def tool(client: "OnlyWhenTypeChecking", count: "int"):  # noqa: F821
        return count

    assert tool(object(), "3") == 3
    assert [e.data["names"] for e in events if e.name == "hint_not_checked"] == [["client"]]


@pytest.mark.parametrize("error", [KeyError("k"), TimeoutError("its own")], ids=repr)
def test_the_tools_exception_arrives_as_the_same_object(kind, error):
    with pytest.raises(type(error)) as caught:
        kind.guard(Script(error), **every_layer())()
    assert caught.value is error
    assert not isinstance(caught.value, ToolTimeoutError)
    assert "outcome" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def test_a_traceback_holds_none_of_the_layers_frames(kind, clock):
    with pytest.raises(ConnectionError) as caught:
        kind.guard(failing, max_retries=2, **every_layer())()
    files = [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]
    foreign = [name for name in files if "tests" not in name and "asyncio" not in name]
    assert len(foreign) <= (3 if kind.is_stream else 1)
    assert files[-1] == __file__


def failing():
    raise ConnectionError("down")


@pytest.mark.parametrize("options", [{}, {"timeout": 20, "max_retries": 1}])
def test_stop_iteration_stays_stop_iteration(options, clock):
    error = StopIteration("empty")
    with pytest.raises(StopIteration) as caught:
        guard(Script(error).body, **options)()
    assert caught.value is error


@pytest.mark.parametrize("signal", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
def test_exit_signals_pass_every_layer_and_release_what_was_held(kind, signal):
    script = Script(signal(), "fine")
    options = every_layer() | {"circuit_breaker": CircuitBreaker(failure_threshold=1)}
    tool = kind.guard(script, max_retries=3, **options)
    with pytest.raises(signal):
        tool()
    assert script.calls == 1
    assert options["circuit_breaker"].state is CircuitState.CLOSED
    assert tool() == "fine"


async def test_the_openai_sdks_async_create_is_guarded_through_the_await(service):
    service.replies = [500, 200]
    async with openai.AsyncOpenAI(base_url=service.url, api_key="k", max_retries=0) as client:
        assert not inspect.iscoroutinefunction(client.chat.completions.create)
        create = guard(client.chat.completions.create, validate_input=False, max_retries=1)
        await create(model="m", messages=[])
    assert service.requests == 2


async def test_a_function_annotated_as_awaitable_is_guarded_through_the_await():
    def start() -> Awaitable[None]:
        return asyncio.sleep(30)

    with pytest.raises(ToolTimeoutError):
        await guard(start, timeout=0.01)()


def test_a_wrapper_that_runs_its_own_loop_stays_a_plain_function():
    async def inner():
        return 7

    def finish(function, *args, **kwargs):
        return asyncio.run(function(*args, **kwargs))

    @functools.wraps(inner)
    def blocking(*args, **kwargs):
        return finish(inner, *args, **kwargs)

    assert guard(blocking)() == 7


def test_a_tool_behind_an_ordinary_decorator_is_guarded_as_what_it_is(kind):
    inner = kind.make(failing)

    @functools.wraps(inner)
    def logged(*args, **kwargs):
        return inner(*args, **kwargs)

    breaker = CircuitBreaker(failure_threshold=1)
    with pytest.raises(ConnectionError):
        call(guard(logged, circuit_breaker=breaker))
    assert breaker.state is CircuitState.OPEN


def test_a_generator_that_a_decorator_hides_is_refused_unless_it_is_used_up():
    def numbers():
        yield 1

    with pytest.raises(ConfigurationError, match="below that decorator"):
        guard(functools.wraps(numbers)(lambda: iter(numbers())))()
    assert guard(functools.wraps(numbers)(lambda: list(numbers())))() == [1]
    with guard(contextlib.contextmanager(numbers))() as value:
        assert value == 1


def test_an_unannounced_awaitable_is_refused_and_is_no_success(clock):
    breaker = CircuitBreaker(failure_threshold=1, recovery_timeout=5)
    with pytest.raises(ConnectionError):
        guard(failing, circuit_breaker=breaker)()
    clock.advance(5)
    with pytest.raises(ConfigurationError, match="returned an awaitable"):
        guard(lambda: asyncio.sleep(0), circuit_breaker=breaker)()
    assert breaker.state is CircuitState.HALF_OPEN


def test_current_call_describes_the_running_call_and_is_gone_afterwards(kind, clock):
    seen = []

    def tool(a: int, b: str = "default"):
        call = current_call()
        seen.append((call.tool_name, call.arguments, call.retry, call.deps, call.session.id))
        seen.append((call.call_id, call.idempotency_key))
        if not call.retry:
            raise ConnectionError

    with session("s", deps="db"):
        kind.guard(tool, name="named", max_retries=1, timeout=20)("1")
    assert seen[0] == ("named", {"a": 1, "b": "default"}, 0, "db", "s")
    assert seen[2][2] == 1
    assert seen[1] == seen[3]
    assert current_call() is None
