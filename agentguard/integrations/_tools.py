"""What every adapter does with a tool: guard it once, check its arguments, and call it."""

import contextlib
import json
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from cachetools import Cache, LRUCache, TTLCache

from agentguard import (
    ApprovalDeniedError,
    ApprovalRequired,
    BudgetExceededError,
    ConfigurationError,
    Policy,
    argument_checker,
    called_by_model,
    current_session,
    ensure_guarded,
    session,
    signal_in,
    tool_of,
)
from agentguard.integrations._bridge import awaited

Overrides = Mapping[str, Policy]
_Kept = TypeVar("_Kept")
_Tool = TypeVar("_Tool")

# Bounded, because some programs make new tools for every run.
_REMEMBERED_TOOLS = 10_000
_REMEMBERED_RUNS = 10_000
_RUN_IDLE = 600


class ToolGuards:
    """A policy with its overrides, and the tools that it has been applied to."""

    def __init__(self, policy: Policy | None, overrides: Overrides | None) -> None:
        self._policy = Policy(policy=policy)
        self._overrides: dict[str, Policy] = {}
        for name, own in (overrides or {}).items():
            if not isinstance(own, Policy):
                raise ConfigurationError(
                    f"overrides[{name!r}] must be a Policy(...), not a {type(own).__name__}"
                )
            self._overrides[name] = self._policy.replace(**own.options)
        self._lock = threading.RLock()
        self._tools: Cache[Hashable, Any] = LRUCache(_REMEMBERED_TOOLS)
        self._checkers: Cache[Hashable, Any] = LRUCache(_REMEMBERED_TOOLS)
        self._definitions: Cache[Hashable, Any] = LRUCache(_REMEMBERED_TOOLS)
        self._runs: Cache[Hashable, Any] = TTLCache(_REMEMBERED_RUNS, _RUN_IDLE)

    def once(self, name: str, source: object, make: Callable[[], _Kept]) -> _Kept:
        """Return what `make` first gave for this tool. Its layers' state lives there."""
        parts = getattr(source, "__self__", None), getattr(source, "__func__", source)
        return self._keep(self._tools, (name, *map(id, parts)), source, make)

    def definition(self, tool: _Tool, describe: Callable[[_Tool], _Kept]) -> _Kept:
        """Return what `describe` first gave. Kept apart, so that it pushes out no tool's state."""
        return self._keep(self._definitions, id(tool), tool, lambda: describe(tool))

    def guard(
        self,
        name: str,
        function: Callable[..., Any],
        injected: Iterable[str] = (),
        twin_of: Callable[..., Any] | None = None,
    ) -> Callable[..., Any]:
        """Return the function under the tool's policy. The settings of its own guard win."""
        policy = self.policy_of(name)
        # One that has its own guard keeps its name, by which a shared store knows it.
        if tool_of(function) is None:
            # The framework has validated by the tool's schema, which its hints need not match.
            policy = Policy(validate_input=False, name=name).replace(**policy.options)
        return ensure_guarded(function, twin_of=twin_of, policy=policy, injected=tuple(injected))

    def repair(
        self, name: str, schema: Mapping[str, Any], arguments: Any, *, drops_unknown: bool = False
    ) -> Any:
        """Return the model's arguments as the schema wants them, or raise `ValidationError`.

        `drops_unknown` says that the framework ignores a name that the schema does not list, so
        that a misspelt argument would give way to its default.
        """
        if self.policy_of(name).validate_input is False:
            return arguments
        if drops_unknown:
            schema = {"additionalProperties": False, **schema}
        key = name, json.dumps(schema, default=repr)
        return self._keep(self._checkers, key, None, lambda: argument_checker(name, schema))(
            arguments
        )

    def check_overrides(self, names: Collection[str], *, are_all: bool) -> None:
        """A misspelt name would leave a tool without its approval or limits."""
        if unknown := self._overrides.keys() - names:
            problem = (
                f"overrides= names {min(unknown)!r}, which is none of the tools that can be "
                f"guarded: {', '.join(sorted(names)) or 'there are none'}"
            )
            if are_all:
                raise ConfigurationError(problem)
            warnings.warn(problem, stacklevel=2)

    def scope(self, run: Hashable | None, anchor: object = None) -> Any:
        """Return a context that gives a run outside any session a history to find loops in.

        `anchor` is kept alive, for a `run` that is its `id`.
        """
        if run is None or current_session() is not None:
            return contextlib.nullcontext()
        return self._keep(self._runs, run, anchor, lambda: session(transparent=True))

    def policy_of(self, name: str) -> Policy:
        return self._overrides.get(name, self._policy)

    def _keep(
        self, cache: Cache[Hashable, Any], key: Hashable, anchor: object, make: Callable[[], _Kept]
    ) -> _Kept:
        with self._lock:
            entry: tuple[_Kept, object] = cache.get(key) or (make(), anchor)
            cache[key] = entry
        return entry[0]


async def call_tool(
    guarded: Callable[..., Any],
    invoke: Callable[[], Any],
    call_id: str | None,
    cautions: list[str],
    decide: Callable[[ApprovalRequired], Any] | None = None,
) -> Any:
    """Make a model's call, which `invoke` passes on to `guarded`.

    `decide` answers a request for approval with True or False, or with None to leave it open. It
    may raise the framework's pause. The framework then reruns the call, so nothing is kept here.
    `cautions` gets the lines that the model should read with the result, or with the error.
    """
    with called_by_model(call_id) as left, contextlib.ExitStack() as ending:
        ending.callback(cautions.extend, left)
        try:
            return await awaited(invoke())
        except ApprovalRequired as error:
            if decide is None or not is_asked_by(guarded, error):
                raise
            request = error
        answer = await awaited(decide(request))
        if answer is None:
            raise request
        if answer is not True:
            raise denial_of(request)
        with session(approved=[request.approval_id]):
            return await awaited(invoke())


def takes_fixed_names(guarded: Callable[..., Any]) -> bool:
    tool = tool_of(guarded)
    return tool is not None and tool.parameters.has_fixed_names


def is_asked_by(guarded: Callable[..., Any], request: ApprovalRequired) -> bool:
    """False if a tool inside this one asks: resuming would repeat what this one has done."""
    tool = tool_of(guarded)
    return tool is not None and request.tool_name == tool.name


def concerns_about(request: ApprovalRequired) -> str:
    """Return the rules that the call breaks, as sentences for the person who is asked."""
    return "".join(
        f" Its '{each.parameter}' is {json.dumps(each.value, default=str)}, which {each.reason}."
        for each in request.breaches
    )


def denial_of(request: ApprovalRequired) -> ApprovalDeniedError:
    return ApprovalDeniedError(
        f"approval of '{request.tool_name}' was denied",
        tool_name=request.tool_name,
        approval_id=request.approval_id,
        arguments=request.arguments,
    )


def for_the_program(error: BaseException) -> BaseException | None:
    """Return what must leave the tool as an exception, or None if the model should be told."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(for_the_program, error.exceptions)), None)
    if isinstance(error, BudgetExceededError):
        return error if error.ends_the_run else None
    return None if isinstance(error, ApprovalRequired) else signal_in(error)


def raise_if_for_the_program(error: BaseException) -> None:
    if (signal := for_the_program(error)) is not None:
        raise signal
