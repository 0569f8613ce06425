"""Sessions' limits, adaptive limits, the kill switch and blocks, in every store."""

import asyncio
import contextlib
import math

import pytest

from agentguard import (
    CircuitBreaker,
    CircuitOpenError,
    CircuitState,
    ConcurrencyLimiter,
    ConcurrencyLimitError,
    RateLimiter,
    RateLimitError,
    guard,
    session,
)
from agentguard.cli import main
from tests.benchmarks.adaptive import Throttled
from tests.support.kinds import Script, attempt


@pytest.mark.parametrize(("per", "second"), [(None, 2), ("tenant", 0)])
def test_a_sessions_rate_covers_all_its_tools_and_outlasts_the_limiter(store, per, second):
    tools = [guard(lambda: "ok", name=name) for name in "abc"]

    def admitted(id, tenant, plan):
        limiter = RateLimiter(calls_per_day=plan, per=per)
        with session(id, tenant=tenant, rate_limit=limiter), session():
            return [attempt(tool) for tool in tools].count("ok")

    assert [admitted("chat", "free", 2), admitted("chat", "free", 2)] == [2, 0]
    assert [admitted("other", "free", 2), admitted("chat", "paid", 3)] == [second, 3]


@pytest.mark.parametrize("id", [None, "chat"])
async def test_a_sessions_slots_cover_all_its_tools(store, id):
    async def body():
        await asyncio.sleep(0.01)
        return await asyncio.to_thread(lambda: limiter.running)

    tools = [guard(body, name=name) for name in "abcde"]
    async with session(id, concurrency_limit=(limiter := ConcurrencyLimiter(1, 9))):
        assert await asyncio.gather(*(tool() for tool in tools)) == [1] * 5


def test_a_retry_after_pauses_every_caller(store, single):
    limiter, script = RateLimiter(adaptive=True, name="api"), Script(Throttled(600), "ok")
    attempt(single.guard(script, rate_limit=limiter))
    other = guard(script.body, name="other", rate_limit=RateLimiter(adaptive=True, name="api"))
    assert 500 < attempt(other).retry_after <= 600.001
    limiter.reset()
    assert other() == "ok"


@pytest.mark.parametrize("per", [None, "tenant", "tool", lambda call: call.session.tenant])
def test_the_kill_switch_holds_for_all_until_reset(store, per):
    breaker = CircuitBreaker(recovery_timeout=0, per=per)
    tool = guard(lambda: "ok", circuit_breaker=breaker)
    breaker.open()
    with session(tenant="new"):
        error = attempt(tool)
        assert breaker.state is CircuitState.OPEN
    assert (type(error), error.recovery_in) == (CircuitOpenError, math.inf)
    assert "switched off" in error.feedback
    breaker.reset()
    with session(tenant="new"):
        assert tool() == "ok"


def test_one_tenant_can_be_switched_off(store):
    tool = guard(lambda: "ok", circuit_breaker=(breaker := CircuitBreaker(per="tenant")))
    with session(tenant="bad"):
        breaker.open()
        assert isinstance(attempt(tool), CircuitOpenError)
    with session(tenant="good"):
        assert tool() == "ok"


@pytest.mark.parametrize("per", [None, "tenant"])
def test_the_command_opens_a_breaker_by_its_name(url, use, per):
    def command(*words):
        with pytest.raises(SystemExit, match="0"):
            main(["store", *words, "--store", url])

    use(url)
    tool = guard(lambda: "ok", circuit_breaker=CircuitBreaker(name="pay", per=per))
    with session(tenant="acme"):
        tool()
        command("open", "pay")
        command("list")
        assert isinstance(attempt(tool), CircuitOpenError)
        command("reset", "circuit:pay:")
        assert tool() == "ok"


def test_a_block_is_one_attempt(store):
    breaker = CircuitBreaker(failure_threshold=2, name="b")
    rate, slots = RateLimiter(calls_per_hour=4, name="r"), ConcurrencyLimiter(1, name="s")
    for error in (OSError(), None, OSError(), OSError()):
        with contextlib.suppress(OSError), breaker, rate, slots:
            assert isinstance(attempt(slots.__enter__), ConcurrencyLimitError)
            if error:
                raise error
    assert slots.running == 0
    for gate, refusal in ((breaker, CircuitOpenError), (rate, RateLimitError)):
        with pytest.raises(refusal), gate:
            pytest.fail("the block ran")


async def test_async_blocks_queue_and_a_cancelled_one_frees_its_slot(store):
    slots, inside, seen = ConcurrencyLimiter(2, 9, name="s"), set(), []

    async def work(number):
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(slots)
            inside.add(number)
            seen.append(len(inside))
            await asyncio.sleep(0.005)
            inside.remove(number)
            if number % 2:
                raise asyncio.CancelledError

    await asyncio.gather(*map(work, range(6)), return_exceptions=True)
    assert (len(seen), max(seen) <= 2, slots.running) == (6, True, 0)
