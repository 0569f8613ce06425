"""Random stacks of layers over a tool that fails, hangs and is cancelled: nothing leaks."""

import asyncio
import contextlib
import threading

from hypothesis import given, settings
from hypothesis import strategies as st

import agentguard as ag
from agentguard.core.waiting import LINES
from tests.support.http import StatusError
from tests.support.kinds import KINDS, Gate, call, finish, outcome, until

LAYERS = {
    "timeout": lambda: 0.01,
    "deadline": lambda: 0.03,
    "retry": lambda: ag.Retry(2, initial_delay=0),
    "idempotent": lambda: True,
    "circuit_breaker": lambda: ag.CircuitBreaker(2, recovery_timeout=0),
    "rate_limit": lambda: ag.RateLimiter(calls_per_second=1000, burst=2, max_wait=0.005),
    "concurrency_limit": lambda: ag.ConcurrencyLimiter(2, max_queued=2),
    "cache": lambda: ag.Cache(60),
    "at_most_once": lambda: ag.AtMostOnce(),
    "approval": lambda: ag.Approval(approver=lambda call: True),
    "output_validators": lambda: [lambda call, value: value != "rejected"],
}
STEPS = ["good", "rejected", "hang", "cancel", OSError(), StatusError(404), StatusError(429)]


class Trial:
    def __init__(self, kind, names, steps, is_fixed):
        if kind.is_stream:
            names -= {"cache", "at_most_once"}
        if "at_most_once" in names:
            names -= {"cache"}
        self.kind, self.steps, self.gate = kind, steps, Gate()
        self.runs, self.effects = [], []
        self.options = {name: LAYERS[name]() for name in names}
        self.budget = ag.Budget(max_cost=1000)
        cost = 1 if is_fixed else ag.Cost(1, actual=lambda value: 1)
        self.tool = ag.guard(kind.make(self.body), budget=self.budget, cost=cost, **self.options)

    def body(self, key):
        self.runs.append(key)
        step = self.steps.pop() if self.steps else "good"
        if not isinstance(step, StatusError):
            self.effects.append(key)
        if step == "cancel":
            raise asyncio.CancelledError
        return self.gate if step == "hang" else outcome(step)

    def call(self, key):
        with contextlib.suppress(ag.AgentGuardError, OSError, StatusError, asyncio.CancelledError):
            call(self.tool, key)

    def run_threads(self, callers):
        threads = [threading.Thread(target=self.call, args=(key,)) for key, _ in callers]
        for thread in threads:
            thread.start()
        threads[0].join(0.04)
        self.gate.open()
        for thread in threads:
            thread.join()

    async def run_tasks(self, callers):
        tasks = [asyncio.create_task(self.consume(key)) for key, _ in callers]
        for task, (_, turns) in zip(tasks, callers, strict=True):
            if turns is not None:
                await asyncio.sleep(turns / 1000)
                task.cancel()
        await asyncio.wait(tasks, timeout=0.04)
        self.gate.open()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            expected = str | ag.AgentGuardError | OSError | StatusError | asyncio.CancelledError
            assert isinstance(result, expected)

    async def consume(self, key):
        return await finish(self.tool(key))


@settings(max_examples=150)
@given(
    st.sampled_from(KINDS),
    st.sets(st.sampled_from(list(LAYERS)), min_size=3),
    st.lists(st.sampled_from(STEPS), min_size=2, max_size=10),
    st.lists(st.tuples(st.integers(0, 2), st.none() | st.integers(0, 3)), min_size=2, max_size=8),
    st.booleans(),
)
def test_no_slot_probe_reservation_or_key_leaks(kind, names, steps, callers, is_fixed):
    trial = Trial(kind, names, steps, is_fixed)
    options = trial.options
    if kind.is_async:
        asyncio.run(trial.run_tasks(callers))
    else:
        trial.run_threads(callers)
    until(lambda: trial.budget.usage.cost == len(trial.runs))
    until(lambda: not getattr(options.get("concurrency_limit"), "running", 0))
    assert not LINES
    if "at_most_once" in options:
        assert len(trial.effects) == len(set(trial.effects))

    # A leaked probe would refuse, and a leaked key would wait until the deadline.
    steps.clear()
    patient = ag.ensure_guarded(trial.tool, timeout=None, deadline=20, rate_limit=None)
    for key in (0, 1, 2, "new"):
        try:
            assert call(patient, key) in ("good", "done", "rejected")
        except ag.OutcomeUnknownError:
            assert key in trial.effects
