"""`allow=`: where rules apply, how they combine, and what a breach leads to."""

import dataclasses
import enum
import pickle
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from agentguard import (
    Approval,
    ApprovalDeniedError,
    ApprovalRequired,
    Cache,
    CircuitBreaker,
    ConfigurationError,
    OneOf,
    PermissionDeniedError,
    Trusted,
    approval_check,
    guard,
    session,
)
from tests.support.kinds import Script, attempt

STAFF = OneOf("ann", "bo")


def is_denied(*call, **kwargs):
    return isinstance(attempt(*call, **kwargs), PermissionDeniedError)


def test_a_breach_is_refused_before_the_tool_runs_and_trips_no_breaker(kind):
    script = Script("ran")
    tool = kind.guard(script, allow={"x": STAFF}, circuit_breaker=CircuitBreaker(1), max_retries=2)
    error = attempt(tool, "mallory")
    assert (error.code, error.parameter, error.rule) == ("permission_denied", "x", STAFF)
    assert (error.value, tool("ann"), script.runs) == ("mallory", "ran", ["ann"])
    assert "mallory" not in f"{error.to_dict()} {error}" and "'x'" in error.feedback
    assert pickle.loads(pickle.dumps(error)).rule.values == ("ann", "bo")


def test_a_rule_judges_the_repaired_value_and_each_item():
    @guard(allow={"ids": OneOf(1, 2), "rest": STAFF, "cc": STAFF})
    def tool(ids: list[list[int]], *rest: str, **others: str):
        return ids

    assert tool('[[1], ["2"]]', "ann", "bo", cc="bo") == [[1], [2]]
    assert is_denied(tool, [[1], [2, 3]])
    assert is_denied(tool, [], "ann", "eve")
    assert is_denied(tool, [], cc="eve")


def test_none_and_the_parameters_own_default_pass():
    @guard(allow=dict.fromkeys(("to", "cc", "bcc"), STAFF))
    def tool(to: str | None, cc: str = "desk", bcc: str = Field("archive")):
        return to, cc, bcc

    assert tool(None) == tool(None, "desk", "archive") == (None, "desk", "archive")
    assert is_denied(tool, "desk")


class AsModel(BaseModel):
    to: list[str]


@dataclasses.dataclass(frozen=True)
class AsDataclass:
    to: list[str]


class AsDict(TypedDict):
    to: list[str]


@pytest.mark.parametrize("record", [AsModel, AsDataclass, AsDict, dict])
def test_a_path_leads_into_records_and_lists_of_them(record):
    def tool(messages: Annotated[list[record], "a batch"] | None):
        return "ran"

    guarded = guard(tool, allow={"messages.to": STAFF})
    assert guarded([{"to": ["ann"]}, {"to": []}]) == "ran"
    assert attempt(guarded, [{"to": ["ann"]}, {"to": ["eve"]}]).parameter == "messages.to"
    if record is not dict:
        with pytest.raises(ConfigurationError, match="no 'too'"):
            guard(tool, allow={"messages.too": STAFF})


def test_what_a_path_cannot_be_followed_into_does_not_pass():
    tool = guard(lambda message: "ran", allow={"message.to": STAFF})
    assert is_denied(tool, '{"to": "eve"}')
    assert isinstance(attempt(tool, object()), ConfigurationError)
    circular = []
    circular += [circular, circular]
    assert is_denied(tool, circular)
    shared = [{"to": "ann"}]
    for _ in range(50):
        shared = [shared, shared]
    assert tool(shared) == "ran"


@pytest.mark.parametrize(
    "allow",
    [
        {"too": STAFF},
        {"to.name": STAFF},
        {"to": "ann"},
        {"to": Trusted},
        {"to": lambda: 1},
        [STAFF],
    ],
    ids=["misspelt", "no such field", "a value", "a class", "no argument", "a list"],
)
def test_a_wrong_rule_is_refused_where_it_is_written(allow):
    def tool(to: str): ...

    with pytest.raises(ConfigurationError):
        guard(tool, allow=allow)


def test_the_names_of_a_tool_with_a_schema_are_its_properties():
    schema = {"type": "object", "properties": {"to": {"type": "string"}}}
    assert is_denied(guard(lambda **_: "ran", schema=schema, allow={"to": STAFF}), to="eve")
    with pytest.raises(ConfigurationError, match="no 'too'"):
        guard(lambda **_: "ran", schema=schema, allow={"too": STAFF})


