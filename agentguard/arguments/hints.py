"""Checks values against one type hint. Imported on first use, because it loads pydantic."""

import contextlib
import functools
import types
import typing
from collections import abc
from collections.abc import Iterator
from typing import Any

import pydantic
from pydantic_core import SchemaValidator

from agentguard.arguments.problems import (
    MISSING,
    UNEXPECTED,
    Fault,
    Problem,
    problems_of,
)
from agentguard.arguments.repair import Repair, Repairs
from agentguard.arguments.rewrites import NOT_SCHEMAS, digestible, with_eager_iterables
from agentguard.arguments.shape_generator import ShapeGenerator
from agentguard.arguments.shapes import Shape

CONFIG = pydantic.ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)

# Schemas that check a value and never change it: whatever passes them strictly is fine as it is.
_ONLY_CHECKING = frozenset(
    {"any", "bool", "bytes", "float", "int", "none", "str", "enum", "literal", "uuid"}
    | {"date", "datetime", "time", "timedelta", "callable", "is-instance", "is-subclass"}
    | {"dict", "frozenset", "list", "set", "tuple", "typed-dict", "typed-dict-field"}
    | {"nullable", "union", "definitions", "definition-ref"}
)
_UNIONS = (typing.Union, types.UnionType)
_ABSTRACT_CONTAINERS = (
    abc.Mapping,
    abc.MutableMapping,
    abc.Sequence,
    abc.MutableSequence,
    abc.Set,
    abc.MutableSet,
)
_CHANGING_OPTIONS = ("strip_whitespace", "to_lower", "to_upper", "validation_alias")
_WRONG_TYPE = ("_type", "_parsing", "_from_float", "is_instance_of", "_required", "literal_error")
_WRONG_AS_SENT = [Fault(())]
_OWN_WORDS = {
    "missing": MISSING,
    "extra_forbidden": UNEXPECTED,
    "unexpected_keyword_argument": UNEXPECTED,
    "enum": "",
    # Pydantic's own words for these quote the value.
    "zoneinfo_str": "is not a known time zone",
    "byte_size_unit": "has an unknown unit",
    "import_error": "cannot be imported",
    "finite_number": "must be a finite number",
    "recursion_loop": "is circular, or nested too deeply",
}


class HintCheck:
    """A type hint, ready to check values."""

    def __init__(self, hint: Any) -> None:
        # In a tuple, because pydantic takes no config for a hint that is itself a model.
        wrapped: Any = types.GenericAlias(tuple, (digestible(hint),))
        self._adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(wrapped, config=CONFIG)
        schema: Any = self._adapter.core_schema
        self._validator: Any = self._adapter.validator
        if any(node["type"] == "generator" for node in _nodes(schema)):
            schema = with_eager_iterables(schema)
            self._validator = SchemaValidator(schema, {"allow_inf_nan": False})
        alternatives = typing.get_args(hint) if typing.get_origin(hint) in _UNIONS else (hint,)
        classes = (typing.get_origin(alternative) or alternative for alternative in alternatives)
        self._abstract = tuple(cls for cls in classes if cls in _ABSTRACT_CONTAINERS)
        self.strict_schema: Any = None
        """A strict core schema, if whatever passes it needs no further look."""
        self._only_checks = all(map(_only_checks, _nodes(schema)))
        has_typed_dict = any(node["type"] == "typed-dict" for node in _nodes(schema))
        self._keeps_extra_keys = self._only_checks and has_typed_dict
        is_simple = self._only_checks and schema["type"] == "tuple"
        if is_simple and not any(map(_has_blind_spot, _nodes(schema))):
            self.strict_schema = schema["items_schema"][0]

    @functools.cached_property
    def shape(self) -> Shape:
        try:
            schema = self._adapter.json_schema(schema_generator=ShapeGenerator)
        except Exception:  # A type's own schema hook may fail. It is still validated, not repaired.
            return Shape.of({})
        return Shape.of(schema).item(0)

    def check(
        self, name: str, value: Any, *, mend: bool = True, repairs: Repairs | None = None
    ) -> tuple[Any, list[Problem]]:
        """Return the value to use, which is the same object if it was valid, and the problems.

        The repairs that made it valid are added to `repairs`.
        """
        if self.strict_schema is None:
            validated, faults = self._validate(value, strict=True)
        elif self._validator.isinstance_python((value,), strict=True):
            return value, []
        else:
            validated, faults = None, _WRONG_AS_SENT
        repair = Repair(mend=mend and bool(faults), refuse_text=not mend and bool(faults))
        mended = repair.value(value, self.shape)
        if faults:
            validated, faults = self._validate(mended, strict=None)
            if self._keeps_extra_keys and not faults and not self._validate(mended, strict=True)[1]:
                validated = mended  # As if it had been sent clean: pydantic would drop those keys.
        elif self._only_checks or _is_unchanged(value, validated):
            validated = value
        if faults or repair.faults:
            return value, problems_of(name, mended, self.shape, [*repair.faults, *faults])
        if repairs is not None:
            repairs += [(kind, (name, *path)) for kind, path in repair.made]
        # Pydantic makes a dict of any Mapping, and so on, and the tool's writes would be lost.
        if mended is value and isinstance(value, self._abstract) and _holds(value, validated):
            return value, []
        return validated, []

    def _validate(self, value: Any, strict: bool | None) -> tuple[Any, list[Fault]]:
        try:
            return self._validator.validate_python((value,), strict=strict)[0], []
        except pydantic.ValidationError as error:
            if strict:
                return None, _WRONG_AS_SENT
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


def _holds(container: Any, validated: Any) -> bool:
    """Whether the container has the same contents as the one that pydantic made from it."""
    as_validated = set if isinstance(container, abc.Set) else list
    plain: Any = dict if isinstance(container, abc.Mapping) else as_validated
    return _is_unchanged(plain(container), plain(validated))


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
            if not (is_node and key in NOT_SCHEMAS):
                yield from _nodes(part)
    elif isinstance(schema, list | tuple):
        for part in schema:
            yield from _nodes(part)
