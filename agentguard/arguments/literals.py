"""Reads JSON or a Python literal out of text. Nothing is evaluated, and nothing is guessed."""

import ast
import json
import re
from typing import Any, Final

UNREADABLE: Final[Any] = object()

MAX_LITERAL_LENGTH = 200_000
"""Python's parser needs far more time and memory for each character than JSON's does."""
_MAX_OUTSIDE_STRINGS = 40_000

_WORDS = {"true": True, "false": False, "null": None}
_STRING_OR_COMMENT = re.compile(
    r"""#.*|([rRuU]?)("{3}|'{3}|"|')((?:(?!\2)[^\\]|\\[\s\S])*+)(\2?)"""
)
# Python joins strings that lack a comma between them, and warns of `1if`.
_NO_LITERAL = re.compile(r'"[\s\\]*+"|\d\.?[a-df-z]')
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_ESCAPES = frozenset("\n\\bfnrtxuU")
_DISPUTED_ESCAPES = frozenset("/avN01234567")
"""Python reads these in one way, and JSON, a regular expression or a Windows path in another."""


def read_json(text: str) -> Any:
    """Return the value that `text` spells in JSON, or `UNREADABLE`."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return UNREADABLE


def read_literal(text: str) -> Any:
    """Return the JSON-like value that `text` spells, or `UNREADABLE`."""
    if (value := read_json(text)) is not UNREADABLE or len(text) > MAX_LITERAL_LENGTH:
        return value
    try:
        return _value_of(ast.parse(_with_one_reading(text.strip()), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return UNREADABLE


def _with_one_reading(text: str) -> str:
    """Return the text for Python's parser, or raise `ValueError` if that parser would guess."""
    structure = _STRING_OR_COMMENT.sub(lambda m: '"' if m[2] else "", text)
    if len(structure) > _MAX_OUTSIDE_STRINGS or _NO_LITERAL.search(structure):
        raise ValueError("not a literal")
    return _STRING_OR_COMMENT.sub(_keep_odd_escapes, text) if "\\" in text else text


def _keep_odd_escapes(string: re.Match[str]) -> str:
    r"""Spell `\d` as `\\d`, which Python reads the same way, but without a warning."""
    if not string[2] or string[1] in ("r", "R"):
        return string[0]
    escaped = set(_ESCAPE.findall(string[3])) - {"'", '"'}
    if escaped <= _ESCAPES:
        return string[0]
    if escaped & (_ESCAPES | _DISPUTED_ESCAPES):  # In "C:\data\new", `\n` may be no line break.
        raise ValueError("a backslash has two readings")
    return _ESCAPE.sub(lambda m: m[0] if m[1] in "'\"" else "\\" + m[0], string[0])


def _unambiguous(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    members = dict(pairs)
    if len(members) < len(pairs) and any(members[key] != value for key, value in pairs):
        raise ValueError("one key has two values")
    return members


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_unambiguous)


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value_of(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            pairs = zip(map(_value_of, keys), map(_value_of, values), strict=True)
            return _unambiguous(list(pairs))
        case ast.Constant(value=str() as text):  # JSON spells an emoji as a pair of surrogates.
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        case ast.Constant(value=int() | float() | None as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=word) if word in _WORDS:
            return _WORDS[word]
    raise ValueError("not a literal")
