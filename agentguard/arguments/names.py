"""Finds the tool or the parameter that a model means by a name that is not quite right."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from agentguard.arguments.literals import read_literal
from agentguard.arguments.repair import Repairs
from agentguard.arguments.shapes import Shape

_MAX_NAME = 300
_MAX_WRAPPERS = 3
_SEPARATORS = re.compile(r"[\s_.-]+")
_QUOTES = " \t\r\n\"'`*"
_DEBRIS = re.compile(r"<.*|\(\s*\)$|:\d+$", re.DOTALL)
# Only the namespaces that chat templates add. In "staging.drop", the first word may matter.
_NAMESPACE = re.compile(r"^(?:to=)?(?:functions?|tools?|default_api)(?:[./:]|__)", re.IGNORECASE)
_WRAPPERS = frozenset(
    {"arguments", "args", "kwargs", "parameters", "params", "properties", "input", "inputs"}
    | {"toolinput", "actioninput", "toolargs", "toolarguments", "payload", "rawarguments"}
)
_NAMES_THE_TOOL = ("name", "tool", "tool_name", "function", "action")
_EMPTY_SCHEMA = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}


def folded(name: str) -> str:
    """Return what is left of a name without its letter case, quotes and separators."""
    return _SEPARATORS.sub("", name.strip(_QUOTES)).casefold()


def tool_meant(name: str, known: Collection[str]) -> str | None:
    """Return the one tool that `name` spells. A name that is merely similar spells none."""
    if name in known or len(name) > _MAX_NAME:
        return name if name in known else None
    for spelling in _spellings(name):
        if spelling in known:
            return spelling
        if matches := [tool for tool in known if folded(tool) == folded(spelling)]:
            return matches[0] if len(matches) == 1 else None
    return None


def _spellings(name: str) -> Iterator[str]:
    yield (name := name.strip(_QUOTES))
    yield (name := _DEBRIS.sub("", name).strip(_QUOTES))
    yield (name := _NAMESPACE.sub("", name))
    for _ in range(2):
        yield (name := re.sub(r"(?:[_ -]tool|_?Tool)$", "", name))
    if name[: len(name) // 2] * 2 == name:  # A stream's chunks each carried the whole name.
        yield name[: len(name) // 2]


def respelt(sent: dict[Any, Any], names: Collection[str], reserved: Collection[str] = ()) -> Any:
    """Return `sent` with each unknown key that spells just one absent name changed to that name."""
    known = _by_spelling(names)
    unknown = (key for key in sent if isinstance(key, str) and key not in names)
    changes = {
        keys[0]: known[spelling][0]
        for spelling, keys in _by_spelling(unknown).items()
        if len(keys) == len(known.get(spelling, ())) == 1
        and known[spelling][0] not in sent
        and keys[0] not in reserved
    }
    return {changes.get(key, key): value for key, value in sent.items()} if changes else sent


def _by_spelling(names: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(folded(name), []).append(name)
    return groups


class Naming:
    """Puts a model's arguments under the names that a tool takes. It drops no value.

    Args:
        tool_name: A model may repeat it among the arguments.
        names: The parameters.
        required: Those without a default.
        is_closed: Whether any other name is a fault.
        shape_of: Gives a parameter's shape.
        reserved: Parameters that are not the model's to send.
    """

    def __init__(
        self,
        tool_name: str,
        names: Iterable[str],
        required: Iterable[str],
        is_closed: bool,
        shape_of: Callable[[str], Shape],
        reserved: Collection[str] = (),
    ) -> None:
        self._tool_name = tool_name
        self._required = frozenset(required)
        self._names = self._required.union(names)
        self._is_closed = is_closed
        self._shape_of = shape_of
        self._reserved = reserved

    @classmethod
    def of_schema(
        cls,
        tool_name: str,
        schema: Mapping[str, Any],
        more_names: Iterable[str] = (),
        is_closed: bool = False,
        reserved: Collection[str] = (),
    ) -> Self:
        shape = Shape.of({"type": "object", **schema})
        names, required = shape.properties.union(more_names), schema.get("required", ())
        return cls(tool_name, names, required, is_closed or shape.is_closed, shape.member, reserved)

    def mended(self, sent: dict[str, Any], repairs: Repairs) -> dict[str, Any]:
        """Return the arguments as they were meant, or else `sent` itself."""
        if sent.keys() <= self._names or (not self._is_closed and self._required <= sent.keys()):
            return sent
        for _ in range(_MAX_WRAPPERS):
            if (renamed := respelt(sent, self._names, self._reserved)) is not sent:
                repairs += [("name", (name,)) for name in renamed if name not in sent]
                sent = renamed
            if sent.keys() <= self._names or (inside := self._unwrapped(sent)) is None:
                break
            repairs.append(("wrapper", ()))
            sent = inside
        return self._nested(sent, repairs)

    def _unwrapped(self, sent: dict[str, Any]) -> dict[str, Any] | None:
        rest = {key: value for key, value in sent.items() if not self._is_label(key, value)}
        if len(rest) == 1 and self._is_wrapper(key := next(iter(rest))):
            inside = read_literal(rest[key]) if isinstance(rest[key], str) else rest[key]
            if isinstance(inside, dict) and all(isinstance(name, str) for name in inside):
                return inside
        # An echo of the schema stands for "no arguments" only if there are none to give.
        return rest if len(rest) < len(sent) and (rest or not self._names) else None

    def _is_wrapper(self, key: str) -> bool:
        is_taken = key in self._names or key in self._reserved
        return not is_taken and folded(key) in (*_WRAPPERS, folded(self._tool_name))

    def _is_label(self, key: str, value: Any) -> bool:
        """Whether this member only says that here is a call of this tool."""
        if key in self._names:
            return False
        if key in _NAMES_THE_TOOL and isinstance(value, str):
            return value == self._tool_name
        if not self._names and key in _EMPTY_SCHEMA:
            return type(value) is type(_EMPTY_SCHEMA[key]) and value == _EMPTY_SCHEMA[key]
        return False

    def _nested(self, sent: dict[str, Any], repairs: Repairs) -> dict[str, Any]:
        """The fields of a tool's one object may be sent without that object."""
        if not sent or len(self._names) != 1 or not self._names.isdisjoint(sent):
            return sent
        (name,) = self._names
        fields = self._shape_of(name).properties
        if not respelt(sent, fields).keys() <= fields:
            return sent
        repairs.append(("wrapper", (name,)))
        return {name: respelt(sent, fields)}
