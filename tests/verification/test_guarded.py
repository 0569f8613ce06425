import json
import pickle

import pytest

from agentguard import (
    AnomalousResponseError,
    CircuitBreaker,
    CircuitState,
    ResponseVerifier,
    Retry,
    guard,
)
from tests.support.kinds import Script, attempt
from tests.verification.traffic import BAD_GATEWAY, an_order, trained


@pytest.mark.parametrize(
    ("response", "state"),
    [
        (BAD_GATEWAY, CircuitState.OPEN),
        (an_order(total="1"), CircuitState.OPEN),
        ({"error": {"code": 503}}, CircuitState.OPEN),
        ({"error": "user not found"}, CircuitState.CLOSED),
        ({"message": "You must be a member"}, CircuitState.CLOSED),
    ],
)
def test_only_failures_open_the_circuit(kind, response, state):
    breaker = CircuitBreaker(failure_threshold=1)
    verifier = trained(tool_name="orders", required_fields=["id"])
    tool = kind.guard(
        Script(response), name="orders", verify_response=verifier, circuit_breaker=breaker
    )
    assert attempt(tool).response is response
    assert breaker.state is state


@pytest.mark.parametrize(("idempotent", "calls"), [(True, 2), (False, 1)])
def test_a_rejected_response_is_retried_only_when_that_is_safe(single, clock, idempotent, calls):
    script = Script(BAD_GATEWAY, "fine")
    attempt(single.guard(script, verify_response=True, max_retries=2, idempotent=idempotent))
    assert script.calls == calls


def test_retries_do_not_get_a_change_adopted(clock):
    script = Script(*(an_order(without="id", seed=n) for n in range(9)))
    verifier = trained(tool_name="orders", reject_suspect=True)
    tool = guard(
        script.body,
        name="orders",
        verify_response=verifier,
        retry=Retry(max_retries=8),
        idempotent=True,
    )
    assert isinstance(attempt(tool), AnomalousResponseError)
    assert script.calls == 9


def test_the_declared_latency_is_measured(single, clock):
    verifier = ResponseVerifier(expected_latency_ms=(0, 100))
    tool = single.guard(lambda seconds: clock.advance(seconds), verify_response=verifier)
    tool(0.05)
    with pytest.raises(AnomalousResponseError, match="took 250 ms"):
        tool(0.25)


def test_observe_mode_reports_and_lets_it_pass(kind, events):
    assert kind.guard(Script(BAD_GATEWAY), verify_response=True, mode="observe")() == BAD_GATEWAY
    assert [event.name for event in events].count("would_refuse") == 1


def test_pieces_of_streamed_text_are_not_taken_for_broken_responses():
    pieces = [*["word "] * 30, "", '{"na', 'me": 1}', "Error", ":", "[1, 2]", b""]

    @guard(verify_response=True)
    def stream():
        yield from pieces

    assert list(stream()) == pieces


def test_the_error_pickles_and_keeps_values_out_of_its_text():
    error = attempt(guard(lambda: {"error": "no user hunter2"}, name="find", verify_response=True))
    copy = pickle.loads(pickle.dumps(error))
    assert (copy.result, copy.response) == (error.result, error.response)
    assert "'find'" in error.message
    assert "hunter2" not in json.dumps(error.to_dict()["result"]) + repr(error) + repr(error.result)


def test_the_model_is_told_the_redacted_first_line_of_an_error_payload():
    payload = {"error": {"message": "user not found, token=abc123\nat line 3"}}
    feedback = attempt(guard(lambda: payload, verify_response=True)).feedback
    assert "user not found" in feedback
    assert "abc123" not in feedback
    assert "line 3" not in feedback


@pytest.mark.parametrize(
    ("last", "passes"),
    [({"done": True}, True), ({"n": 1, "text": None}, True), ({"n": "1", "text": "a"}, False)],
)
def test_a_stream_may_end_with_another_item_but_not_change_a_type(last, passes):
    @guard(verify_response=True)
    def stream():
        yield from [{"n": 1, "text": "a"}] * 50
        yield last

    assert isinstance(attempt(list, stream()), list if passes else AnomalousResponseError)
