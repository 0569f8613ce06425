"""Reads JSON or a Python literal out of text. Nothing is evaluated, and nothing is guessed."""

import ast
import json
import re
from typing import Any, Final

UNREADABLE: Final[Any] = object()

MAX_LITERAL_LENGTH = 200_000
"""Python's parser needs far more time and memory for each character than JSON's does."""

_WORDS = {"true": True, "false": False, "null": None}
_ODD_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPES = frozenset("\n\\'\"abfnrtvxNuU01234567")


def read_literal(text: str) -> Any:
    """Return the JSON-like value that `text` spells, or `UNREADABLE`."""
    try:
        return json.loads(text, strict=False, object_pairs_hook=_unambiguous)
    except RecursionError:
        return UNREADABLE
    except ValueError:
        if len(text) > MAX_LITERAL_LENGTH:
            return UNREADABLE
    try:
        return _value_of(ast.parse(_keep_odd_escapes(text.strip()), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return UNREADABLE


def _keep_odd_escapes(text: str) -> str:
    r"""Spell `\d` as `\\d`, which Python reads the same way, but without a warning."""
    return _ODD_ESCAPE.sub(lambda m: m[0] if m[1] in _ESCAPES else "\\" + m[0], text)


def _unambiguous(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    members = dict(pairs)
    if len(members) < len(pairs) and any(members[key] != value for key, value in pairs):
        raise ValueError("one key has two values")
    return members


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value_of(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            pairs = zip(map(_value_of, keys), map(_value_of, values), strict=True)
            return _unambiguous(list(pairs))
        case ast.Constant(value=str() | int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=word) if word in _WORDS:
            return _WORDS[word]
    raise ValueError("not a literal")
