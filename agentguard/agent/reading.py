"""Reads a value out of text as models really write it, if the text has only one reading."""

import re
from collections.abc import Mapping
from typing import Any

from agentguard.arguments.literals import UNREADABLE, read_literal
from agentguard.arguments.problems import type_name
from agentguard.arguments.repair import MAX_DEPTH
from agentguard.errors import ValidationError

MAX_TEXT_LENGTH = 1_000_000
CUT_OFF = "the text of the arguments was cut off; send the whole call again, shorter if need be"

_FENCE = "```"
_LANGUAGE = re.compile(r"(?:json[5c]?|python3?|py|javascript|js|text|tool_\w+)\b", re.IGNORECASE)
_STRING = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", re.DOTALL)
_MAX_ENCODINGS = 3
_CONTAINERS = (dict, list, tuple)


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


def read_arguments(tool_name: str, sent: Any) -> dict[str, Any]:
    """Return the arguments by name, from an object or from the model's text.

    Raises:
        ValidationError: They are unreadable, cut off, too large or no object.
    """
    value = sent.decode(errors="replace") if isinstance(sent, bytes) else sent
    may_be_deep = True
    for _ in range(_MAX_ENCODINGS):
        if not isinstance(value, str):
            break
        text, value = value, _read_text(tool_name, value)
        may_be_deep = text.count("{") + text.count("[") + text.count("(") > MAX_DEPTH
    if value is None:
        return {}
    if not isinstance(value, Mapping):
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


def _read_text(tool_name: str, text: str) -> Any:
    if len(text) > MAX_TEXT_LENGTH:
        limit = f"{MAX_TEXT_LENGTH:,}"
        raise unreadable(tool_name, f"the arguments are longer than the limit, {limit} characters")
    value = read_value(text)
    if value is not UNREADABLE:
        return value
    inside = unfenced(text)
    if inside or text.count(_FENCE) == 1:  # A fence that only opens was cut off.
        raise unreadable(tool_name, _diagnose(inside))
    return None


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
