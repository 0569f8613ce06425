"""`session(tools=...)`."""

import pytest

from agentguard import (
    ConfigurationError,
    PermissionDeniedError,
    Policy,
    ensure_guarded,
    guard,
    session,
)
from tests.support.kinds import Script, attempt, in_background


@guard
def read():
    return "read"


@guard
def write():
    return "written"


def outcomes(*tools):
    return [getattr(outcome, "code", outcome) for outcome in map(attempt, tools)]


def test_a_tool_that_is_not_listed_does_not_run_whatever_its_guard_says(kind, events):
    script = Script("ran")
    tool = kind.guard(script, mode="observe", fallback=kind.make(script))
    with session(tools=["other"]), pytest.raises(PermissionDeniedError) as refusal:
        tool()
    assert (refusal.value.parameter, refusal.value.rule, script.calls) == (None, None, 0)
    assert (events[-1].name, "not allowed" in refusal.value.feedback) == ("call_refused", True)


@pytest.mark.parametrize("tools", [["read"], "read", {read}, read, [read.__wrapped__]], ids=type)
def test_tools_are_listed_by_name_or_as_functions(tools):
    under_a_policy = ensure_guarded(read, policy=Policy(max_retries=1))
    with session(tools=tools):
        assert outcomes(read, under_a_policy, write) == ["read", "read", "permission_denied"]


def test_a_function_does_not_stand_for_its_namesake():
    with session(tools=[read]):
        assert outcomes(guard(lambda: "ran", name="read")) == ["permission_denied"]


def test_an_inner_session_can_only_narrow_the_list():
    with session(tools=[read]):
        for inner in (session(), session(tools=[read, write]), session(approved=["id"])):
            with inner:
                assert outcomes(read, write) == ["read", "permission_denied"]
        with session(tools=[]):
            assert outcomes(read) == ["permission_denied"]


def test_a_listed_tool_cannot_call_one_that_is_not():
    with session(tools=["outer"]):
        assert outcomes(guard(lambda: write(), name="outer")) == ["permission_denied"]


def test_losing_the_session_does_not_lift_the_limit():
    with session(tools=[read]):
        assert isinstance(in_background(write).result(), ConfigurationError)


def test_what_is_no_tool_is_refused():
    with pytest.raises(ConfigurationError, match="a name or a function"):
        session(tools=[None])
