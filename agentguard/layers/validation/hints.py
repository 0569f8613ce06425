"""Checks values against one type hint. Imported on first use, because it loads pydantic."""

import contextlib
import functools
import operator
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema

from agentguard.layers.validation.problems import (
    MISSING,
    UNEXPECTED,
    Fault,
    Problem,
    problems_of,
)
from agentguard.layers.validation.repair import Repair
from agentguard.layers.validation.shapes import ALLOWS_NAN, PYTHON_NAME, Shape

CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)

# Schemas that check a value and never change it: whatever passes them strictly is fine as it is.
_ONLY_CHECKING = frozenset(
    {"any", "bool", "bytes", "float", "int", "none", "str", "enum", "literal", "uuid"}
    | {"date", "datetime", "time", "timedelta", "callable", "is-instance", "is-subclass"}
    | {"dict", "frozenset", "generator", "list", "set", "tuple", "typed-dict", "typed-dict-field"}
    | {"nullable", "union"}
)
_CHANGING_OPTIONS = ("strip_whitespace", "to_lower", "to_upper", "validation_alias")
_WRONG_TYPE = ("_type", "_parsing", "_from_float", "is_instance_of", "_required", "literal_error")
_OWN_WORDS = {
    "missing": MISSING,
    "extra_forbidden": UNEXPECTED,
    "unexpected_keyword_argument": UNEXPECTED,
    "enum": "",
    "finite_number": "must be a finite number",
    "recursion_loop": "is circular, or nested too deeply",
}
_NAMED_AFTER_THE_HINT = frozenset(
    {"bytes", "date", "datetime", "decimal", "time", "timedelta", "uuid"}
)


class HintCheck:
    """A type hint, ready to check values."""

    def __init__(self, hint: Any) -> None:
        # In a tuple, because pydantic takes no config for a hint that is itself a model.
        wrapped: Any = types.GenericAlias(tuple, (digestible(hint),))
        self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(wrapped, config=CONFIG)
        schema: Any = self._adapter.core_schema
        self.strict_schema: Any = None
        """A strict core schema, if whatever passes it needs no further look."""
        self._only_checks = all(map(_only_checks, _nodes(schema)))
        if self._only_checks and not any(map(_has_blind_spot, _nodes(schema))):
            self.strict_schema = schema["items_schema"][0]

    @functools.cached_property
    def shape(self) -> Shape:
        try:
            schema = self._adapter.json_schema(schema_generator=_ShapeGenerator)
        except Exception:  # A type's own schema hook may fail. It is still validated, not repaired.
            return Shape.of({})
        return Shape.of(schema).item(0)

    def check(self, name: str, value: Any, *, mend: bool = True) -> tuple[Any, list[Problem]]:
        """Return the value to use, which is the same object if it was valid, and the problems."""
        validated, faults = self._validate(value, strict=True)
        if not faults and self.strict_schema is not None:
            return value, []
        repair = Repair(mend=mend and bool(faults), refuse_text=not mend and bool(faults))
        mended = repair.value(value, self.shape)
        if faults:
            validated, faults = self._validate(mended, strict=None)
        elif self._only_checks or _is_unchanged(value, validated):
            validated = value
        if faults or repair.faults:
            return value, problems_of(name, mended, self.shape, [*repair.faults, *faults])
        return validated, []

    def _validate(self, value: Any, strict: bool | None) -> tuple[Any, list[Fault]]:
        try:
            return self._adapter.validator.validate_python((value,), strict=strict)[0], []
        except pydantic.ValidationError as error:
            if strict:
                return None, [Fault(())]
            found = error.errors(include_url=False, include_input=False)
        return None, [Fault(item["loc"][1:], _rule(item)) for item in found]


def hint_check(hint: Any) -> HintCheck | None:
    """Return a check for the hint, or None if pydantic cannot make one."""
    try:
        # Classes only: `int | str` and `str | int` are equal as keys, but not as checks.
        return _check_for_class(hint) if isinstance(hint, type) else HintCheck(hint)
    except Exception:
        return None


