"""Spells values as text for keys: typed, and the same however a call was written.

Shared stores hold digests of this text, so a value's spelling may change only to end a collision.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import types
from collections import OrderedDict
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from agentguard._support.factories import Makes, what_it_makes
from agentguard._support.frameworks import is_model_class, lineage
from agentguard._support.values import SCALARS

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
_STANDARD_PACKAGES = {name.partition(".")[0] for name in _TOLD_BY_REPR} | {"collections"}
_BUILT_IN = frozenset({dict, list, tuple, set, frozenset})


class Unspellable(Exception):
    """Part of a value cannot be seen. The message says which, as in "a value of type Socket"."""


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


@dataclasses.dataclass(frozen=True)
class Speller:
    """Spells two values alike only if they are alike.

    Attributes:
        by_meaning: Spell 10, 10.0 and Decimal("10.00") alike, and so one instant in two zones.
        in_process: Also tell apart classes of one name, by text that other processes do not share.
        opaque: Spells an object whose contents cannot be read. By default, that is an error.
        unknown_factories: What to do with a field that a factory of unknown kind has filled.
    """

    by_meaning: bool = False
    in_process: bool = False
    opaque: Callable[[Any], str] | None = None
    unknown_factories: Literal["include", "leave out", "refuse"] = "include"

    def spell(self, value: Any) -> str:
        """Raises `Unspellable` rather than risk one spelling for two values."""
        try:
            return self._spell(value)
        except (RecursionError, ValueError):
            raise Unspellable("a value that is circular or too large") from None

    @functools.cached_property
    def _plain(self) -> frozenset[type]:
        return SCALARS - {float} if self.by_meaning else SCALARS

    def _spell(self, value: Any) -> str:
        cls = type(value)
        if cls in self._plain:
            return repr(value)
        if isinstance(value, Mapping | list | tuple | set | frozenset) or hasattr(
            cls, "multi_items"
        ):
            items = self._items(value, cls)
            return items if cls in _BUILT_IN else self._tag(cls) + items + self._extras(value)
        if self.by_meaning and isinstance(value, float | Decimal):
            return _spell_number(value) + self._extras(value)
        return f"{self._tag(cls)}{cls.__qualname__}({self._contents(value, cls)})"

    def _tag(self, cls: type) -> str:
        return f"{id(cls)}@{cls.__module__}." if self.in_process else ""

    def _items(self, value: Any, cls: type) -> str:
        if cls is not dict and (isinstance(value, OrderedDict) or hasattr(cls, "multi_items")):
            return cls.__name__ + self._spell(list(getattr(value, "multi_items", value.items)()))
        if isinstance(value, Mapping):
            pairs = [f"{self._spell(key)}:{self._spell(item)}" for key, item in value.items()]
            return f"{{{','.join(sorted(pairs))}}}"
        if isinstance(value, set | frozenset):
            return f"set[{','.join(sorted(map(self._spell, value)))}]"
        if self._plain.issuperset(map(type, value)):
            return f"{cls.__name__}{list(value)!r}"
        return f"{cls.__name__}[{', '.join(map(self._spell, value))}]"

    def _contents(self, value: Any, cls: type) -> str:
        if isinstance(value, enum.Enum):
            return self._spell(value.value)
        for base in (str, int, float, bytes):
            if isinstance(value, base):
                return base.__repr__(value) + self._extras(value)
        if isinstance(value, datetime):
            return self._moment(value) + self._extras(value)
        if is_told_by_repr(cls):
            return _standard_repr(value) + self._extras(value)
        if dataclasses.is_dataclass(cls):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(cls)}
            extras = {n: item for n, item in _attributes(value).items() if n not in fields}
            return self._spell(list(fields.values())) + (self._spell(extras) if extras else "")
        if is_model_class(cls):
            return self._spell([self._fields(value), value.model_extra, value.__pydantic_private__])
        if has_own_equality(cls) and _is_all_visible(cls) and (attributes := _attributes(value)):
            return self._spell(attributes)
        if self.opaque is None:
            raise Unspellable(f"a value of type {cls.__name__}")
        return self.opaque(value)

    def _moment(self, value: datetime) -> str:
        if self.by_meaning and value.tzinfo is not None:
            return value.astimezone(UTC).isoformat()
        # One offset has many classes, each with its own repr, but a named zone says more.
        zone = getattr(value.tzinfo, "key", "") if self.in_process else ""
        return value.isoformat() + (zone or "")

    def _extras(self, value: Any) -> str:
        """Spell what an instance of a subclass holds beside its base's value."""
        if _is_standard(type(value)):
            return ""
        is_view = isinstance(value, Mapping) and not isinstance(value, dict)
        extras = {
            name: item
            for name, item in _attributes(value).items()
            if not _is_storage(value, name, item) and (type(item) in SCALARS or not is_view)
        }
        return self._spell(extras) if extras else ""

    def _fields(self, model: Any) -> dict[str, Any]:
        declared = type(model).model_fields
        return {
            name: value
            for name, value in vars(model).items()
            if name in declared
            and (
                name in model.model_fields_set
                or declared[name].default_factory is None
                or self._counts(model, name, value, declared[name].default_factory)
            )
        }

    def _counts(self, model: Any, name: str, value: Any, factory: Any) -> bool:
        """Whether a field that its factory has filled is part of the key."""
        if what_it_makes(factory) is Makes.UNKNOWN:
            if self.unknown_factories == "refuse":
                raise Unspellable(
                    f"the field '{type(model).__name__}.{name}', whose default_factory may give "
                    "the caller or a new id"
                )
            if self.unknown_factories == "include":
                return True
        return not (type(value) in SCALARS or is_told_by_repr(type(value)))


def has_own_equality(cls: Any) -> bool:
    return cls.__eq__ is not object.__eq__


def is_told_by_repr(cls: type) -> bool:
    return not _TOLD_BY_REPR.isdisjoint(lineage(cls))


def _is_all_visible(cls: type) -> bool:
    """Whether its attributes are all that it holds. A base in C, such as an array, has more."""
    return not any(
        inspect.isbuiltin(vars(base).get("__new__"))
        for base in cls.__mro__
        if base not in (object, types.SimpleNamespace)
    )


def _attributes(value: Any) -> dict[str, Any]:
    """Return its `__dict__` and its slots, without what a `cached_property` has noted."""
    state: Any = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)
    return {
        name: item
        for part in parts
        for name, item in (part or {}).items()
        if name != "__orig_class__"
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _is_standard(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _STANDARD_PACKAGES


def _standard_repr(value: Any) -> str:
    """A subclass's own repr may hide part of the value."""
    base: Any = next(filter(_is_standard, type(value).__mro__))
    return str(base.__repr__(value))


def _is_storage(value: Any, name: str, item: Any) -> bool:
    """Whether an attribute is only how the base keeps what has been spelt already."""
    if isinstance(value, dict) and name in value and value[name] is item:
        return True
    return any(name in vars(base) for base in type(value).__mro__ if _is_standard(base))


def _spell_number(value: float | Decimal) -> str:
    exact = value if isinstance(value, Decimal) else Decimal(repr(float(value)))
    if not exact.is_finite() or abs(exact.adjusted()) > 400:
        return str(exact)
    numerator, denominator = exact.as_integer_ratio()
    return str(numerator) if denominator == 1 else f"{numerator}/{denominator}"