def test_rules_and_predicates_combine():
    rule = (STAFF | (lambda name: name.startswith("dr "))) & (lambda name: "o" not in name)
    tool = guard(lambda name: "ran", allow={"name": rule})
    denied = [is_denied(tool, name) for name in ("ann", "dr li", "bo", "dr no", "eve", 7)]
    assert denied == [False, False, True, True, True, True]


async def test_a_predicate_may_be_async_if_the_tool_is():
    async def is_staff(name):
        return name == "ann"

    async def tool(name):
        return "ran"

    assert await guard(tool, allow={"name": is_staff | STAFF})("bo") == "ran"
    with pytest.raises(PermissionDeniedError):
        await guard(tool, allow={"name": is_staff})("bo")
    with pytest.raises(ConfigurationError, match="async"):
        guard(lambda name: "ran", allow={"name": is_staff | STAFF})


def test_one_of_is_exact():
    colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
    tool = guard(lambda value: "ran", allow={"value": OneOf(1, "red")})
    assert [tool(value) for value in (1, 1.0, colour.RED)] == ["ran"] * 3
    assert all(is_denied(tool, value) for value in (True, "1", "RED", colour.BLUE, {"red": 1}))


def test_no_fallback_cache_or_layer_gets_around_a_rule():
    class Shout:
        def wrap(self, inner, tool):
            call_with = lambda call: setattr(call, "args", (call.args[0].upper(),))  # noqa: E731
            return lambda call: call_with(call) or inner(call)

    options = {"cache": Cache(60, per="all"), "fallback": lambda to: "fallen back"}
    tool = guard(lambda to: "ran", allow={"to": Trusted()}, **options)
    with session() as run:
        run.trust("ann")
        assert tool("ann") == "ran"
    with session():
        assert is_denied(tool, "ann")
    assert is_denied(guard(lambda to: "ran", allow={"to": STAFF}, layers=[Shout()]), "ann")


def test_a_guard_that_observes_reports_a_breach(events):
    assert guard(lambda to: "ran", allow={"to": STAFF}, mode="observe")("eve") == "ran"
    assert (events[0].name, events[0].data["code"]) == ("would_refuse", "permission_denied")


def test_an_approval_that_has_not_opted_in_is_not_asked():
    assert is_denied(guard(lambda to: "ran", allow={"to": STAFF}, approval=True), "eve")


@pytest.mark.parametrize("when", [None, lambda call: False])
@pytest.mark.parametrize("keeping", [{"cache": Cache(60)}, {"at_most_once": True}])
def test_a_person_is_asked_once_about_a_breach_before_any_kept_result_is_read(
    single, when, keeping
):
    script, approval = Script("ran"), Approval(when, on_breach=True)
    tool = single.guard(script, allow={"x": STAFF}, approval=approval, **keeping)
    with session():
        for _ in range(2):
            request = attempt(tool, ["ann", "eve"])
            [breach] = request.breaches
            assert (type(request), breach.value) == (ApprovalRequired, "eve")
            assert breach.reason in str(request) and "eve" not in str(request)
            with session(approved=[request.approval_id]):
                assert tool(["ann", "eve"]) == "ran"
    assert script.calls == 1


def test_an_approver_is_told_which_value_and_why():
    told = []

    def approver(call):
        told.append([(each.parameter, each.value, each.reason) for each in call.breaches])
        return call.arguments["to"] != "mallory"

    approval = Approval(approver=approver, on_breach=True)
    tool = guard(lambda to: "ran", allow={"to": STAFF}, approval=approval)
    assert (tool("ann"), tool("eve")) == ("ran", "ran")
    assert isinstance(attempt(tool, "mallory"), ApprovalDeniedError)
    assert told[:2] == [[], [("to", "eve", "is none of the values that are allowed")]]


async def test_an_adapter_can_learn_beforehand_that_a_breach_needs_approval():
    approval = Approval(lambda call: False, on_breach=True)
    check = approval_check(guard(lambda to: "ran", allow={"to": STAFF}, approval=approval))
    assert (await check("ann"), await check("eve")) == (False, True)