_check_for_class = functools.lru_cache(maxsize=512)(HintCheck)


def _rule(error: Any) -> str:
    kind, context = error["type"], error.get("ctx", {})
    if kind in _OWN_WORDS:
        return _OWN_WORDS[kind]
    if kind.endswith(_WRONG_TYPE):
        return ""
    if kind == "union_tag_invalid":  # Pydantic's own message quotes the value.
        return f"must have {context['discriminator']} set to one of {context['expected_tags']}"
    if "error" in context:
        return f"is not valid: {context['error']}"
    subject, should, rule = error["msg"].partition(" should ")
    return f"should {rule}" if should else f"is not valid: {subject}"


def _is_unchanged(value: Any, validated: Any) -> bool:
    if validated is value:
        return True
    with contextlib.suppress(Exception):  # Arrays, for one, do not answer `==` with a bool.
        return isinstance(value, type(validated)) and bool(validated == value)
    return False


def _only_checks(node: dict[str, Any]) -> bool:
    return node["type"] in _ONLY_CHECKING and not any(map(node.get, _CHANGING_OPTIONS))


def _has_blind_spot(node: dict[str, Any]) -> bool:
    """Pydantic takes True for Literal[1], and a TypedDict may bring a config that allows NaN."""
    if node["type"] == "literal":
        return not all(isinstance(item, str) for item in node["expected"])
    return node["type"] == "typed-dict" and any(inner["type"] == "float" for inner in _nodes(node))


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        is_node = isinstance(schema.get("type"), str)
        if is_node:
            yield schema
        for key, part in schema.items():
            if not (is_node and key in ("metadata", "serialization", "expected", "members")):
                yield from _nodes(part)
    elif isinstance(schema, list | tuple):
        for part in schema:
            yield from _nodes(part)


def digestible(hint: Any, around: tuple[Any, ...] = ()) -> Any:
    """Rewrite the hints that are common in tools, but that pydantic turns down."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    cls = origin or hint
    if getattr(cls, "_is_protocol", False) and not getattr(cls, "_is_runtime_protocol", False):
        return Any
    if sys.version_info < (3, 12) and typing.is_typeddict(hint):
        if hint in around:
            return dict
        fields = {
            name: (typing.Required if name in hint.__required_keys__ else typing.NotRequired)[
                digestible(field, (*around, hint))
            ]
            for name, field in typing.get_type_hints(hint, include_extras=True).items()
        }
        return typing.cast(Any, typing_extensions.TypedDict)(hint.__name__, fields)
    rewritten = tuple(digestible(argument, around) for argument in arguments)
    if all(map(operator.is_, rewritten, arguments)):
        return hint
    if origin is types.UnionType:
        origin = typing.Union
    return origin[rewritten if len(rewritten) > 1 else rewritten[0]]


class _ShapeGenerator(GenerateJsonSchema):
    """Adds what `Shape` needs to know about Python's types to their JSON Schema."""

    ignored_warning_kinds = GenerateJsonSchema.ignored_warning_kinds | {"non-serializable-default"}

    def generate_inner(self, schema: Any) -> dict[str, Any]:
        generated = super().generate_inner(schema)
        kind = schema["type"]
        if kind in _NAMED_AFTER_THE_HINT:
            generated = {**generated, PYTHON_NAME: kind}
            if "anyOf" in generated:  # A decimal's text is already exact, and needs no repair.
                generated["anyOf"] = [{"type": "number"}, {"type": "string"}]
        if kind in ("float", "decimal") and schema.get("allow_inf_nan"):
            generated = {**generated, ALLOWS_NAN: True}
        return generated

    def model_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().model_schema(schema)
        if schema["cls"].model_config.get("allow_inf_nan"):
            for field in generated.get("properties", {}).values():
                field[ALLOWS_NAN] = True
        return {**generated, PYTHON_NAME: schema["cls"].__name__}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        name = getattr(schema.get("cls"), "__name__", None)
        if name is None and schema["type"] != "callable":
            return {}
        return {PYTHON_NAME: name or "a function"}
