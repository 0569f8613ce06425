"""Adapts hints and schemas where pydantic's own reading would harm a tool's arguments."""

import operator
import sys
import types
import typing
from collections import abc
from typing import Any

import typing_extensions
from pydantic_core import core_schema

NOT_SCHEMAS = ("metadata", "serialization", "expected", "members", "default")
"""The keys of a core schema whose values are data."""


def digestible(hint: Any, around: tuple[Any, ...] = ()) -> Any:
    """Rewrite the hints that are common in tools, but that pydantic turns down."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    cls = origin or hint
    if cls in (typing.IO, typing.TextIO, typing.BinaryIO):  # No real file is an instance of these.
        return Any
    if hint is typing.LiteralString:
        return str
    is_spread = origin is typing.Unpack or isinstance(origin, typing.ParamSpec)
    if is_spread or hint is any or hint is callable:
        return Any
    if origin is abc.Collection and arguments:
        return digestible(types.GenericAlias(abc.Iterable, arguments), around)
    if getattr(cls, "_is_protocol", False) and not getattr(cls, "_is_runtime_protocol", False):
        return Any
    if sys.version_info < (3, 12) and typing.is_typeddict(hint):
        if hint in around:
            return dict
        fields = {}
        for name, field in typing.get_type_hints(hint, include_extras=True).items():
            field = digestible(field, (*around, hint))
            is_marked = typing.get_origin(field) in (typing.Required, typing.NotRequired)
            is_plain = is_marked or name in hint.__required_keys__
            fields[name] = field if is_plain else typing.cast(Any, typing.NotRequired)[field]
        return typing.cast(Any, typing_extensions.TypedDict)(hint.__name__, fields)
    rewritten = tuple(digestible(argument, around) for argument in arguments)
    if all(map(operator.is_, rewritten, arguments)):
        return hint
    if origin is types.UnionType:
        origin = typing.Union
    return origin[rewritten if len(rewritten) > 1 else rewritten[0]]


class _IterableCheck(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, abc.Iterable) and not isinstance(value, list | tuple | str)


class _OtherIterable(metaclass=_IterableCheck):
    """Stands for any iterable that we leave unread, because reading may use it up."""


def with_eager_iterables(schema: Any) -> Any:
    """Return the core schema with each `Iterable[X]` checked now, or not at all.

    Pydantic would hand the tool a lazy iterator instead, which a retry finds empty.
    """
    if isinstance(schema, list):
        return [with_eager_iterables(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    is_node = isinstance(schema.get("type"), str)
    copy = {
        key: part if is_node and key in NOT_SCHEMAS else with_eager_iterables(part)
        for key, part in schema.items()
    }
    if copy.get("type") != "generator":
        return copy
    item = copy.get("items_schema", core_schema.any_schema())
    choices: list[Any] = [
        core_schema.is_instance_schema(_OtherIterable),
        core_schema.list_schema(item),
        core_schema.tuple_schema([item], variadic_item_index=0),
    ]
    if item["type"] == "any":
        choices.append(core_schema.str_schema())
    return core_schema.union_schema(choices, mode="left_to_right")
