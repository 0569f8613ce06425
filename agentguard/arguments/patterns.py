"""JSON Schema's patterns are ECMA-262, which Python's `re` reads wrongly or not at all."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema

# Schemas made from Python's types mean any script's letters by these, and ECMA-262 only ASCII's.
_WORD_CLASS = re.compile(r"\\[wb]")
_SURROGATE = re.compile("[\ud800-\udfff]")


@functools.lru_cache(maxsize=1024)
def matcher(pattern: str) -> Callable[[str], Any]:
    """Return a function whose result is true if the pattern occurs in a text.

    Raises:
        ValueError: It is no pattern, neither in ECMA-262 nor in Python.
    """
    advice = ""
    try:
        ecma = _ecma(pattern)
    except ImportError:
        ecma, advice = None, "; for ECMA-262's own syntax: pip install regress"
    if ecma is not None and not _WORD_CLASS.search(pattern):
        return ecma
    try:
        python = re.compile(pattern).search
    except re.error as error:
        if ecma is None:
            raise ValueError(f"{error}{advice}") from None
        return ecma
    return python if ecma is None else lambda text: ecma(text) or python(text)


def _ecma(pattern: str) -> Callable[[str], Any] | None:
    import regress

    # Without "u", an unknown escape is its letter, so Python's \A and \Z would be misread.
    for flags in ("u",) if re.search(r"\\[AZzpP]", pattern) else ("u", ""):
        with contextlib.suppress(regress.RegressError):
            find = regress.Regex(pattern, flags).find
            break
    else:
        return None
    return lambda text: find(_SURROGATE.sub("\ufffd", text)) is not None


SCHEMA_FORMATS = jsonschema.FormatChecker(())
"""For checking a schema itself."""
SCHEMA_FORMATS.checks("regex", ValueError)(lambda p: not isinstance(p, str) or bool(matcher(p)))


@functools.cache
def with_ecma_patterns(dialect: Any) -> Any:
    """Return jsonschema's validator class, with our reading of the keywords that hold patterns."""

    def additional(validator: Any, rule: Any, instance: Any, schema: Any) -> Any:
        if (patterns := schema.get("patternProperties")) and isinstance(instance, dict):
            matched = {key: True for key in instance if any(matcher(p)(key) for p in patterns)}
            schema = {"properties": {**schema.get("properties", {}), **matched}}
        return dialect.VALIDATORS["additionalProperties"](validator, rule, instance, schema)

    keywords = {"pattern": _pattern, "patternProperties": _keys, "additionalProperties": additional}
    extend: Any = jsonschema.validators.extend
    return extend(dialect, keywords)


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Any]:
    if isinstance(instance, str) and not matcher(pattern)(instance):
        yield jsonschema.ValidationError("does not match")


def _keys(validator: Any, patterns: Any, instance: Any, schema: Any) -> Iterator[Any]:
    for key in instance if isinstance(instance, dict) else ():
        for pattern, member in patterns.items():
            if matcher(pattern)(key):
                yield from validator.descend(instance[key], member, path=key, schema_path=pattern)
