"""Reads a value that a model got wrong, where it has one reading. A program's gets no such help."""

import logging
import re
from typing import Any, Final

from agentguard.arguments.names import respelt
from agentguard.arguments.problems import Path
from agentguard.arguments.repair import MAX_DEPTH, Repairs, has_type, read_text
from agentguard.arguments.shapes import Shape, json_type
from agentguard.core.call import ToolCall
from agentguard.core.events import emit

LEFT_OUT: Final[Any] = object()

_BLANK = ("", "null", "undefined", "n/a")
_NOTHING = (*_BLANK, "none", "nil")
_ANSWERS = {"yes": True, "no": False}
_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[ _-](?=[^\W\d_])")
_MAY_BE_SEVERAL = re.compile(r"[,;|\n]|^\s*[\[{(]")
_MAX_ID = 10**40


def report(tool_name: str, call: ToolCall | None, repairs: Repairs) -> None:
    """Announce each kind of repair to each parameter. Deeper keys are data, and stay out."""
    for kind, field in dict.fromkeys((kind, path[0] if path else "") for kind, path in repairs):
        emit("call_repaired", call, logging.INFO, tool=tool_name, repair=kind, field=field)


class Intent:
    """One walk over a value that has failed validation. It changes only what cannot be valid."""

    def __init__(self, repairs: Repairs) -> None:
        self._repairs = repairs

    def member(self, value: Any, shape: Shape, path: Path, default: Any) -> Any:
        """Like `value`, for what may be left out. Then it returns `LEFT_OUT`."""
        if _is_left_out(value, shape, default):
            self._repairs.append(("left_out", path))
            return LEFT_OUT
        return self.value(value, shape, path)

    def value(self, value: Any, shape: Shape, path: Path = ()) -> Any:
        """Return the value as it was meant."""
        if _is_unknowable(value, shape) or len(path) > MAX_DEPTH:
            return value
        if isinstance(value, str) and (read := read_text(value, shape)) is not value:
            self._repairs.append(("text", path))
            value = read
        if not _fits(value, shape):
            kind, meant = self._reading(value, shape, path)
            if kind:
                self._repairs.append((kind, path))
                return meant
        if isinstance(value, dict) and "object" in shape.types:
            return self._members(value, shape, path)
        if isinstance(value, list) and "array" in shape.types:
            return [self.value(item, shape.item(at), (*path, at)) for at, item in enumerate(value)]
        return value

    def _members(self, value: dict[Any, Any], shape: Shape, path: Path) -> dict[Any, Any]:
        is_misnamed = shape.is_closed or not shape.properties - shape.optional <= value.keys()
        if path and is_misnamed and (renamed := respelt(value, shape.properties)) is not value:
            self._repairs.append(("name", path))
            value = renamed
        members = {}
        for key, sent in value.items():
            inner, place = shape.member(key), (*path, key if key in shape.properties else "*")
            if key in shape.optional:
                meant = self.member(sent, inner, place, _default_of(inner))
            else:
                meant = self.value(sent, inner, place)
            if meant is not LEFT_OUT:
                members[key] = meant
        return members

    def _reading(self, value: Any, shape: Shape, path: Path) -> tuple[str, Any]:
        """Return the kind of repair and its result, or no kind if there is not exactly one."""
        if isinstance(value, str) and _word(value) in _NOTHING:
            return ("left_out", None) if "null" in shape.types else ("", value)
        readings = [("spelling", meant) for meant in _respellings(value, shape)]
        if not readings and (items := _as_items(value, shape)):
            meant = [self.value(item, shape.item(0), (*path, 0)) for item in items]
            readings += [("list", meant)] * all(_fits(item, shape.item(0)) for item in meant)
        if not readings and (inside := _held_by(value)) is not None:
            single = self.value(inside, shape, (*path, 0))
            readings += [("wrapper", single)] * _fits(single, shape)
        return readings[0] if len(readings) == 1 else ("", value)


def _default_of(shape: Shape) -> Any:
    """An enum's default may be any of its members, if the schema does not say."""
    defaults = (option["default"] for option in shape.options if "default" in option)
    return next(defaults, LEFT_OUT if shape.choices else None)


def _is_unknowable(value: Any, shape: Shape) -> bool:
    return shape.is_open or shape.reads_itself or json_type(value) is None


def _fits(value: Any, shape: Shape) -> bool:
    """False only if the value is certainly not valid here."""
    if _is_unknowable(value, shape):
        return True
    if isinstance(value, str):
        if (shape.is_formatted and _word(value) in _NOTHING) or not (
            value or shape.takes_empty_text
        ):
            return False
        return shape.takes_any_text or value in shape.choices
    return has_type(value, shape) or (
        isinstance(value, float) and value.is_integer() and shape.takes_numbers
    )


def _word(text: str) -> str:
    return text.strip().casefold() if len(text) < 100 else text


def _is_left_out(value: Any, shape: Shape, default: Any) -> bool:
    if _fits(value, shape):
        return False
    if type(value) is type(default) and value == default:  # Schemas do break their own rules.
        return True
    if not isinstance(value, str) or read_text(value, shape) is not value:
        return False
    # To `compression="gzip"`, "none" asks for something else than the default.
    words = _NOTHING if default is None else ("",) if "null" in shape.types else _BLANK
    return _word(value) in words


def _respellings(value: Any, shape: Shape) -> list[Any]:
    if type(value) is int and abs(value) < _MAX_ID:  # A fraction may have lost a last zero.
        is_text = str(value) in shape.choices or (shape.takes_any_text and not shape.is_formatted)
        is_flag = "boolean" in shape.types and value in (0, 1)
        return [*[str(value)] * is_text, *[bool(value)] * is_flag]
    if not isinstance(value, str):
        return []
    word = _word(value).strip("'\"`")
    spelling = _BETWEEN_WORDS.sub("", word)
    choices = dict.fromkeys(choice for choice in shape.choices if isinstance(choice, str))
    found: list[Any] = [c for c in choices if _BETWEEN_WORDS.sub("", c.casefold()) == spelling]
    return [*found, _ANSWERS[word]] if "boolean" in shape.types and word in _ANSWERS else found


def _as_items(value: Any, shape: Shape) -> list[Any]:
    """Return the items of the list that a value which is no list stands for."""
    if "array" not in shape.types or shape.fixed_items or value is None:
        return []
    item = shape.item(0)
    if isinstance(value, dict):
        is_one = "object" in item.types and value
        return [value] if is_one and (not item.properties or item.properties & value.keys()) else []
    if not isinstance(value, str) or value in item.choices or not _MAY_BE_SEVERAL.search(value):
        return [value]
    if value.lstrip().startswith("{"):
        return [value] if item.types == {"object"} else []
    # "Paris, France" may be one item or two, and so may "1,000". Members of an enum cannot.
    return value.split(",") if item.choices and item.types == {"string"} else []


def _held_by(value: Any) -> Any:
    """Return what a list of one item, or an object such as `{"value": ...}`, holds."""
    if isinstance(value, list):
        return value[0] if len(value) == 1 else None
    if isinstance(value, dict):
        is_type = value.get("type") in ("string", "integer", "number", "boolean", "array")
        keys = value.keys() - {"type"} if is_type else set(value)
        if len(keys) == 1 and keys <= {"value", "item", "items"}:
            return value[keys.pop()]
    return None
