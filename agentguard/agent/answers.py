"""Turns a model's last words into the run's output, or into feedback for another try."""

import contextvars
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import pydantic
from pydantic_core import PydanticOmit

from agentguard._support.kinds import kind_of
from agentguard.agent.bridges import perform
from agentguard.agent.reading import read_value, unfenced
from agentguard.agent.schemas import schema_of
from agentguard.arguments.hints import hint_check
from agentguard.arguments.literals import UNREADABLE
from agentguard.arguments.problems import validation_error
from agentguard.arguments.validators import run_validator
from agentguard.core import settings
from agentguard.core.call import new_call, open_attempt
from agentguard.core.pricing import FREE
from agentguard.core.tool import Tool
from agentguard.errors import ConfigurationError, ModelRetry, ValidationError

_NAME = "final answer"


class Answers:
    """What a run accepts as its final answer.

    Attributes:
        instruction: Tells the model the form of the answer. Empty if it is plain text.
    """

    def __init__(self, output_type: Any, validators: Sequence[Callable[..., Any]] | None) -> None:
        self._validators = [
            settings.callback("each of output_validators", check, 2)
            for check in settings.several(validators or ())
        ]
        self.instruction = ""
        self._check = None
        if output_type not in (str, None):
            self._check = hint_check(output_type)
            self.instruction = (
                "Your final answer must be only JSON that fits this JSON Schema, with no other "
                f"words:\n{_spelt_schema(output_type)}"
            )

    async def accept(self, text: str, retry: int, caller_is_async: bool) -> Any:
        """Return the output that `text` spells.

        Raises:
            ModelRetry: It is not acceptable.
        """
        output = self._read(text.strip())
        for check in self._validators:
            is_async = caller_is_async or kind_of(check).is_async
            work = functools.partial(_validate, check, output, retry, is_async)
            try:
                changed = await perform(work, is_async=is_async, caller_is_async=caller_is_async)
            except ValidationError as error:
                if error.tool_name != _NAME:  # From a tool that the validator called.
                    raise
                raise ModelRetry(error.message) from error
            if changed is not output:
                output = self._of_the_right_type(changed)
        return output

    def _of_the_right_type(self, changed: Any) -> Any:
        if self._check is None:
            is_wrong: Any = not isinstance(changed, str)
        else:
            changed, is_wrong = self._check.check("", changed, mend=False)
        if is_wrong:
            raise ConfigurationError(
                f"an output validator returned {type(changed).__name__}, which is no output_type; "
                "return an answer, None, True, False or a ValidationResult, or raise ModelRetry"
            )
        return changed

    def _read(self, text: str) -> Any:
        if self._check is None:
            return text
        value = read_value(text)
        if value is UNREADABLE:
            value = _object_among_words(text)
        # Bare words may be the answer too, as for a choice among strings.
        readings = [value] if isinstance(value, dict | list) else [value, unfenced(text)]
        checked = [self._check.check("", each) for each in readings if each is not UNREADABLE]
        for output, problems in checked:
            if not problems:
                return output
        if value is UNREADABLE:
            raise ModelRetry(f"It is not one complete JSON value. {self.instruction}")
        error = validation_error(_NAME, checked[0][1], stage="output", noun="answer")
        raise ModelRetry(error.message) from error


def _object_among_words(text: str) -> Any:
    start, end = text.find("{"), text.rfind("}") + 1
    if start < 0 or any(bracket in text[:start] + text[end:] for bracket in "[]{}"):
        return UNREADABLE
    return read_value(text[start:end])


def _spelt_schema(output_type: Any) -> str:
    try:
        return json.dumps(schema_of(output_type), ensure_ascii=False)
    except (pydantic.PydanticUserError, PydanticOmit, NameError) as error:
        raise ConfigurationError(
            "output_type must be a type that pydantic can read from JSON, such as a model"
        ) from error


async def _validate(check: Callable[..., Any], output: Any, retry: int, is_async: bool) -> Any:
    """Return the answer as the validator leaves it.

    It gets a `ToolCall`, as a tool's validator does. Each answer is an attempt of that call.
    """
    call = new_call(_answering(is_async), (), {})
    for _ in range(retry + 1):
        contextvars.copy_context().run(open_attempt, call)
    return await run_validator(call, "output", check, call, output, may_change=True)


@functools.cache
def _answering(is_async: bool) -> Tool:
    def answer() -> None: ...
    async def async_answer() -> None: ...

    return Tool.of(async_answer if is_async else answer, FREE, {"name": _NAME})
