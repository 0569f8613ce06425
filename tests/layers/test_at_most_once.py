"""S1 and S2."""

import asyncio
import copy
import math
import threading
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import httpx
import pytest
from pydantic import BaseModel, Field

from agentguard import (
    Approval,
    ApprovalRequired,
    AtMostOnce,
    ConfigurationError,
    ModelRetry,
    OutcomeUnknownError,
    RateLimiter,
    RateLimitError,
    ToolTimeoutError,
    ValidationError,
    current_call,
    ensure_guarded,
    guard,
    session,
)
from tests.support.http import StatusError
from tests.support.kinds import Gate, Script, attempt, call, in_background, together, until

DAY = 86_400


@pytest.mark.parametrize("times_out", [False, True])
def test_200_duplicates_from_threads_and_tasks_run_it_once(times_out):
    gate = Gate(then={"refund": 1})
    limits = {"timeout": 0.05, "max_retries": 3, "idempotent": True} if times_out else {}

    @guard(at_most_once=True, **limits)
    async def refund(order: str):
        return await gate.hold_async()

    async def ten_tasks():
        return await asyncio.gather(*(refund("A-1") for _ in range(10)), return_exceptions=True)

    threads = [in_background(lambda: asyncio.run(ten_tasks())) for _ in range(20)]
    gate.wait_for()
    if not times_out:
        gate.open()
    results = [result for thread in threads for result in thread.result()]
    assert len(gate.arrivals) == 1
    if times_out:
        assert sorted(error.code for error in results) == ["outcome_unknown"] * 199 + ["timeout"]
    else:
        assert results == [{"refund": 1}] * 200
        assert len(set(map(id, results))) == 200


def test_200_threads_with_a_timeout_and_retries_run_it_once():
    gate = Gate()
    refund = guard(gate.hold, at_most_once=True, timeout=0.05, max_retries=3)
    assert {type(e) for e in together(200, refund)} == {ToolTimeoutError, OutcomeUnknownError}
    gate.open()
    until(lambda: attempt(refund) == "done")
    assert len(gate.arrivals) == 1


def test_the_default_key_is_the_arguments_within_the_session(single):
    script = Script("ran")
    tool = single.guard(script, at_most_once=True)
    for id in ("a", "a", "b", None, None):
        with session(id):
            tool(10), tool(x=10.0), tool(Decimal("10.00"))
            with session(approved=["an approval"]):
                tool(10)
    tool(10), tool(10.5), tool(10)
    with session(approved=["an approval"]):
        tool(10)
    assert script.runs == [10] * 5 + [10.5]


def test_a_business_key_holds_within_the_tenant_and_only_for_the_same_arguments(single):
    runs = []

    def refund(order: str, amount: float, client: object):
        runs.append(order)

    tool = single.guard(refund, at_most_once=AtMostOnce(key=lambda call: call.arguments["order"]))
    for id, tenant in (("a", "acme"), ("b", "acme"), ("a", "globex")):
        with session(id, tenant=tenant):
            tool("A-1", 5, object())
            with pytest.raises(ValidationError, match="other arguments"):
                tool("A-1", 6, object())
    assert len(runs) == 2


def test_each_instance_and_each_tool_has_its_own_keys():
    once = AtMostOnce()

    class Account:
        @guard(at_most_once=once)
        def close(self):
            return id(self)

        @guard(at_most_once=once)
        def freeze(self):
            return "frozen"

    first, second = Account(), Account()
    assert [first.close(), second.close(), first.freeze()] == [id(first), id(second), "frozen"]


NOT_ACTED = [ModelRetry("no"), KeyError(), ConnectionRefusedError(), *map(StatusError, (400, 429))]
MAY_HAVE = [OSError(), ConnectionResetError(), TimeoutError(), *map(StatusError, (408, 409, 503))]


@pytest.mark.parametrize("error", NOT_ACTED, ids=repr)
def test_the_key_is_freed_when_the_attempt_surely_did_not_act(single, error):
    tool = single.guard(Script(error, "ran"), at_most_once=True, ignore=KeyError)
    assert (attempt(tool), tool()) == (error, "ran")


