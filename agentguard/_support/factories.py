"""Says what a model's `default_factory` makes, which decides whether its field is part of a key."""

import collections
import enum
import functools
from decimal import Decimal
from typing import Any

from agentguard._support.frameworks import is_model_class

_STAMP_MODULES = frozenset({"uuid", "time", "secrets", "datetime"})
_STAMPS = frozenset(
    {"uuid1", "uuid4", "uuid6", "uuid7", "token_hex", "token_urlsafe", "token_bytes"}
    | {"now", "utcnow", "time", "time_ns", "monotonic", "monotonic_ns"}
)
# What else a lambda such as `lambda: str(uuid.uuid4())` may mention.
_WORDING = _STAMP_MODULES | {"dt", "timezone", "UTC", "utc", "isoformat", "timestamp", "hex"}
_WORDING |= {"str", "int", "round"}
_EMPTY = frozenset(
    {list, dict, set, frozenset, tuple, str, bytes, int, float, bool, Decimal}
    | {collections.deque, collections.OrderedDict, collections.Counter, collections.defaultdict}
)


class Makes(enum.Enum):
    STAMP = "an id or a time, which differs in every duplicate"
    CONSTANT = "the same each time, or a model whose own fields say more"
    UNKNOWN = "perhaps the current user, and perhaps a stamp"


def what_it_makes(factory: Any) -> Makes:
    while isinstance(factory, functools.partial):
        if factory.func in _EMPTY:
            return Makes.CONSTANT
        factory = factory.func
    if isinstance(factory, type):
        is_constant = factory in _EMPTY or is_model_class(factory)
        return Makes.CONSTANT if is_constant else Makes.UNKNOWN
    name = getattr(factory, "__name__", "")
    module = getattr(getattr(factory, "__self__", None), "__module__", None)
    if name in _STAMPS and (module or factory.__module__) in _STAMP_MODULES:
        return Makes.STAMP
    if (code := getattr(factory, "__code__", None)) is None or code.co_argcount:
        return Makes.UNKNOWN
    if any(isinstance(constant, type(code)) for constant in code.co_consts):
        return Makes.UNKNOWN
    mentioned = {*code.co_names, *code.co_freevars}
    if not mentioned:
        return Makes.CONSTANT
    is_stamp = mentioned & _STAMPS and mentioned <= _STAMPS | _WORDING
    return Makes.STAMP if is_stamp else Makes.UNKNOWN
