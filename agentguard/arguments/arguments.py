"""Checks and repairs a call's arguments by the tool's type hints."""

import functools
import logging
from collections.abc import Awaitable, Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Annotated, Any

from agentguard._support.parameters import Parameters
from agentguard._support.redaction import printable
from agentguard.arguments.intent import LEFT_OUT, Intent, report
from agentguard.arguments.problems import Problem, missing, unexpected, validation_error
from agentguard.arguments.repair import Repair, Repairs
from agentguard.core.call import ToolCall
from agentguard.core.events import emit
from agentguard.core.layer import Handler
from agentguard.core.origin import is_made_by_model
from agentguard.core.tool import Tool

if TYPE_CHECKING:
    from agentguard.arguments.hints import HintCheck

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_MAX_POSITIONAL = 64
_CONFIG: Any = {"allow_inf_nan": False}
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class ValidateArguments:
    """Built at the first call, when forward references have had time to be defined."""

    def __init__(self, name: str, parameters: Parameters) -> None:
        self._name = name
        self._parameters = parameters
        self._signature: _Signature | None = None

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        tests_by_count: dict[int, Callable[..., bool]] = {}

        def run(call: ToolCall) -> Awaitable[Any]:
            args = call.args
            if call.kwargs:
                signature = self._signature or self._build()
                if args:
                    fits = signature.fits(signature.pack(args, call.kwargs), strict=True)
                else:
                    fits = signature.fits_by_name(call.kwargs, strict=True)
            elif (test := tests_by_count.get(len(args))) is not None:
                fits = test(args, strict=True)
            else:
                test = (self._signature or self._build()).quick_test_by_position(len(args))
                fits = test(args, strict=True)
                if len(args) < _MAX_POSITIONAL:
                    tests_by_count[len(args)] = test
            if not fits:
                self.examine(call)
            return inner(call)

        return run

    def examine(self, call: ToolCall) -> None:
        (self._signature or self._build()).examine(call)

    def _build(self) -> "_Signature":
        self._signature = _Signature(self._name, self._parameters)
        return self._signature


class _Slot:
    """One parameter, and its check."""

    def __init__(self, parameter: Parameter, hint: Any) -> None:
        from pydantic.fields import FieldInfo

        from agentguard.arguments.hints import hint_check

        self.name, self.kind, self.default = parameter.name, parameter.kind, parameter.default
        self.field = self.default if isinstance(self.default, FieldInfo) else None
        self.is_optional = self.default is not Parameter.empty
        if self.field is not None:  # As in `limit: int = Field(10, ge=1)`.
            self.is_optional = not self.field.is_required()
            hint = Annotated[(hint, *self.field.metadata)] if self.field.metadata else hint
        check = hint_check(hint)
        self.is_checked = check is not None
        self.check: HintCheck = check or hint_check(Any)  # type: ignore[assignment]

    def get_default(self) -> Any:
        if self.field is None:
            return self.default
        return self.field.get_default(call_default_factory=True, validated_data={})

    def examine(
        self, name: str, value: Any, problems: list[Problem], repairs: Repairs | None
    ) -> Any:
        """Return the value to use. `repairs` is None unless a model sent it."""
        if self.is_optional and value is self.default and self.field is None:
            return value
        checked, found = self.check.check(name, value, repairs=repairs)
        if found and self.is_optional and Repair().means_omitted(value, self.check.shape):
            if repairs is not None:
                repairs.append(("left_out", (name,)))
            return self.get_default()
        if found and repairs is not None:
            intent, shape = Intent(repairs), self.check.shape
            if self.is_optional:
                meant = intent.member(value, shape, (name,), self.get_default())
            else:
                meant = intent.value(value, shape, (name,))
            if meant is LEFT_OUT:
                return self.get_default()
            checked, found = self.check.check(name, meant, repairs=repairs)
        problems += found
        return checked


