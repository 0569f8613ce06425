import contextlib

import pytest

from agentguard import (
    ApprovalRequired,
    Cache,
    ConfigurationError,
    Policy,
    Toolbox,
    ValidationError,
    guard,
)
from agentguard.testing import capture_calls, inject_faults, override
from tests.support.kinds import attempt, call


def double(x: int):
    return x * 2


def test_a_plain_body_stands_in_beneath_the_layers_of_any_kind(kind):
    tool = guard(kind.make(double), timeout=30)
    with contextlib.suppress(KeyError), override(tool, lambda x: [-x] if kind.is_stream else -x):
        assert call(tool, "3") == -3
        assert isinstance(attempt(call, tool, "three"), ValidationError)
        raise KeyError
    assert call(tool, 3) == 6


def test_cached_results_neither_hide_the_body_nor_outlive_it(single):
    tool = guard(single.make(double), cache=Cache(60))
    assert call(tool, 1) == 2
    with override(tool, lambda x: 0):
        assert [call(tool, 1), call(tool, 2)] == [0, 0]
    assert [call(tool, 1), call(tool, 2)] == [2, 4]


def test_a_cache_can_be_switched_off():
    tool = guard(iter(range(9)).__next__, cache=Cache(60))
    assert tool() == 0
    with override(tool, cache=None):
        assert [tool(), tool()] == [1, 2]
    assert tool() == 0


@pytest.mark.parametrize("change", [{"max_retries": 0}, {"policy": Policy(max_retries=0)}])
def test_options_win_over_the_tools_own_and_the_rest_stay(change, clock):
    tool = guard(double, max_retries=3, cost=1)
    with capture_calls() as calls, inject_faults(tool, OSError, rate=1):
        with override(tool, **change):
            attempt(tool, 1)
        attempt(tool, 1)
    assert [(call.attempts, call.cost) for call in calls] == [(1, 1), (4, 4)]


def test_no_policy_drops_what_the_tool_inherits():
    tool = guard(double, policy=Policy(approval=True))
    with override(tool, policy=None):
        assert tool(1) == 2
    assert isinstance(attempt(tool, 1), ApprovalRequired)


def test_reaches_toolboxes_made_before_and_inside_the_block():
    tool = guard(double)
    boxes = [Toolbox([tool], policy=Policy(timeout=30))]
    with override(tool, lambda x: "fake"):
        boxes.append(Toolbox([tool], policy=Policy(timeout=30)))
        assert [box.call("double", {"x": 1}).value for box in boxes] == ["fake", "fake"]
    assert [box.call("double", {"x": 1}).value for box in boxes] == [2, 2]


def test_blocks_nest_and_methods_get_their_instance():
    class Shop:
        @guard
        def price(self):
            return 1

    shop = Shop()
    with override(shop.price, lambda self: self):
        with override(Shop.price, lambda self: 3):
            assert shop.price() == 3
        assert shop.price() is shop
    assert shop.price() == 1


async def an_async_body(x):
    return x


@pytest.mark.parametrize(
    "change",
    [{"body": 5}, {"body": an_async_body}, {"timeot": 1}, {"name": "x"}, {"at_most_once": True}],
    ids=range(5),
)
def test_an_impossible_change_leaves_the_tool_as_it_was(change):
    tool = guard(double, cache=Cache(60))
    with pytest.raises(ConfigurationError), override(tool, **change):
        pass
    assert tool(1) == 2


def test_refuses_a_function_that_is_not_guarded():
    with pytest.raises(ConfigurationError, match="not a guarded tool"), override(double, abs):
        pass
