"""Models for `run_agent` that need no network."""

import copy
from collections.abc import Callable
from decimal import Decimal
from typing import Any, TypeAlias

from agentguard._support.kinds import kind_of
from agentguard._support.locking import LOCK
from agentguard.agent import Message, ModelReply, ToolRequest
from agentguard.core import settings
from agentguard.errors import ConfigurationError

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