class _Signature:
    """A quick test that arguments are valid as they are, and a close look for when they are not."""

    def __init__(self, name: str, parameters: Parameters) -> None:
        from pydantic_core import ArgsKwargs

        hints = {n: hint for n, hint in parameters.hints().items() if n not in parameters.hidden}
        slots = [_Slot(p, hints.get(p.name, Any)) for p in parameters.signature.parameters.values()]
        unchecked = {slot.name for slot in slots if not slot.is_checked}
        if unchecked := unchecked.union(parameters.unresolved()) - {"return"}:
            emit("hint_not_checked", None, logging.WARNING, tool=name, names=sorted(unchecked))
        self._slots = slots
        self._positional = [slot for slot in slots if slot.kind in _POSITIONAL]
        self._named = {slot.name: slot for slot in slots if slot.kind in _NAMED}
        self._known = [name for name in self._named if name not in parameters.hidden]
        self._rest = next((s for s in slots if s.kind is Parameter.VAR_POSITIONAL), None)
        self._extra = next((s for s in slots if s.kind is Parameter.VAR_KEYWORD), None)
        self._is_plain = all(s.check.strict_schema is not None and s.field is None for s in slots)
        self.pack = ArgsKwargs
        self.fits = self._quick_test() if self._is_plain else _never

    def examine(self, call: ToolCall) -> None:
        """Put valid arguments on the call, repaired if need be, or raise `ValidationError`."""
        problems: list[Problem] = []
        repairs: Repairs | None = [] if is_made_by_model(call) else None
        given = self._positional[: len(call.args)]
        args = [
            s.examine(s.name, v, problems, repairs) for s, v in zip(given, call.args, strict=False)
        ]
        for index, value in enumerate(call.args[len(given) :]):
            if self._rest is None:
                problems.append(unexpected(f"#{len(given) + index + 1}", value, self._known))
            else:
                name = f"{self._rest.name}[{index}]"
                args.append(self._rest.examine(name, value, problems, repairs))
        kwargs = {}
        for name, value in call.kwargs.items():
            slot = self._named.get(name) or self._extra
            if slot is None:
                problems.append(unexpected(name, value, self._known))
            elif slot in given:
                problems.append(Problem(name, "one value", "two", "is given twice"))
            else:
                kwargs[name] = slot.examine(printable(name, 60), value, problems, repairs)
        self._fill_in(given, args, kwargs, problems)
        if problems:
            raise validation_error(call.tool_name, problems)
        if repairs:
            report(call.tool_name, call, repairs)
        call.args, call.kwargs = tuple(args), kwargs

    def _fill_in(
        self, given: list[_Slot], args: list[Any], kwargs: dict[str, Any], problems: list[Problem]
    ) -> None:
        for slot in self._slots[len(given) :]:
            if slot in (self._rest, self._extra) or (slot.kind in _NAMED and slot.name in kwargs):
                continue
            if not slot.is_optional:
                problems.append(missing(slot.name, slot.check.shape.description))
            elif slot.kind is Parameter.POSITIONAL_ONLY:
                args.append(slot.get_default())
            elif slot.field is not None:
                kwargs[slot.name] = slot.get_default()

    def _quick_test(self) -> Callable[..., bool]:
        from pydantic_core import core_schema

        def parameter(slot: _Slot) -> Any:
            schema = slot.check.strict_schema
            if slot.is_optional:
                schema = core_schema.with_default_schema(schema, default=None)
            return {"name": slot.name, "schema": schema, "mode": slot.kind.name.lower()}

        return _test(
            core_schema.arguments_schema(
                [parameter(slot) for slot in self._slots if slot not in (self._rest, self._extra)],
                var_args_schema=self._rest.check.strict_schema if self._rest else None,
                var_kwargs_schema=self._extra.check.strict_schema if self._extra else None,
            )
        )

    @functools.cached_property
    def fits_by_name(self) -> Callable[..., bool]:
        """Thrice as fast as the general test, for a call that names everything, as models do."""
        from pydantic_core import core_schema

        if not self._is_plain or len(self._named) < len(self._slots):
            return lambda kwargs, strict: self.fits(self.pack((), kwargs), strict=strict)
        fields = {
            name: core_schema.typed_dict_field(
                slot.check.strict_schema, required=not slot.is_optional
            )
            for name, slot in self._named.items()
        }
        return _test(core_schema.typed_dict_schema(fields, extra_behavior="forbid", config=_CONFIG))

    def quick_test_by_position(self, count: int) -> Callable[..., bool]:
        """Twice as fast as the general test, for a call that passes everything by position."""
        from pydantic_core import core_schema

        given = self._positional[:count]
        left_out = [s for s in self._slots[len(given) :] if s not in (self._rest, self._extra)]
        if not self._is_plain or count > len(given) or not all(s.is_optional for s in left_out):
            return lambda args, strict: self.fits(self.pack(args), strict=strict)
        return _test(core_schema.tuple_schema([slot.check.strict_schema for slot in given]))


def _test(schema: Any) -> Callable[..., bool]:
    from pydantic_core import SchemaValidator

    return SchemaValidator(schema, _CONFIG).isinstance_python


def _never(arguments: Any, strict: bool) -> bool:
    return False