@pytest.mark.parametrize("error", [*MAY_HAVE, RateLimitError("inner", retry_after=1)], ids=repr)
def test_after_anything_else_it_is_not_retried_and_a_duplicate_is_refused(single, error):
    script = Script(error, "ran")
    tool = single.guard(script, at_most_once=True, max_retries=3, idempotent=True)
    assert attempt(tool) is error
    assert (type(attempt(tool)), script.calls) == (OutcomeUnknownError, 1)


def test_a_rejected_result_or_a_cancellation_leaves_the_outcome_unknown(single):
    def reject(call, value):
        raise ModelRetry("no")

    rejected = single.guard(Script("ran"), at_most_once=True, output_validators=[reject])
    cancelled = single.guard(Script(asyncio.CancelledError()), at_most_once=True)
    attempt(rejected)
    with pytest.raises(asyncio.CancelledError):
        cancelled()
    assert {type(attempt(tool)) for tool in (rejected, cancelled)} == {OutcomeUnknownError}


def test_a_refusal_before_the_body_frees_the_key(single, clock):
    tool = single.guard(
        Script("ran"), at_most_once=True, rate_limit=RateLimiter(calls_per_minute=1)
    )
    tool("first")
    clock.advance(attempt(tool, "second").retry_after)
    assert tool("second") == "ran"


def test_the_idempotency_key_is_stable_across_attempts_and_duplicates(single, clock):
    keys = []

    def charge(card):
        keys.append(current_call().idempotency_key)
        raise StatusError(429)

    tool = single.guard(charge, at_most_once=True, max_retries=1)
    attempt(tool, "4242"), attempt(tool, "4242"), attempt(tool, "5555")
    assert keys == [keys[0]] * 4 + [keys[4]] * 2
    assert keys[0] != keys[4]


@pytest.mark.parametrize("id", ["no session", "named", None])
@pytest.mark.parametrize("on_class", [False, True])
def test_the_program_settles_an_unknown_outcome_either_way(single, id, on_class):
    once = AtMostOnce()
    tool = single.guard(Script(OSError(), OSError(), "ran"), at_most_once=on_class or once)
    if id != "no session":
        tool = session(id).bind(tool)
    attempt(tool, "secret-1"), attempt(tool, "secret-2")
    done, not_done = attempt(tool, "secret-1"), attempt(tool, "secret-2")
    assert "secret" not in done.key + done.message
    settler = AtMostOnce if on_class else once
    assert settler.resolve(done.key, result="by hand")
    assert settler.release(not_done.key)
    assert (tool("secret-1"), tool("secret-2")) == ("by hand", "ran")
    assert not settler.release(done.key)
    assert tool("secret-1") == "by hand"
    with pytest.raises(ConfigurationError):
        settler.release("secret-1")


@pytest.mark.parametrize(
    ("late", "duplicate"),
    [("good", "good"), ("bad", None), (OSError(), None), (KeyError(), "again")],
)
def test_a_late_result_is_checked_and_then_answers_duplicates(events, late, duplicate):
    gate = Gate(then=late)
    script = Script(gate, "again")
    options = {"output_validators": [lambda call, value: value != "bad"], "ignore": KeyError}

    @guard(at_most_once=True, timeout=0.2, **options)
    def tool():
        step = script.body()
        return step.hold() if step is gate else step

    assert [attempt(tool).code for _ in range(2)] == ["timeout", "outcome_unknown"]
    gate.open()
    until(lambda: "abandoned_call_ended" in [event.name for event in events])
    result = attempt(tool)
    assert result == duplicate if duplicate else isinstance(result, OutcomeUnknownError)


