"""Makes a value that fits a JSON Schema."""

import math
from collections.abc import Mapping
from typing import Any

from agentguard.arguments.shapes import Shape

_MAX_DEPTH = 16
_TEXTS = {
    "date": "2024-01-15",
    "date-time": "2024-01-15T12:00:00Z",
    "time": "12:00:00",
    "duration": "PT1H",
    "email": "user@example.com",
    "uri": "https://example.com/",
    "hostname": "example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
}
_UUID = "00000000-0000-{}000-8000-000000000000"


def example_of(shape: Shape, root: Mapping[str, Any], depth: int = 0) -> Any:
    """Return the schema's own example or choice, or else the plainest value within its bounds."""
    options = [option for option in shape.options if option.get("type") != "null"]
    if shape.options and (not options or (depth > _MAX_DEPTH // 2 and "null" in shape.types)):
        return None
    option = options[0] if options else {}
    if "const" in option:
        return option["const"]
    if given := option.get("examples") or option.get("enum"):
        return given[0]
    kind = option.get("type", "object" if "properties" in option else "string")
    kind = kind if isinstance(kind, str) else next((k for k in kind if k != "null"), "null")
    if depth > _MAX_DEPTH or kind == "null":
        return None
    chosen = Shape([option], root)
    if kind == "object":
        names = option.get("required", ())
        return {name: example_of(chosen.member(name), root, depth + 1) for name in names}
    if kind == "array":
        count = max(option.get("minItems", 0), chosen.fixed_items, int(depth < 3))
        count = min(count, option.get("maxItems", count))
        return [example_of(chosen.item(at), root, depth + 1) for at in range(count)]
    if kind in ("integer", "number"):
        return _number(option, kind == "integer")
    return False if kind == "boolean" else _text(option)


def _number(rules: Mapping[str, Any], is_whole: bool) -> float:
    low = rules.get("exclusiveMinimum", rules.get("minimum", -math.inf))
    high = rules.get("exclusiveMaximum", rules.get("maximum", math.inf))
    step = rules.get("multipleOf", 1)
    nearest = math.floor(min(max(1, low), high) / step)
    for number in (
        step * max(nearest, 1),
        step * nearest,
        step * (nearest + 1),
        step * (nearest - 1),
    ):
        is_excluded = number in (rules.get("exclusiveMinimum"), rules.get("exclusiveMaximum"))
        if low <= number <= high and not is_excluded:
            return number  # type: ignore[no-any-return]
    return round(low) if is_whole else (low + high) / 2  # type: ignore[no-any-return]


def _text(rules: Mapping[str, Any]) -> str:
    kind: str = rules.get("format", "")
    if kind.startswith("uuid"):
        return _UUID.format(kind[4:] or 4)
    return _TEXTS.get(kind) or ("a" * rules.get("minLength", 1))[: rules.get("maxLength")]
