"""A1."""

import asyncio
import time

import pytest

from agentguard import (
    Approval,
    ApprovalDeniedError,
    ApprovalRequired,
    ConfigurationError,
    RateLimiter,
    current_call,
    guard,
    session,
)
from tests.support.kinds import Script, attempt, together


def test_it_raises_then_passes_once_and_only_with_those_arguments(kind):
    script = Script("ran")
    tool = kind.guard(script, approval=Approval())
    error = attempt(tool, 500)
    assert (type(error), error.arguments, script.calls) == (ApprovalRequired, {"x": 500}, 0)
    assert attempt(tool, x=500).approval_id == error.approval_id
    with session(approved=[error.approval_id]):
        assert isinstance(attempt(tool, 501), ApprovalRequired)
        assert tool(500) == "ran"
    with session(approved=[error.approval_id]):
        assert isinstance(attempt(tool, 500), ApprovalRequired)
    assert attempt(tool, 500).approval_id != error.approval_id
    assert script.calls == 1


def test_one_approval_lets_one_of_many_concurrent_calls_through(kind):
    tool = kind.guard(Script("ran"), approval=True)
    resumed = session(approved=[attempt(tool).approval_id]).bind(tool)
    assert together(20, resumed).count("ran") == 1


def test_an_approval_is_no_good_for_another_tool_or_tenant_or_if_made_up_or_old(clock):
    approval = Approval(ttl=60)
    tool, other = (guard(Script("ran").body, approval=approval, name=name) for name in "ab")
    with session(tenant="acme"):
        id = attempt(tool).approval_id
    for tenant, approved, target in (
        ("acme", id, other),
        ("globex", id, tool),
        ("acme", id[:-32] + "0" * 32, tool),
    ):
        with session(tenant=tenant, approved=[approved]):
            assert isinstance(attempt(target), ApprovalRequired)
    clock.advance(60)
    with session(tenant="acme", approved=[id]):
        assert isinstance(attempt(tool), ApprovalRequired)


def test_an_approval_is_for_one_instance():
    class Account:
        @guard(approval=True)
        def close(self):
            return "closed"

    mine, theirs = Account(), Account()
    error = attempt(mine.close)
    with session(approved=error.approval_id):
        assert isinstance(attempt(theirs.close), ApprovalRequired)
        assert (mine.close(), error.arguments) == ("closed", {})


def test_it_is_spent_when_the_body_runs_and_not_by_a_refusal(kind, clock):
    limiter = RateLimiter(calls_per_minute=1)
    guard(lambda: 1, rate_limit=limiter)()
    tool = kind.guard(Script(OSError()), approval=True, rate_limit=limiter)
    with session(approved=[attempt(tool).approval_id]):
        clock.advance(attempt(tool).retry_after)
        assert [type(attempt(tool)) for _ in range(2)] == [OSError, ApprovalRequired]


def test_when_sees_the_repaired_arguments(kind):
    def refund(amount: float):
        return "ran"

    tool = kind.guard(refund, approval=Approval(when=lambda call: call.arguments["amount"] > 100))
    results = [attempt(tool, amount) for amount in ("100", "101", "nan")]
    assert [getattr(r, "code", r) for r in results] == [
        "ran",
        "approval_required",
        "validation_failed",
    ]
    with pytest.raises(ConfigurationError, match="returned None"):
        kind.guard(refund, approval=Approval(when=lambda call: None))(1)


@pytest.mark.parametrize("answer", [False, None, "yes", 1, OSError("no one there")], ids=repr)
def test_an_approver_that_fails_or_answers_anything_but_true_denies(kind, answer):
    script, approver = Script("ran"), Script(answer, True)
    tool = kind.guard(script, approval=Approval(approver=approver.body), max_retries=2)
    assert (type(attempt(tool)), script.calls) == (ApprovalDeniedError, 0)
    assert tool() == "ran"


def test_retries_and_a_repeat_that_at_most_once_can_answer_do_not_ask_again(single, clock):
    approver, script = Script(True), Script(ConnectionRefusedError(), "ran")
    options = {"approval": Approval(approver=approver.body), "at_most_once": True}
    tool = single.guard(script, max_retries=1, **options)
    assert (tool(), tool(), approver.calls) == ("ran", "ran", 1)


def test_a_persons_wait_counts_against_no_deadline(kind, clock):
    approval = Approval(approver=lambda call: clock.advance(3600) or True)
    inner = guard(lambda: current_call().time_left, approval=approval, deadline=100)
    assert 50 < kind.guard(lambda: inner(), timeout=100, deadline=100)() <= 100


def test_a_persons_wait_does_not_set_off_an_outer_timer():
    inner = guard(lambda: "ran", approval=Approval(approver=lambda call: time.sleep(1.2) or True))
    assert guard(lambda: inner(), timeout=1)() == "ran"


async def test_an_async_approvers_wait_does_not_set_off_an_outer_timer():
    @guard(approval=Approval(approver=lambda call: asyncio.sleep(0.7, True)))
    async def inner():
        return "ran"

    assert await guard(inner, timeout=0.5)() == "ran"


def test_an_approval_does_not_survive_a_change_to_an_object():
    class Order:
        def __init__(self):
            self.amount = 150

    order, tool = Order(), guard(lambda order: "paid", approval=True)
    with session(approved=[attempt(tool, order).approval_id]):
        order.amount = 10**6
        assert isinstance(attempt(tool, order), ApprovalRequired)
        order.amount = 150
        assert tool(order) == "paid"
