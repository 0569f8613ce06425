"""Finds the parameter that a name in `allow=` refers to, and puts a judged value back there."""

import dataclasses
import typing
from collections.abc import Iterator
from inspect import Parameter
from typing import Any

from agentguard import kit
from agentguard.errors import ConfigurationError
from agentguard.kit import NO_VALUE, Tool, ToolCall

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Place:
    """A parameter, and a path into it.

    Attributes:
        is_declared: Whether its hints show that the path exists, at least in some of its values.

    Raises:
        ConfigurationError: The tool has no such parameter, or its hints no such field.
    """

    def __init__(self, text: str, tool: Tool) -> None:
        declared = dict(tool.parameters.signature.parameters)
        others = [declared.pop(n) for n, p in tuple(declared.items()) if p.kind is p.VAR_KEYWORD]
        schema = (tool.options.get("schema") or {}).get("properties")
        self.text, known = text, [*declared, *(schema or ())]
        self.name, *path = [text] if text in known else text.split(".")
        self.path = tuple(path)
        takes_any_name = others and schema is None and self.name != others[0].name
        if self.name not in known and not takes_any_name:
            raise self.unknown(tool, self.name, known)
        parameter = declared.get(self.name)
        self._is_the_rest = parameter is not None and parameter.kind is parameter.VAR_POSITIONAL
        is_positional = self._is_the_rest or (parameter and parameter.kind in _BY_POSITION)
        self._position = list(declared).index(self.name) if is_positional else None
        self._default = _default_of(parameter)
        self.is_declared = self._check_path(tool)

    def is_default(self, value: Any) -> bool:
        default = self._default
        return value is default or (type(value) is type(default) and (value == default) is True)

    def put(self, call: ToolCall, value: Any) -> None:
        args, at = call.args, self._position
        if at is None or at >= len(args):
            call.kwargs = call.kwargs | {self.name: value}
        else:
            call.args = args[:at] + (value if self._is_the_rest else (value, *args[at + 1 :]))

    def unknown(self, tool: Tool, name: str, known: list[str]) -> ConfigurationError:
        return ConfigurationError(
            f"allow= of '{tool.name}' names '{self.text}', but there is no '{name}'; "
            f"the names there are: {', '.join(known) or 'none'}"
        )

    def _check_path(self, tool: Tool) -> bool:
        hints = [tool.parameters.hints().get(self.name, Any)]
        for step in self.path:
            records = [_fields_of(cls) for hint in hints for cls in _classes_in(hint)]
            hints = [fields[step] for fields in records if fields and step in fields]
            if not hints:
                if None in records:
                    return False
                raise self.unknown(tool, step, [name for each in records for name in each or ()])
        return True


def _default_of(parameter: Parameter | None) -> Any:
    if parameter is None or parameter.default is parameter.empty:
        return NO_VALUE
    is_field = type(parameter.default).__name__ == "FieldInfo"  # As in `to: str = Field("a")`.
    return parameter.default.default if is_field else parameter.default


def _classes_in(hint: Any) -> Iterator[Any]:
    """Yield what a value, or each item of it, may be."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is None or hasattr(origin, "keys") or _fields_of(origin) or not arguments:
        if hint not in (type(None), ...):
            yield origin or hint
    else:
        for argument in arguments[:1] if origin is typing.Annotated else arguments:
            yield from _classes_in(argument)


def _fields_of(cls: Any) -> dict[str, Any] | None:
    """Return the hints of all that its instances can hold, or None if that is open."""
    if cls in kit.SCALARS:
        return {}
    if isinstance(fields := getattr(cls, "model_fields", None), dict):
        is_open = cls.model_config.get("extra") == "allow"
        return None if is_open else {name: field.annotation for name, field in fields.items()}
    if not (dataclasses.is_dataclass(cls) or hasattr(cls, "__required_keys__")):
        return None
    try:
        return typing.get_type_hints(cls)
    except NameError:
        return dict.fromkeys(
            (n for c in cls.__mro__ for n in getattr(c, "__annotations__", ())), Any
        )
