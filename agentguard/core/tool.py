"""What is known about a guarded tool."""

import functools
import typing
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from agentguard._support.consumables import is_plain_data
from agentguard._support.ids import unique_id
from agentguard._support.kinds import Kind, kind_of
from agentguard._support.parameters import Parameters
from agentguard.failures import Ignore

if TYPE_CHECKING:
    from agentguard.core.pricing import Price


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False, repr=False)
class Tool:
    """The facts about a guarded function, fixed when it is decorated.

    Attributes:
        name: The tool's name.
        id: Tells apart tools of one name. It is kept when a policy is applied to a guarded tool.
        function: The function as the user wrote it.
        kind: Which of the four kinds of function it is.
        is_async: Whether it is a coroutine function or an async generator.
        is_stream: Whether it is a generator or an async generator.
        parameters: Its signature and hints.
        price: What an attempt costs.
        idempotent: Whether it is safe to repeat.
        read_only: Whether it has no side effects.
        polled: Whether repeating it is no loop.
        ignore: Its errors that are answers, not failures.
        observing: Whether the guard is in `mode="observe"`.
        options: The keywords in force: its own, over its policy's.
        inherited: Those of them that come from a policy.
        validation: The layer that checks and repairs its arguments, if it has one.
        result_checks: The layers that judge its results, outermost first.
    """

    name: str
    id: str
    function: Callable[..., Any]
    kind: Kind
    is_async: bool
    is_stream: bool
    parameters: Parameters
    price: "Price"
    idempotent: bool
    read_only: bool
    polled: bool
    ignore: tuple[Ignore, ...]
    observing: bool
    options: Mapping[str, Any]
    inherited: Mapping[str, Any]
    validation: Any = None
    result_checks: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        price: "Price",
        own: Mapping[str, Any],
        policy: Mapping[str, Any] = MappingProxyType({}),
        *,
        id: str | None = None,
        parameters: Parameters | None = None,
    ) -> Self:
        """Gather the facts from the function and its checked keywords."""
        options, kind = {**policy, **own}, kind_of(function)
        parameters = parameters or Parameters(function)
        if options.get("injected"):
            parameters = parameters.with_injected(options["injected"])
        read_only = options.get("read_only", False)
        return cls(
            name=options.get("name") or namesake_of(function).__name__,
            id=id or unique_id(),
            function=function,
            kind=kind,
            is_async=kind.is_async,
            is_stream=kind.is_stream,
            parameters=parameters,
            price=price,
            idempotent=read_only or options.get("idempotent", False),
            read_only=read_only,
            polled=options.get("polled", False),
            ignore=options.get("ignore") or (),
            observing=options.get("mode") == "observe",
            options=MappingProxyType(options),
            inherited=MappingProxyType({k: v for k, v in policy.items() if k not in own}),
        )

    @property
    def time_limit(self) -> float:
        """The longest that an attempt can run, in seconds, or 0 if nothing limits it."""
        return min(filter(None, map(self.options.get, ("timeout", "deadline"))), default=0.0)

    @property
    def may_take_streams(self) -> bool:
        """Whether an argument could be or hold a file or an iterator, as far as hints show."""
        parameters = self.parameters
        if self.validation is None or self.options.get("schema") is not None:
            return True
        hints, names = parameters.hints(), set(parameters.signature.parameters)
        names -= parameters.injected() | {parameters.receiver}
        return not all(name in hints and is_plain_data(hints[name]) for name in names)

    def inherits(self, layer: object) -> bool:
        """Whether the layer comes from a policy, and so was not chosen for this tool alone."""
        return any(
            layer is value or (isinstance(value, tuple) and layer in value)
            for value in self.inherited.values()
        )

    def result_hint(self) -> Any:
        """Return the type of the result, or of a stream's items; `Any` if there is no hint."""
        hint = self.parameters.hints().get("return", Any)
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if self.is_stream:
            return arguments[0] if arguments else Any
        if self.is_async and origin in (Awaitable, Coroutine):
            return arguments[-1] if arguments else Any
        return hint

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"


def namesake_of(function: Any) -> Any:
    """Return the function or class that a tool takes its name and docstring from."""
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return function if hasattr(function, "__name__") else type(function)
