import contextlib
import os

import pytest

from agentguard import (
    Budget,
    Cache,
    CircuitBreaker,
    LoopDetectedError,
    LoopDetector,
    ResponseVerifier,
    configure,
    guard,
    session,
    stats,
)
from agentguard.observability.trace import open_trace
from agentguard.testing import inject_faults, isolated_state
from tests.support.kinds import attempt


@pytest.mark.parametrize("name", [None, "named"])
def test_layers_and_totals_start_fresh_and_are_put_back(name):
    budget, breaker = Budget(10, name=name), CircuitBreaker(1, name=name)
    tool = guard(lambda: 1, name="kept", cost=1, budget=budget, circuit_breaker=breaker)

    def state():
        return budget.usage.cost, breaker.state, stats()["tools"]["kept"]["calls"]

    with inject_faults(tool, OSError):
        attempt(tool)
    with contextlib.suppress(KeyError), isolated_state():
        assert tool() == tool() == 1
        assert state() == (2, "closed", 2)
        raise KeyError
    assert state() == (1, "open", 1)


def test_caches_start_empty_and_are_put_back():
    tool = guard(iter(range(9)).__next__, cache=Cache(60))
    assert tool() == 0
    with isolated_state():
        assert tool() == tool() == 1
    assert tool() == 0


def test_loop_history_starts_empty_and_is_put_back():
    detector, tool = LoopDetector(max_repeats=1), guard(lambda: 1)

    def again():
        with session("chat", loop_detector=detector):
            return attempt(tool)

    again()
    with isolated_state():
        assert again() == 1
    assert isinstance(again(), LoopDetectedError)


def test_what_a_verifier_has_learned_is_set_aside_and_put_back():
    verifier = ResponseVerifier()
    for number in range(100):
        verifier.verify({"id": number, "status": "shipped"})
    with isolated_state():
        assert not verifier.verify(42.5).is_anomalous
    assert verifier.verify(42.5).is_anomalous


def test_the_programs_listeners_and_recording_miss_the_block(tmp_path):
    outer, inner, tool = [], [], guard(lambda: 1)
    configure(on_event=outer.append, record=tmp_path / "t.db")
    with isolated_state():
        configure(on_event=inner.append)
        tool()
    tool()
    configure(record=None)
    assert len(outer) == len(inner) == 1
    with open_trace(tmp_path / "t.db") as trace:
        assert len(list(trace.calls())) == 1


def test_shared_stores_are_left_alone_and_come_back(tmp_path):
    configure(store=f"sqlite:///{tmp_path}/default.db")
    budgets = [Budget(9, name="a"), Budget(9, name="b", store=f"sqlite:///{tmp_path}/own.db")]
    tool = guard(lambda: 1, cost=1, budget=budgets)
    with isolated_state():
        tool()
    assert not os.listdir(tmp_path)
    tool()
    assert [budget.usage.cost for budget in budgets] == [1, 1]
    assert {"default.db", "own.db"} <= set(os.listdir(tmp_path))
