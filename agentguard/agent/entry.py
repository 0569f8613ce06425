"""One tool in a toolbox: what the model may send it, and how to run it."""

import functools
import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from inspect import Parameter
from typing import Any

from agentguard.agent import schemas
from agentguard.agent.reading import read_named
from agentguard.arguments.hints import hint_check
from agentguard.arguments.names import Naming
from agentguard.arguments.problems import missing, unexpected, validation_error
from agentguard.arguments.shapes import Shape
from agentguard.core.call import ToolCall, new_call
from agentguard.core.origin import called_by_model
from agentguard.core.sync import CarriedStopIteration
from agentguard.errors import AgentGuardError, ApprovalRequired, ConfigurationError
from agentguard.guard import tool_of
from agentguard.layers.permissions import Permissions

MAX_ITEMS = 10_000
"""How many items of a stream are collected."""

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Held(BaseException):
    """Stops a call that has its approval, but not its turn. The approval is then given back."""


class Entry:
    """A guarded function, as a model sees it."""

    def __init__(self, function: Callable[..., Any], description: str | None) -> None:
        tool = tool_of(function)
        assert tool is not None
        options = tool.options
        self.function = function
        self.tool = tool
        self._description = description
        self._schema = options.get("schema")
        # What a partial has bound is the program's choice: a tenant, say, or a key.
        bound = frozenset(_bound_keywords(tool.function))
        self._hidden = tool.parameters.hidden | bound
        signature = inspect.signature(function).parameters.values()
        named = [p for p in signature if p.kind not in _VARIADIC]
        self._shown = {p.name: p for p in named if p.name not in self._hidden}
        self._by_position = [p for p in named if p.kind is Parameter.POSITIONAL_ONLY]
        self._unfilled = [p.name for p in named if p.name in self._hidden and p.default is p.empty]
        is_validated = tool.validation is not None
        self._guard_checks_names = is_validated and self._schema is None and not self._by_position
        self._naming = self._naming_of_parameters()
        approval = options.get("approval")
        self.may_pause = approval is not None and approval.approver is None

    @functools.cached_property
    def definition(self) -> tuple[str, dict[str, Any]]:
        """The tool's description, and the JSON Schema of its arguments."""
        name = self.tool.name
        if self._schema is not None:
            schema = {"type": "object", "properties": {}, **self._schema}
            description = self._description or schema.get("description")
            return description or schemas.read_docstring(name, self.function.__doc__)[0], schema
        description, described = schemas.read_docstring(name, self.function.__doc__)
        parameters = self.tool.parameters
        schema = schemas.schema_of_parameters(
            name, list(self._shown.values()), parameters.hints(), described
        )
        schema["additionalProperties"] = not parameters.has_fixed_names
        return self._description or description, schema

    def bind(self, sent: Any) -> tuple[list[Any], dict[str, Any]]:
        """Return what the model sent as the arguments to call the function with.

        Raises:
            ValidationError: A name is not the model's to send, or the function cannot be called so.
        """
        if self._unfilled:
            raise ConfigurationError(
                f"a Toolbox cannot fill parameter '{self._unfilled[0]}' of '{self.tool.name}'; "
                "bind it with functools.partial, or read current_call().deps instead"
            )
        arguments = read_named(self.tool.name, sent, self._naming)
        # The guard reports wrong names together with wrong values, but knows nothing of hiding.
        may_touch_hidden = self._hidden and not arguments.keys() <= self._shown.keys()
        if may_touch_hidden or not self._guard_checks_names:
            self._check_names(arguments)
        return [arguments.pop(p.name, p.default) for p in self._by_position], arguments

    async def ask_for_approval(self, sent: Any, call_id: str | None) -> ApprovalRequired | None:
        """Return the request for approval that this call would raise. The tool does not run."""

        async def hold(call: ToolCall) -> None:
            raise _Held

        receiver = (self.function.__self__,) if inspect.ismethod(self.function) else ()
        try:
            args, kwargs = self.bind(sent)
            with called_by_model(call_id):
                call = new_call(self.tool, (*receiver, *args), kwargs)
                if self.tool.validation:
                    self.tool.validation.examine(call)
                handler = self.tool.options["approval"].wrap(hold, self.tool)
                if self.tool.options.get("allow"):
                    handler = Permissions(self.tool).wrap(handler, self.tool)
                if call.session is None or call.session.allows(self.tool):
                    await handler(call)
        except ApprovalRequired as request:
            return request
        except (_Held, AgentGuardError, ConfigurationError):
            pass  # In its turn, the call meets the same error.
        return None

    async def run(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """Return the result, and whether it is the start of a stream that had more."""
        try:
            value = self.function(*args, **kwargs)
        except StopIteration as stop:
            raise CarriedStopIteration(stop) from None
        if self.tool.is_async and not self.tool.is_stream:
            value = await value
        if hasattr(value, "__anext__") and self.tool.is_async:
            items = await _collect_async(value)
        elif hasattr(value, "__next__"):
            items = _collect(value)
        else:
            return value, False
        return items[:MAX_ITEMS], len(items) > MAX_ITEMS

    def _naming_of_parameters(self) -> Naming:
        parameters = self.tool.parameters
        if self._schema is not None:
            return Naming.of_schema(
                self.tool.name, self._schema, self._shown, parameters.has_fixed_names, self._hidden
            )

        def shape_of(name: str) -> Shape:
            check = hint_check(parameters.hints().get(name, Any))
            return check.shape if check else Shape.of({})

        required = [name for name, p in self._shown.items() if schemas.is_required(p)]
        is_closed = parameters.has_fixed_names
        return Naming(self.tool.name, self._shown, required, is_closed, shape_of, self._hidden)

    def _check_names(self, arguments: dict[str, Any]) -> None:
        is_closed = self.tool.parameters.has_fixed_names
        problems = [
            unexpected(name, value, self._shown)
            for name, value in arguments.items()
            if name in self._hidden or (is_closed and name not in self._shown)
        ]
        left_to_the_schema = self._schema.get("required", ()) if self._schema else ()
        problems += [
            missing(name, "a value")
            for name, parameter in self._shown.items()
            if name not in arguments
            and schemas.is_required(parameter)
            and (self._by_position or name not in left_to_the_schema)
        ]
        if problems:
            raise validation_error(self.tool.name, problems)


def _bound_keywords(function: Any) -> Iterator[str]:
    while isinstance(function, functools.partial):
        yield from function.keywords
        function = function.func


def _collect(stream: Iterator[Any]) -> list[Any]:
    try:
        return list(itertools.islice(stream, MAX_ITEMS + 1))
    finally:
        if inspect.isgenerator(stream):
            stream.close()


async def _collect_async(stream: AsyncIterator[Any]) -> list[Any]:
    items = []
    try:
        async for item in stream:
            items.append(item)
            if len(items) > MAX_ITEMS:
                break
    finally:
        if inspect.isasyncgen(stream):
            await stream.aclose()
    return items
