import asyncio
from collections.abc import AsyncIterator, Iterator

import pytest
from pydantic import BaseModel

from agentguard import (
    CircuitBreaker,
    ConfigurationError,
    ModelRetry,
    ValidationError,
    ValidationResult,
    guard,
)
from tests.support.kinds import Script, attempt, outcome

STAGES = pytest.mark.parametrize("stage", ["custom_validators", "output_validators"])


def answering(answer):
    return lambda *given: given[-1] if answer == "what it was given" else outcome(answer)


@STAGES
@pytest.mark.parametrize("answer", [None, True, ValidationResult(True), "what it was given"])
def test_ways_to_accept(kind, stage, answer):
    assert kind.guard(Script("ran"), **{stage: [answering(answer)]})() == "ran"


@STAGES
@pytest.mark.parametrize(
    ("answer", "message", "details"),
    [
        (False, "validator '<lambda>' rejected the", {}),
        (ValidationResult(False, "Too much.", {"limit": 5}), "Too much.", {"limit": 5}),
        (ModelRetry("Use an order id."), "Use an order id.", {}),
    ],
)
def test_ways_to_reject(kind, stage, answer, message, details):
    script = Script("ran")
    error = attempt(kind.guard(script, **{stage: [answering(None), answering(answer)]}))
    assert (type(error), error.details) == (ValidationError, details)
    assert error.message.startswith(message)
    assert message in error.feedback
    assert script.calls == (stage == "output_validators")


def test_false_rejects_even_if_it_is_the_value():
    tool = guard(lambda: False, output_validators=[lambda call, value: value])
    assert isinstance(attempt(tool), ValidationError)


@STAGES
@pytest.mark.parametrize("answer", ["too much", 0, []])
def test_any_other_answer_is_a_mistake(kind, stage, answer):
    with pytest.raises(ConfigurationError, match="returned"):
        kind.guard(Script("ran"), **{stage: [answering(answer)]})()


@STAGES
def test_an_async_validator_needs_an_async_tool(kind, stage):
    error = attempt(kind.guard(Script("ran"), **{stage: [lambda *_: asyncio.sleep(0, False)]}))
    assert type(error) is (ValidationError if kind.is_async else ConfigurationError)


class Order(BaseModel):
    id: int


def test_validate_output_checks_the_return_hint_and_counts_as_a_failure(kind):
    def look_up(x):
        return x

    item = list[Order]
    hints = {"generator": Iterator[item], "async_generator": AsyncIterator[item]}
    look_up.__annotations__ = {"return": hints.get(kind.name, item)}
    breaker = CircuitBreaker(failure_threshold=1)
    tool = kind.guard(look_up, validate_output=True, circuit_breaker=breaker)
    valid = [Order(id=1)]
    assert tool(valid) is valid
    assert tool([{"id": 1}]) == valid
    error = attempt(tool, [{"id": "x"}])
    assert (error.message, error.stage) == ("result '[0].id' expected int, got str", "output")
    assert breaker.state == "open"


@pytest.mark.parametrize("value", ["30", True, None, 2.5])
def test_validate_output_does_not_pass_off_a_wrong_type_as_right(value):
    def count() -> int:
        return value

    assert attempt(guard(count, validate_output=True)).message.startswith(
        "result expected int, got"
    )
