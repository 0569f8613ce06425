"""Reads a value out of text as models really write it, if the text has only one reading."""

import json
import re
from collections.abc import Mapping
from typing import Any

from agentguard.arguments.intent import report
from agentguard.arguments.literals import UNREADABLE, read_json, read_literal
from agentguard.arguments.names import Naming
from agentguard.arguments.problems import type_name
from agentguard.arguments.repair import MAX_DEPTH, Repairs
from agentguard.errors import ValidationError

MAX_TEXT_LENGTH = 1_000_000
CUT_OFF = "the text of the arguments was cut off; send the whole call again, shorter if need be"

_FENCE = "```"
_LANGUAGE = re.compile(r"(?:json[5c]?|python3?|py|javascript|js|text|tool_\w+)\b", re.IGNORECASE)
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", re.DOTALL)
_MAX_ENCODINGS = 3
_CONTAINERS = (dict, list, tuple)
_FLAT = frozenset({str, int, float, bool, type(None)})
_MAX_REPEATS = 16
_TEMPLATE_TOKEN = r"<\|\w{1,30}\|>|</?(?:tool_call|function|arguments|s)>"
_LEADING_TOKENS = re.compile(rf"(?:\s|{_TEMPLATE_TOKEN})*+")
_DEBRIS = re.compile(rf"(?:[\s}}\];,]|{_TEMPLATE_TOKEN})*+")
_STRING_OR_BRACKET = re.compile(rf"{_STRING.pattern}|[{{}}\[\]]", re.DOTALL)
_JAVASCRIPT = re.compile(
    rf"{_STRING.pattern}|(?P<comment>//[^\n]*)|(?<![\w$])(?P<key>[A-Za-z_$][\w$]*+)(?=\s*+:)",
    re.DOTALL,
)
_HALF_QUOTED_LIST = re.compile(r"""(?<=": )"(\['[^"\[\]]*+(?<=')\])(?=\}|, ")""")
_UNCLOSED_LIST = re.compile(r"""(?<=": )(\[(?:"[^"\\]*+"(?:, ?)?)++)(?<=")(?=\}$)""")
_SWAPPED_QUOTE = re.compile(r"""(?<=": )"(\['[^"\[\]]*+)(?<!')"\](?=\}|, ")""")


def read_value(text: str) -> Any:
    """Return the JSON or Python literal in `text`, bare or fenced, or `UNREADABLE`."""
    if len(text) > MAX_TEXT_LENGTH:
        return UNREADABLE
    text = text.lstrip("\ufeff")
    value = read_literal(text)
    return read_literal(unfenced(text)) if value is UNREADABLE and "`" in text else value


def unfenced(text: str) -> str:
    """Return what stands inside the text's Markdown fence or backticks, or else the text."""
    text = text.strip()
    before, fence, inside = text.partition(_FENCE)
    if not fence:
        return text[1:-1] if len(text) > 2 and text[0] == text[-1] == "`" else text
    inside, _, after = inside.rpartition(_FENCE) if _FENCE in inside else (inside, "", "")
    if any(bracket in before or bracket in after for bracket in "{["):
        return text  # The words around the fence may hold another value.
    inside = inside.strip("`").strip()
    language = _LANGUAGE.match(inside)
    return inside[language.end() :].strip() if language else inside


def read_named(tool_name: str, sent: Any, naming: Naming) -> dict[str, Any]:
    """Return a model's arguments under the tool's own names, and announce what was repaired."""
    repairs: Repairs = []
    arguments = naming.mended(read_arguments(tool_name, sent, repairs), repairs)
    if repairs:
        if _is_too_deep(arguments):  # A wrapper may have held them as text.
            raise unreadable(tool_name, _too_deep(), "dict")
        report(tool_name, None, repairs)
    return arguments


