"""Collects guarded calls, for a test to assert on."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from agentguard._support.values import NO_VALUE
from agentguard.core.call import ToolCall
from agentguard.core.events import Event
from agentguard.core.layer import Handler
from agentguard.core.runtime import RUNTIME
from agentguard.core.session import Session
from agentguard.core.sync import original
from agentguard.core.usage import to_dollars
from agentguard.observability.endings import IMPLIED_EVENTS, attempts_of, cost_of, ending_of
from agentguard.observability.payloads import result_of
from agentguard.testing.swapping import find_tool


@dataclass(eq=False)
class CapturedCall:
    """One call of a guarded tool.

    Attributes:
        tool_name: The tool's name.
        arguments: By name, as repaired and with defaults, without `self` and injected context.
        outcome: `"succeeded"`, `"failed"`, `"declined"`, `"refused"`, `"interrupted"`, or None
            while it runs.
        code: The error's code or type; or `"fallback"` or `"reused"` for an answer from elsewhere.
        result: What it returned, or the last item of a stream that ran to its end.
        error: What it raised.
        events: What the guards did on the way, such as `retrying`.
    """

    tool_name: str
    arguments: dict[str, Any]
    _call: ToolCall = field(repr=False)
    outcome: str | None = None
    code: str | None = None
    result: Any = None
    error: BaseException | None = None
    events: list[Event] = field(default_factory=list, repr=False)

    @property
    def attempts(self) -> int:
        """How often the tool's body began: 0 for a refusal or a cache hit."""
        return attempts_of(self._call)

    @property
    def cost(self) -> float:
        """What it has been charged, in dollars."""
        return to_dollars(cost_of(self._call))

    @property
    def session(self) -> Session | None:
        return self._call.session


class CapturedCalls(list[CapturedCall]):
    """Calls in the order in which they began."""

    @property
    def names(self) -> list[str]:
        return [call.tool_name for call in self]

    @property
    def ran(self) -> "CapturedCalls":
        """Those in which the tool's body ran."""
        return CapturedCalls(call for call in self if call.attempts)

    def of(self, tool: Callable[..., Any] | str) -> "CapturedCalls":
        """Return those of one tool, given as the guarded function or by name."""
        name = tool if isinstance(tool, str) else find_tool(tool).name
        return CapturedCalls(call for call in self if call.tool_name == name)


@contextlib.contextmanager
def capture_calls() -> Iterator[CapturedCalls]:
    """Give a list that fills with the guarded calls made during the block, in any thread."""
    calls = CapturedCalls()
    by_call: dict[ToolCall | None, CapturedCall] = {}

    async def watch(call: ToolCall, proceed: Handler) -> Any:
        captured = by_call[call] = CapturedCall(call.tool_name, _arguments(call), call)
        calls.append(captured)
        try:
            value = await proceed(call)
        except BaseException as error:
            captured.error = original(error)
            raise
        else:
            result = result_of(call, value)
            captured.result = None if result is NO_VALUE else result
            return value
        finally:
            outcome, code = ending_of(call, captured.error)
            captured.outcome, captured.code = outcome, code or None
            captured.arguments = _arguments(call)

    def hear(event: Event) -> None:
        if event.name not in IMPLIED_EVENTS and (captured := by_call.get(event.call)):
            captured.events.append(event)

    RUNTIME.attach(listener=hear, watcher=watch)
    try:
        yield calls
    finally:
        RUNTIME.detach(listener=hear, watcher=watch)


def _arguments(call: ToolCall) -> dict[str, Any]:
    try:
        return call.inputs
    except TypeError:  # They do not fit the signature.
        return dict(call.kwargs)
