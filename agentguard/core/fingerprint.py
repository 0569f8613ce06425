"""Turns arguments into keys that are typed, and the same however the call was spelt."""

import dataclasses
import enum
import hashlib
import weakref
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from agentguard.core.call import ToolCall
from agentguard.core.errors import ConfigurationError
from agentguard.core.frameworks import lineage
from agentguard.core.ids import unique_id
from agentguard.core.locking import LOCK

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
            _identities[key] = unique_id(), anchor
        return _identities[key][0]


class Speller:
    """Spells a value as text, such that two values are spelt alike only if they are alike.

    Args:
        role: The layer that needs the key, for messages.
        merge_numbers: Spell 10, 10.0 and Decimal("10.00") alike: they are one refund.
        opaque: Spells an object whose contents cannot be read. By default, that is an error.
    """

    def __init__(
        self, role: str, *, merge_numbers: bool = False, opaque: Callable[[Any], str] | None = None
    ) -> None:
        self._role = role
        self._merge_numbers = merge_numbers
        self._opaque = opaque
        self._plain = SCALARS - {float} if merge_numbers else SCALARS

    def inputs(self, call: ToolCall) -> str:
        """Spell the call's arguments, without `self` and injected context."""
        declared = call.tool.parameters.signature.parameters
        return self.value(
            call,
            {
                name: value
                for name, value in call.inputs.items()
                # A default such as a shared client or a sentinel says nothing about the call.
                if not (
                    name in declared
                    and value is declared[name].default
                    and not _has_own_equality(type(value))
                    and not isinstance(value, enum.Enum | None)
                )
            },
        )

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
        if cls is dict or isinstance(value, Mapping):
            pairs = [f"{self._spell(key)}:{self._spell(item)}" for key, item in value.items()]
            return f"{{{','.join(sorted(pairs))}}}"
        if isinstance(value, list | tuple):
            if self._plain.issuperset(map(type, value)):
                return f"{cls.__name__}{list(value)!r}"
            return f"{cls.__name__}[{', '.join(map(self._spell, value))}]"
        if isinstance(value, set | frozenset):
            return f"set[{','.join(sorted(map(self._spell, value)))}]"
        if self._merge_numbers and isinstance(value, float | Decimal):
            return _spell_number(value)
        return f"{cls.__qualname__}({self._contents(value, cls)})"

    def _contents(self, value: Any, cls: type) -> str:
        if isinstance(value, enum.Enum):
            return self._spell(value.value)
        for base in (str, int, float, bytes):
            if isinstance(value, base):
                return base.__repr__(value)
        if not _TOLD_BY_REPR.isdisjoint(lineage(cls)):
            return repr(value)
        if dataclasses.is_dataclass(cls):
            return self._spell([getattr(value, field.name) for field in dataclasses.fields(cls)])
        if "pydantic.BaseModel" in lineage(cls):
            return self._spell([vars(value), value.model_extra, value.__pydantic_private__])
        if _has_own_equality(cls) and getattr(value, "__dict__", None):
            return self._spell(vars(value))
        if self._opaque is None:
            raise _Opaque(cls.__name__)
        return self._opaque(value)


class _Opaque(Exception):
    pass


def _has_own_equality(cls: Any) -> bool:
    return cls.__eq__ is not object.__eq__


def _spell_number(value: float | Decimal) -> str:
    exact = value if isinstance(value, Decimal) else Decimal(repr(float(value)))
    if not exact.is_finite() or abs(exact.adjusted()) > 400:
        return str(exact)
    numerator, denominator = exact.as_integer_ratio()
    return str(numerator) if denominator == 1 else f"{numerator}/{denominator}"
