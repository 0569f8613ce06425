"""What every rule is, how rules combine, and the two simplest: a list and a predicate."""

import enum
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from agentguard import kit
from agentguard.errors import ConfigurationError
from agentguard.kit import ToolCall, settings


class Breach(NamedTuple):
    """A rule's no, with the value as it was judged. The reason never quotes that value."""

    value: Any
    reason: str


class Rule:
    """Says which values an argument may have. Combine rules and predicates with `|` and `&`."""

    rewrites = False
    """Whether the tool gets another spelling of the value than the one that was sent."""

    callbacks: tuple[Callable[..., Any], ...] = ()
    needs_session = False

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        """Return the value that the tool is to get, or a `Breach`.

        `sent` is the value before any other rule has rewritten it.
        """
        raise NotImplementedError

    def __or__(self, other: "Rule | Callable[[Any], Any]") -> "Rule":
        return _Either(self, as_rule(other))

    def __ror__(self, other: Callable[[Any], Any]) -> "Rule":
        return _Either(as_rule(other), self)

    def __and__(self, other: "Rule | Callable[[Any], Any]") -> "Rule":
        return _Both(self, as_rule(other))

    def __rand__(self, other: Callable[[Any], Any]) -> "Rule":
        return _Both(as_rule(other), self)


class OneOf(Rule):
    """Passes exactly these values. An enum's member counts as its value, and a path as its text."""

    def __init__(self, *values: Any) -> None:
        self.values = tuple(item for value in values for item in settings.several(value))
        try:
            self._keys = frozenset(map(_key_of, self.values))
        except TypeError:
            raise ConfigurationError("OneOf takes plain values, such as text or numbers") from None
        if not self.values:
            raise ConfigurationError("OneOf needs at least one value")

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        try:
            if _key_of(value) in self._keys or _key_of(sent) in self._keys:
                return value
        except TypeError:
            pass
        return Breach(value, "is none of the values that are allowed")

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.values))})"


def as_rule(rule: Any) -> Rule:
    if isinstance(rule, Rule):
        return rule
    if isinstance(rule, type) or not callable(rule):
        raise settings.invalid("each rule", "one such as Trusted(), or a function", rule)
    return _Predicate(settings.callback("a rule", rule))


def _key_of(value: Any) -> Any:
    if type(value) is str:
        return value
    if isinstance(value, enum.Enum):
        return _key_of(value.value)
    if isinstance(value, bool):  # It is equal to 0 or 1.
        return bool, value
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _Predicate(Rule):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.callbacks = (function,)

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        try:
            if await kit.invoke(call, "a rule", self.callbacks[0], value):
                return value
        except Exception as error:  # A model chose the value, so this is a no and not a crash.
            if isinstance(error, ConfigurationError) or kit.is_control_flow(error):
                raise
            return Breach(value, f"made its check fail with {type(error).__name__}")
        return Breach(value, "does not pass its check")

    def __repr__(self) -> str:
        return str(getattr(self.callbacks[0], "__name__", "a function"))


class _Pair(Rule):
    sign: str

    def __init__(self, *rules: Rule) -> None:
        self._shown = f"({rules[0]!r} {self.sign} {rules[1]!r})"
        self._first, self._second = rules
        self.rewrites = rules[0].rewrites or rules[1].rewrites
        self.callbacks = rules[0].callbacks + rules[1].callbacks
        self.needs_session = rules[0].needs_session or rules[1].needs_session

    def __repr__(self) -> str:
        return self._shown


class _Either(_Pair):
    sign = "|"

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        if type(first := await self._first.judge(call, value, sent)) is not Breach:
            return first
        if type(second := await self._second.judge(call, value, sent)) is not Breach:
            return second
        return Breach(first.value, f"{first.reason}, and {second.reason}")


class _Both(_Pair):
    sign = "&"

    def __init__(self, *rules: Rule) -> None:
        super().__init__(*rules)
        if self._second.rewrites:  # The other must judge the value that the tool will get.
            self._second, self._first = rules

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        if type(first := await self._first.judge(call, value, sent)) is Breach:
            return first
        return await self._second.judge(call, first, sent)
