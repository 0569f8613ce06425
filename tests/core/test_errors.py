"""W6: errors carry true figures, and travel."""

import copy
import json
import math
import pickle
import threading

import pytest

import agentguard as ag
from agentguard.core import types

SECRET = {"card": "4242-SECRET"}
ERRORS = [
    ag.ValidationError("bad", tool_name="t", errors=[{"field": "a", "when": object}]),
    ag.AnomalousResponseError("odd", tool_name="t", response=SECRET),
    ag.CircuitOpenError("open", tool_name="t", recovery_in=4.2),
    ag.BudgetExceededError("spent", tool_name="t", spent=1.0, limit=1.0),
    ag.BudgetExceededError("dear", tool_name="t", spent=2.0, limit=1.0, resource="cost_per_call"),
    ag.RateLimitError("fast", tool_name="t", retry_after=0.25),
    ag.RateLimitError("large", tool_name="t", retry_after=math.inf),
    ag.TimeoutError("slow", tool_name="t", timeout=2.0),
    ag.ConcurrencyLimitError("busy", tool_name="t", max_running=2, max_queued=1),
    ag.LoopDetectedError("loop", tool_name="t", repeats=3, cycle=["t"]),
    ag.ApprovalRequired("ask", tool_name="t", approval_id="1", arguments=SECRET),
    ag.ApprovalDeniedError("no", tool_name="t", approval_id="1", arguments=SECRET),
    ag.OutcomeUnknownError("unknown", tool_name="t", key="k"),
    ag.FallbackExceptionGroup("all", [KeyError("a"), OSError("b")], tool_name="t"),
    ag.UnknownToolError("which", tool_name="t", available=["a"]),
    ag.UnexpectedModelBehavior("lost", tool_name="t", messages=[SECRET]),
    ag.StoreUnavailableError("down", tool_name="t"),
]
each_error = pytest.mark.parametrize("error", ERRORS, ids=lambda error: error.message)


@each_error
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e))]
)
def test_survives_pickle_and_copy(error, clone):
    twin = clone(error)
    assert type(twin) is type(error)
    assert (vars(twin), str(twin), twin.to_dict()) == (vars(error), str(error), error.to_dict())


@each_error
def test_to_dict_is_strict_json_without_private_values(error):
    text = json.dumps(error.to_dict(), allow_nan=False)
    assert "SECRET" not in text
    assert json.loads(text)["code"] == error.code
    assert json.loads(text)["feedback"] == error.feedback != ""


def test_a_response_that_cannot_be_pickled_does_not_stop_its_error():
    error = ag.AnomalousResponseError("odd", tool_name="t", response=threading.Lock())
    assert pickle.loads(pickle.dumps(error)).tool_name == "t"
    assert copy.copy(error).response is error.response


def test_an_error_payloads_words_reach_the_model_but_not_to_dict():
    error = ag.AnomalousResponseError("odd", tool_name="t", detail="no such user")
    assert "no such user" in error.feedback
    assert "no such user" not in str(error.to_dict())


def test_the_tree_has_its_aliases_and_outsiders():
    assert ag.HallucinationError is ag.AnomalousResponseError
    assert ag.ToolTimeoutError is ag.TimeoutError
    assert issubclass(ag.TimeoutError, TimeoutError)
    assert not issubclass(ag.ConfigurationError, ag.AgentGuardError)
    assert not issubclass(ag.ModelRetry, ag.AgentGuardError)
    assert all(getattr(types, name) is getattr(ag, name) for name in types.__all__)
    assert len({type(error).code for error in ERRORS}) == len(set(map(type, ERRORS)))


def test_a_fallback_group_splits_like_any_other():
    matching, rest = ERRORS[13].split(KeyError)
    assert (type(rest), rest.tool_name) == (ag.FallbackExceptionGroup, "t")
    assert [type(error) for error in matching.exceptions] == [KeyError]