def read_arguments(tool_name: str, sent: Any, repairs: Repairs | None = None) -> dict[str, Any]:
    """Return the arguments by name, from an object or from the model's text.

    Raises:
        ValidationError: They are unreadable, cut off, too large or no object.
    """
    value = sent.decode(errors="replace") if isinstance(sent, bytes) else sent
    may_be_deep = True
    for _ in range(_MAX_ENCODINGS):
        if not isinstance(value, str):
            break
        text, value = value, _read_text(tool_name, value, repairs)
        may_be_deep = text.count("{") + text.count("[") + text.count("(") > MAX_DEPTH
    if value is None:
        return {}
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], Mapping):
        value = value[0]
        if repairs is not None:
            repairs.append(("wrapper", ()))
    if not isinstance(value, (dict, Mapping)):
        problem = f"the arguments must be one JSON object, got {type_name(value)}"
        raise unreadable(tool_name, problem, type_name(value))
    arguments = dict(value)
    if not all(isinstance(name, str) for name in arguments):
        raise unreadable(tool_name, "the name of each argument must be a string", "dict")
    if may_be_deep and _is_too_deep(arguments):
        raise unreadable(tool_name, _too_deep(), "dict")
    return arguments


def unreadable(tool_name: str, problem: str, got: str = "str") -> ValidationError:
    details = {"field": "", "expected": "a JSON object", "got": got}
    return ValidationError(problem, tool_name=tool_name, errors=[details])


def _read_text(tool_name: str, text: str, repairs: Repairs | None) -> Any:
    if len(text) > MAX_TEXT_LENGTH:
        limit = f"{MAX_TEXT_LENGTH:,}"
        raise unreadable(tool_name, f"the arguments are longer than the limit, {limit} characters")
    if (value := read_json(text)) is not UNREADABLE:
        return value
    if (value := read_value(text)) is UNREADABLE:
        value = _reframed(unfenced(text))
    if value is not UNREADABLE:
        if repairs is not None:
            repairs.append(("framing", ()))
        return value
    inside = unfenced(text)
    if inside or text.count(_FENCE) == 1:  # A fence that only opens was cut off.
        raise unreadable(tool_name, _diagnose(inside))
    return None


def end_of_value(text: str, start: int) -> int:
    """Return where the object or list that opens at `start` ends, or 0 if it does not."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
        if depth == 0:
            return token.end()
    return 0


def _reframed(text: str) -> Any:
    """Read one whole object that is repeated, has debris around it, or is spelt loosely."""
    unquoted = _SWAPPED_QUOTE.sub(r"\1']", _HALF_QUOTED_LIST.sub(r"\1", text))
    for spelling in dict.fromkeys((text, unquoted, _UNCLOSED_LIST.sub(r"\1]", text))):
        if (value := _sole_object(_JAVASCRIPT.sub(_as_json, spelling))) is not UNREADABLE:
            return value
    return UNREADABLE


def _as_json(token: re.Match[str]) -> str:
    return f'"{token["key"]}"' if token["key"] else "" if token["comment"] else token[0]


def _sole_object(text: str) -> Any:
    found: dict[str, Any] = {}
    at = _skip(_LEADING_TOKENS, text, 0)
    for _ in range(_MAX_REPEATS):
        end = end_of_value(text, at) if text.startswith("{", at) else 0
        if not isinstance(value := read_literal(text[at:end]), dict):
            return UNREADABLE
        if value:  # By its text, since Python takes 1 for True.
            found[json.dumps(value)] = value
        if (at := _skip(_DEBRIS, text, end)) == len(text):
            return next(iter(found.values()), {}) if len(found) < 2 else UNREADABLE
    return UNREADABLE


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    return match.end() if (match := pattern.match(text, at)) else at


def _diagnose(text: str) -> str:
    structure = _STRING.sub("", text)
    left_open = sum(map(structure.count, "{[")) - sum(map(structure.count, "}]"))
    if left_open > MAX_DEPTH or "[" * (MAX_DEPTH + 1) in structure:
        return _too_deep()
    if not text or (left_open > 0 and not text.endswith("}")):
        return CUT_OFF
    return (
        "the arguments are not valid JSON; send one complete JSON object, with each name once "
        "and with plain values rather than expressions"
    )


def _too_deep() -> str:
    return f"the arguments are nested more than {MAX_DEPTH} levels deep"


def _is_too_deep(arguments: dict[str, Any]) -> bool:
    if _FLAT.issuperset(map(type, arguments.values())):
        return False
    level: Any = (arguments,)
    for _ in range(MAX_DEPTH):
        # By identity, so that a value that holds itself twice does not double with each level.
        level = {
            id(item): item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, _CONTAINERS)
        }.values()
        if not level:
            return False
    return True
