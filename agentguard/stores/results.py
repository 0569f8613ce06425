"""A tool's result as JSON, rebuilt by its return hint. What would come back changed is not kept."""

import functools
import types
import weakref
from typing import Any

from agentguard._support.copies import private_copy, size_as_tree
from agentguard._support.signals import errors_ignored
from agentguard._support.values import NO_VALUE
from agentguard.core.tool import Tool

MAX_BYTES = 4 * 2**20

# How a result is to be rebuilt. It is stored in front of the JSON.
_BY_HINT = "hint"
_AS_IT_IS = "plain"
_BY_HINT_IF_IT_FITS = "either"

_ADAPTERS: "weakref.WeakKeyDictionary[Tool, Any]" = weakref.WeakKeyDictionary()


def pack(tool: Tool | None, result: Any) -> str | None:
    """Return the result as text, or None if it cannot be stored."""
    # Writing JSON would use up an iterator anywhere in the result, which is still the caller's.
    if (copy := private_copy(result)) is NO_VALUE:
        return None
    if size_as_tree(copy) > MAX_BYTES:
        return None
    ways = [(_BY_HINT, True), (_BY_HINT, False), (_AS_IT_IS, True)]
    for way, by_alias in ways if tool else [(_BY_HINT_IF_IT_FITS, True)]:
        with errors_ignored():  # Hints, serializers and `==` are all users' code.
            adapter = _adapter_of(tool if way == _BY_HINT else None)
            data = adapter.dump_json((copy,), by_alias=by_alias, round_trip=True, warnings=False)
            if len(data) > MAX_BYTES:
                return None
            if tool is None or adapter.validate_json(data)[0] == result:
                return f"{way}:{data[1:-1].decode()}"
    return None


def unpack(tool: Tool, packed: str) -> Any:
    """Return the result, or `NO_VALUE` if it no longer fits the tool's hint."""
    way, _, text = packed.partition(":")
    owners: dict[str, list[Tool | None]] = {_BY_HINT: [tool], _AS_IT_IS: [None]}
    for owner in owners.get(way, [tool, None]):
        with errors_ignored():
            return _adapter_of(owner).validate_json(f"[{text}]")[0]
    return NO_VALUE


def _adapter_of(tool: Tool | None) -> Any:
    if tool is None:
        return _plain_adapter()
    if tool not in _ADAPTERS:
        _ADAPTERS[tool] = _adapter(tool.result_hint())
    return _ADAPTERS[tool]


@functools.cache
def _plain_adapter() -> Any:
    return _adapter(Any)


def _adapter(hint: Any) -> Any:
    import pydantic

    config = pydantic.ConfigDict(
        ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )
    # In a tuple, because pydantic takes no config for a hint that is itself a model.
    wrapped: Any = types.GenericAlias(tuple, (hint,))
    return pydantic.TypeAdapter(wrapped, config=config)
