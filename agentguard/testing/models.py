"""Models for `run_agent` that need no network."""

import copy
import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, TypeAlias

from agentguard._support.kinds import kind_of
from agentguard._support.locking import LOCK
from agentguard.agent import Message, ModelReply, ToolRequest
from agentguard.arguments.shapes import Shape
from agentguard.core import settings
from agentguard.errors import ConfigurationError
from agentguard.testing.examples import example_of

Step: TypeAlias = str | ToolRequest | list[ToolRequest] | ModelReply | Exception


class FunctionModel:
    """A model that answers with `function(messages, tools)`, and keeps what it was sent.

    Args:
        function: Returns the answer's text, a `ToolRequest`, a list of them, or a `ModelReply`.
        cost: What each request costs, in US dollars.

    Attributes:
        requests: The messages of each request so far.
        tools: The tools' definitions in the latest request.
    """

    def __init__(self, function: Callable[..., Step], *, cost: float | Decimal = 0) -> None:
        self._function = settings.callback("function", function, 2)
        if kind_of(function).is_async:
            raise ConfigurationError(
                "FunctionModel takes a plain function; it serves async runs too"
            )
        settings.number("cost", cost, zero=True)
        self.cost_per_request = cost
        self.requests: list[list[Message]] = []
        self.tools: list[dict[str, Any]] = []

    def __call__(self, messages: list[Message], tools: list[dict[str, Any]]) -> ModelReply:
        self.requests.append(copy.deepcopy(messages))
        self.tools = tools
        match step := self._function(messages, tools):
            case Exception():
                raise step
            case str():
                return ModelReply(step)
            case ToolRequest():
                return ModelReply(tool_calls=[step])
            case list() if all(isinstance(call, ToolRequest) for call in step):
                return ModelReply(tool_calls=step)
            case ModelReply():
                return step
        raise settings.invalid("a step", "text, ToolRequests, a ModelReply or an exception", step)


class ScriptedModel(FunctionModel):
    """A model that gives these replies in order. An exception among them is raised.

    Raises:
        ConfigurationError: It is asked for more replies than it has.
    """

    def __init__(self, *steps: Step, cost: float | Decimal = 0) -> None:
        left = list(reversed(steps))

        def next_step(messages: list[Message], tools: list[dict[str, Any]]) -> Step:
            with LOCK:
                if left:
                    return left.pop()
            raise ConfigurationError(f"the script has no more replies after its {len(steps)}")

        super().__init__(next_step, cost=cost)


class SchemaModel(FunctionModel):
    """A model that calls every tool once, with arguments made from its schema, and then answers.

    Args:
        answer: The final answer. By default, a JSON object with each tool's result.
        arguments: By tool name, values to send in place of those that are made up.
        cost: What each request costs, in US dollars.
    """

    def __init__(
        self,
        answer: str | None = None,
        *,
        arguments: Mapping[str, Mapping[str, Any]] | None = None,
        cost: float | Decimal = 0,
    ) -> None:
        self._answer = answer
        self._arguments = arguments or {}
        super().__init__(self._next_step, cost=cost)

    def _next_step(self, messages: list[Message], tools: list[dict[str, Any]]) -> Step:
        schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
        for name in self._arguments.keys() - schemas.keys():
            raise ConfigurationError(f"arguments= names '{name}', which is none of the tools")
        names: dict[str, str] = {}
        results: dict[str, str] = {}
        for message in messages:
            if message["role"] == "user" and not message.get("is_correction"):
                results.clear()
            elif message["role"] == "tool":
                results[names[message["tool_call_id"]]] = message["content"]
            names |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls") or ()}
        if results or not schemas:
            return json.dumps(results) if self._answer is None else self._answer
        return [
            ToolRequest(name, {**example_of(Shape.of(s), s), **self._arguments.get(name, {})})
            for name, s in schemas.items()
        ]
