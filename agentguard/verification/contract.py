"""What the programmer declared that a response must be."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from agentguard.core import settings
from agentguard.errors import ConfigurationError
from agentguard.verification.findings import Finding
from agentguard.verification.reading import as_text
from agentguard.verification.values import LIST, OBJECT, OTHER, UNREAD, Allowance, classify

MAX_SEARCHED = 50_000
"""Values of a structured response in which patterns are searched."""

_EVERY_ITEM = "[]"
_IS_PATH = re.compile(r"(?:[^.\[\]]+|\[\d*\])(?:\.[^.\[\]]+|\[\d*\])*").fullmatch
_STEPS = re.compile(r"\[\]|[^.\[\]]+").findall


class Contract:
    """Required fields, patterns and a latency range. A breach is certain."""

    def __init__(self, fields: Any, patterns: Any, latency_ms: Any) -> None:
        self._paths = {path: _steps(path) for path in _several(fields)}
        self._patterns = [_compile(pattern) for pattern in _several(patterns)]
        self._latency_ms = None if latency_ms is None else _latency_range(latency_ms)
        self.has_fields = bool(self._paths)
        self.reads_body = bool(self._paths or self._patterns)
        self.is_empty = not (self.reads_body or self._latency_ms)

    def check_body(self, body: Any, value: Any) -> Iterator[Finding]:
        """Check a body, given as it came and as it was decoded."""
        if body is UNREAD:
            return
        for path, steps in self._paths.items():
            if not (_has(value, [path]) or _has(value, steps)):
                yield Finding(f"the required field `{path}` is missing")
        unmatched = self._patterns
        for text in _texts(body) if unmatched else ():
            if not (unmatched := [pattern for pattern in unmatched if not pattern.search(text)]):
                break
        for pattern in unmatched:
            yield Finding(f"nothing matches the pattern `{pattern.pattern}`")

    def check_latency(self, elapsed_ms: float | None) -> Iterator[Finding]:
        if self._latency_ms and elapsed_ms is not None:
            low, high = self._latency_ms
            if not low <= elapsed_ms <= high:
                expected = f"the expected latency of {low:g} to {high:g} ms"
                yield Finding(f"the call took {elapsed_ms:.4g} ms, outside {expected}")


def _several(setting: Any) -> tuple[Any, ...]:
    is_set = isinstance(setting, set | frozenset)
    return settings.several(sorted(setting, key=str) if is_set else setting)


def _steps(path: Any) -> list[str]:
    if not isinstance(path, str) or not _IS_PATH(path):
        raise settings.invalid(
            "required_fields", "paths such as 'user.id' or 'items[].price'", path
        )
    return _STEPS(path)


def _compile(pattern: Any) -> re.Pattern[str]:
    if not isinstance(pattern.pattern if isinstance(pattern, re.Pattern) else pattern, str):
        raise settings.invalid("response_patterns", "regular expressions for text", pattern)
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ConfigurationError(f"response_patterns: {pattern!r} is not valid: {error}") from None


def _latency_range(setting: Any) -> tuple[float, float]:
    name = "expected_latency_ms"
    if not isinstance(setting, tuple | list) or len(setting) != 2:
        raise settings.invalid(name, "a pair (least, most) of milliseconds", setting)
    low = settings.number(name, setting[0], zero=True)
    high = setting[1] if setting[1] == float("inf") else settings.number(name, setting[1])
    if low > high:
        raise ConfigurationError(f"{name} must be (least, most), got ({low:g}, {high:g})")
    return low, high


def _has(value: Any, steps: list[str], may_skip_list: bool = True) -> bool:
    """Whether the path leads somewhere. A name applied to a list applies to each of its items."""
    if not steps:
        return True
    step, rest = steps[0], steps[1:]
    kind, value = classify(value)
    if kind is OTHER:
        kind, value = OBJECT, getattr(value, "__dict__", {})
    if kind is OBJECT:
        key = int(step) if step.isdecimal() and step not in value else step
        return key in value and _has(value[key], rest)
    if kind is not LIST:
        return False
    if step.isdecimal():
        return int(step) < len(value) and _has(value[int(step)], rest)
    if step == _EVERY_ITEM:
        return all(_has(item, rest) for item in value)
    return may_skip_list and all(_has(item, steps, may_skip_list=False) for item in value)


class _FromTheStart(Allowance):
    """Takes a list's items in order, as a pattern expects them."""

    def sample(self, items: Sequence[Any]) -> Iterator[Any]:
        for item in items:
            if self.left <= 0:
                return
            self.left -= 1
            yield item


def _texts(body: Any) -> Iterator[str]:
    """Yield the body as text: first the start of it, which is cheap, then more."""
    if isinstance(body, str | bytes | bytearray):
        yield as_text(body)
        return
    for allowance in (_FromTheStart(), _FromTheStart(MAX_SEARCHED)):
        copy = allowance.copy(body)
        yield json.dumps(
            copy, ensure_ascii=False, default=lambda v: None if v is UNREAD else str(v)
        )
