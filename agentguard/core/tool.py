"""What is known about a guarded tool."""

import collections
import functools
import typing
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from agentguard._support.ids import unique_id
from agentguard._support.kinds import kind_of
from agentguard._support.parameters import Parameters

if TYPE_CHECKING:
    from agentguard.core.call import ToolCall
    from agentguard.core.events import Listener
    from agentguard.core.layer import Handler, ResultCheck
    from agentguard.core.pricing import Price


@dataclass(slots=True)
class Tally:
    """Running totals for all tools of one name, in this process."""

    calls: int = 0
    failures: int = 0
    retries: int = 0
    cost: int = 0
    """In trillionths of a dollar."""
    refusals: collections.Counter[str] = field(default_factory=collections.Counter)


TALLIES: collections.defaultdict[str, Tally] = collections.defaultdict(Tally)

TOOLS: "weakref.WeakSet[Tool]" = weakref.WeakSet()
"""Every guarded tool that is alive."""

ON_BUILD: list[Callable[["Tool"], None]] = []
"""Called with each tool as it is guarded."""


class Tool:
    """The facts about a guarded function, as a layer's `wrap` receives them.

    Attributes:
        name: The tool's name.
        function: The function as the user wrote it.
        is_async: Whether it is a coroutine function or an async generator.
        is_stream: Whether it is a generator or an async generator.
        idempotent: Whether it is safe to repeat.
        polled: Whether repeating it is no loop.
        ignore: Its exceptions that are answers, not failures.
        observing: Whether the guard is in `mode="observe"`.
    """

    own: Mapping[str, Any]
    """The checked keywords that it was guarded with."""
    inherited: Mapping[str, Any]
    """Its policy's."""
    price: "Price"
    chain: "Handler"
    """The layers for a call that has no session and no listener."""
    full_chain: "Handler"
    after_error: "Callable[[ToolCall, Exception], Awaitable[Awaitable[Any] | None]] | None" = None
    """Set if `chain` leaves out its retry layer, which then joins in only at the first error."""

    def __init__(
        self, function: Callable[..., Any], name: str | None = None, like: "Tool | None" = None
    ) -> None:
        self.function = function
        self.body = function
        """What an attempt calls: `function`, unless a test has swapped it."""
        self.kind = kind_of(function)
        self.is_async = self.kind.is_async
        self.is_stream = self.kind.is_stream
        self.parameters: Parameters = like.parameters if like else Parameters(function)
        named: Any = function
        while isinstance(named, functools.partial) and not hasattr(named, "__name__"):
            named = named.func
        self.named = named if hasattr(named, "__name__") else type(named)
        """The function or class that the tool takes its name and docstring from."""
        self.name: str = name or self.named.__name__
        self.id: str = like.id if like else unique_id()
        """Tells apart tools of one name. It is kept when a policy is applied to a guarded tool."""
        self.idempotent = False
        self.polled = False
        self.exposure = 0
        self.observing = False
        self.at_most_once = False
        self.has_fallback = False
        self.has_approval = False
        self.attempt_limit = 0.0
        """The longest that an attempt can run, in seconds, or 0 if nothing limits it."""
        self.policy_layers: tuple[object, ...] = ()
        """Its layers that come from a policy, and so were not chosen for this tool alone."""
        self.ignore: tuple[type[Exception], ...] = ()
        self.listeners: tuple[Listener, ...] = ()
        self.result_checks: tuple[ResultCheck, ...] = ()
        self.check_arguments: Callable[[ToolCall], None] = lambda call: None
        """Validates and repairs a call's arguments, as its first layer would."""
        self.recall: Callable[[tuple[Any, ...], dict[str, Any]], Any] | None = None
        """Returns a cached result, or `NO_VALUE`. Set if a hit would leave the layers no work."""
        self.tally = TALLIES[self.name]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords in force: its own, over its policy's."""
        return {**self.inherited, **self.own}

    def result_hint(self) -> Any:
        """Return the type of the result, or of a stream's items; `Any` if there is no hint."""
        hint = self.parameters.hints().get("return", Any)
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if self.is_stream:
            return arguments[0] if arguments else Any
        if self.is_async and origin in (Awaitable, Coroutine):
            return arguments[-1] if arguments else Any
        return hint

    @property
    def origin(self) -> str:
        """Where the function is defined. A function that is defined again has the same origin."""
        return f"{getattr(self.named, '__module__', '')}.{self.named.__qualname__}"

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"
