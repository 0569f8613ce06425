"""Turns arguments into keys that are typed, and the same however the call was spelt."""

import dataclasses
import enum
import hashlib
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from inspect import Parameter
from typing import Any

from agentguard._support.frameworks import lineage
from agentguard._support.ids import unique_id
from agentguard._support.locking import LOCK
from agentguard.core.call import ToolCall
from agentguard.errors import ConfigurationError

SCALARS: frozenset[type] = frozenset({str, int, float, bool, bytes, type(None)})
_TOLD_BY_REPR = frozenset(
    {
        "builtins.bytearray",
        "builtins.complex",
        "builtins.range",
        "datetime.date",
        "datetime.time",
        "datetime.timedelta",
        "decimal.Decimal",
        "fractions.Fraction",
        "ipaddress._IPAddressBase",
        "pathlib.PurePath",
        "pydantic._BaseUrl",
        "uuid.UUID",
    }
)
_identities: dict[int, tuple[str, Any]] = {}
_release_at = 64


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def identity(instance: object) -> str:
    """Return a name for this very object that no later object reuses, as it may its `id`."""
    key = id(instance)
    with LOCK:
        if key not in _identities:
            try:
                anchor: Any = weakref.ref(instance, lambda _: _identities.pop(key, None))
            except TypeError:  # It has slots and no __weakref__, so its id must be kept in use.
                anchor = instance
                _release_unused()
            _identities[key] = unique_id(), anchor
        return _identities[key][0]


def _release_unused() -> None:
    """Let go of the objects that only we still hold, whenever their number has doubled."""
    global _release_at
    if len(_identities) >= _release_at:
        held_only_here = (None, object())
        unused = sys.getrefcount(held_only_here[1])
        for key, entry in tuple(_identities.items()):
            if not isinstance(entry[1], weakref.ref) and sys.getrefcount(entry[1]) <= unused:
                del _identities[key]
        _release_at = max(64, 2 * len(_identities))


class Speller:
    """Spells a value as text, such that two values are spelt alike only if they are alike.

    Args:
        role: The layer that needs the key, for messages.
        by_meaning: Spell 10, 10.0 and Decimal("10.00") alike, and so one instant in two zones.
        opaque: Spells an object whose contents cannot be read. By default, that is an error.
    """

    def __init__(
        self, role: str, *, by_meaning: bool = False, opaque: Callable[[Any], str] | None = None
    ) -> None:
        self._role = role
        self._by_meaning = by_meaning
        self._opaque = opaque
        self._plain = SCALARS - {float} if by_meaning else SCALARS

    def inputs(self, call: ToolCall) -> str:
        """Spell the call's arguments, without `self` and injected context."""
        declared = call.tool.parameters.signature.parameters
        inputs = {
            name: value
            for name, value in call.inputs.items()
            if name not in declared or not _is_a_fixture(value, declared[name].default)
        }
        # One of `**kwargs` may have the name of a parameter that cannot be passed by name.
        for name in call.kwargs.keys() & declared.keys():
            if declared[name].kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
                inputs[f"**{name}"] = call.kwargs[name]
        return self.value(call, inputs)

    def value(self, call: ToolCall, value: Any) -> str:
        try:
            return self._spell(value)
        except _Opaque as opaque:
            problem = f"a value of type {opaque}"
        except (RecursionError, ValueError):
            problem = "a value that is circular or too large"
        raise ConfigurationError(
            f"{self._role} of '{call.tool_name}' cannot make a key from {problem}; "
            "give it a key= that returns plain data"
        )

    def _spell(self, value: Any) -> str:
        cls = type(value)
        if cls in self._plain:
            return repr(value)
        if cls is not dict and (isinstance(value, OrderedDict) or hasattr(cls, "multi_items")):
            return cls.__name__ + self._spell(list(getattr(value, "multi_items", value.items)()))
        if cls is dict or isinstance(value, Mapping):
            pairs = [f"{self._spell(key)}:{self._spell(item)}" for key, item in value.items()]
            return f"{{{','.join(sorted(pairs))}}}"
        if isinstance(value, list | tuple):
            if self._plain.issuperset(map(type, value)):
                return f"{cls.__name__}{list(value)!r}"
            return f"{cls.__name__}[{', '.join(map(self._spell, value))}]"
        if isinstance(value, set | frozenset):
            return f"set[{','.join(sorted(map(self._spell, value)))}]"
        if self._by_meaning and isinstance(value, float | Decimal):
            return _spell_number(value)
        return f"{cls.__qualname__}({self._contents(value, cls)})"

    def _contents(self, value: Any, cls: type) -> str:
        if isinstance(value, enum.Enum):
            return self._spell(value.value)
        for base in (str, int, float, bytes):
            if isinstance(value, base):
                return base.__repr__(value)
        if isinstance(value, datetime):  # One zone has many classes, each with its own repr.
            is_instant = self._by_meaning and value.tzinfo is not None
            return (value.astimezone(UTC) if is_instant else value).isoformat()
        if _is_told_by_repr(cls):
            return repr(value)
        if dataclasses.is_dataclass(cls):
            return self._spell([getattr(value, field.name) for field in dataclasses.fields(cls)])
        if "pydantic.BaseModel" in lineage(cls):
            return self._spell(
                [_given_fields(value), value.model_extra, value.__pydantic_private__]
            )
        if _has_own_equality(cls) and getattr(value, "__dict__", None):
            return self._spell(vars(value))
        if self._opaque is None:
            raise _Opaque(cls.__name__)
        return self._opaque(value)


class _Opaque(Exception):
    pass


def _is_a_fixture(value: Any, default: Any) -> bool:
    """A default such as a shared client or a sentinel says nothing about the call."""
    is_data = _has_own_equality(type(value)) or isinstance(value, enum.Enum | None)
    return value is default and not is_data


def _given_fields(model: Any) -> dict[str, Any]:
    """Leave out a stamp or an id that the model made up itself: it differs in every duplicate."""
    fields = type(model).model_fields
    return {
        name: value
        for name, value in vars(model).items()
        if name in fields
        and (
            name in model.model_fields_set
            or fields[name].default_factory is None
            or not (type(value) in SCALARS or _is_told_by_repr(type(value)))
        )
    }


def _is_told_by_repr(cls: type) -> bool:
    return not _TOLD_BY_REPR.isdisjoint(lineage(cls))


def _has_own_equality(cls: Any) -> bool:
    return cls.__eq__ is not object.__eq__


def _spell_number(value: float | Decimal) -> str:
    exact = value if isinstance(value, Decimal) else Decimal(repr(float(value)))
    if not exact.is_finite() or abs(exact.adjusted()) > 400:
        return str(exact)
    numerator, denominator = exact.as_integer_ratio()
    return str(numerator) if denominator == 1 else f"{numerator}/{denominator}"