def test_a_business_key_settles_its_own_tenants_outcome(single):
    once = AtMostOnce(key=lambda call: call.arguments["x"])
    tool = single.guard(Script(OSError()), at_most_once=once)
    with session(tenant="acme"):
        attempt(tool, "A-1")
    with session(tenant="globex"):
        assert not once.release("A-1")
    with session(tenant="acme"):
        assert once.resolve("A-1", result="paid")
        assert tool("A-1") == "paid"


def test_a_duplicate_waits_only_within_its_own_deadline(single):
    gate = Gate()
    tool = guard(single.make(Script(gate)), at_most_once=True)
    first = in_background(call, tool)
    gate.wait_for()
    error = attempt(call, ensure_guarded(tool, deadline=0.02))
    gate.open()
    assert (type(error), error.started) == (ToolTimeoutError, False)
    assert (first.result(), len(gate.arrivals)) == ("done", 1)


def test_a_result_expires_after_its_ttl_but_an_unknown_outcome_does_not(single, clock):
    tool = single.guard(Script("first", OSError(), "second"), at_most_once=AtMostOnce(ttl=60))
    tool("done"), attempt(tool, "unknown")
    clock.advance(29 * DAY)
    assert (tool("done"), type(attempt(tool, "unknown"))) == ("second", OutcomeUnknownError)


def test_a_result_that_cannot_be_copied_or_replayed_never_causes_a_second_run(single):
    lock, script = threading.Lock(), Script(iter([1]))
    shared = single.guard(Script(lock, "again"), at_most_once=True)
    assert shared() is shared() is lock
    used_up = single.guard(script, at_most_once=True)
    assert (list(used_up()), type(attempt(used_up)), script.calls) == ([1], OutcomeUnknownError, 1)


def test_a_tool_that_calls_itself_is_refused_rather_than_left_waiting():
    @guard(at_most_once=True)
    def again():
        return again()

    assert isinstance(attempt(again), OutcomeUnknownError)


class Payment(BaseModel):
    due: datetime
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    notes: list[str] = Field(default_factory=list)


def test_an_id_that_a_model_makes_up_or_another_time_zone_is_no_new_key():
    runs = []

    @guard(at_most_once=True)
    def pay(payment: Payment):
        runs.append(payment)

    noted = Payment(due=datetime(2030, 1, 1, 10, tzinfo=UTC))
    pay({"due": "2030-01-01T10:00:00Z"}), pay({"due": "2030-01-01T12:00:00+02:00"}), pay(noted)
    assert len(runs) == 1
    noted.notes.append("changed in place")
    pay(noted), pay({"due": "2030-01-01T10:00:00Z", "id": uuid.uuid4()})
    assert len(runs) == 3


def test_a_loop_that_resumes_with_approvals_repeats_nothing():
    script, approved = Script("paid"), []
    large = Approval(when=lambda call: call.arguments["x"] > 100)
    refund = guard(script.body, at_most_once=True, approval=large)
    with session("chat"):
        for _ in range(2):
            with session(approved=approved):
                try:
                    refund(5), refund(500)
                except ApprovalRequired as request:
                    approved.append(request.approval_id)
    assert script.runs == [5, 500]


@pytest.mark.parametrize("error", NOT_ACTED[:3], ids=repr)
def test_an_error_that_follows_a_timeout_in_the_tool_does_not_free_the_key(error):
    @guard(at_most_once=True, ignore=KeyError)
    def pay():
        try:
            raise httpx.ReadTimeout("sent, but no answer")
        except httpx.ReadTimeout:
            raise copy.copy(error)  # noqa: B904

    attempt(pay)
    assert isinstance(attempt(pay), OutcomeUnknownError)


def test_a_key_of_none_or_a_result_that_cannot_be_kept_is_a_mistake():
    with pytest.raises(ConfigurationError, match="returned None"):
        guard(lambda: 1, at_most_once=AtMostOnce(key=lambda call: None))()
    once = AtMostOnce()
    tool = guard(Script(OSError()).body, at_most_once=once)
    attempt(tool, math.inf)
    with pytest.raises(ConfigurationError, match="cannot be stored"):
        once.resolve(attempt(tool, math.inf).key, result=iter([1]))
