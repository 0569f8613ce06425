"""Baselines as JSON that people can review."""

import json
from collections.abc import Iterator, Mapping
from math import ceil, floor, log10
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from agentguard.errors import ConfigurationError
from agentguard.verification import forms, values
from agentguard.verification.baseline import Baseline
from agentguard.verification.baseline_lines import Place, line_of, repeated_key
from agentguard.verification.scale import Scale
from agentguard.verification.shape import Shape

MIN_SEEN = 3
"""Responses that an optional field needs to be exported. A rarer key may be someone's data."""

_Exponent = Annotated[float, pydantic.Field(ge=-300, le=300)]
_Form = Annotated[str, pydantic.AfterValidator(lambda form: _known_form(form))]
_PARTS = {
    "fields": values.OBJECT,
    "entries": values.OBJECT,
    "items": values.LIST,
    "scale": values.NUMBER,
}
"""The type that each part of a shape describes."""


class _Part(pydantic.BaseModel, extra="forbid"):
    """A misspelt key in an edited file is an error, and not a check silently lost."""


class _Scale(_Part):
    powers_of_ten: tuple[_Exponent, _Exponent]
    widened: pydantic.NonNegativeInt = 0
    has_zero: bool = False


class _Shape(_Part):
    types: list[Literal[values.KINDS]]  # type: ignore[valid-type]
    seen: pydantic.NonNegativeInt = 0
    optional: bool = False
    since: pydantic.NonNegativeInt = 0
    scale: _Scale | None = None
    variants: list[int] = []
    is_map: bool = False
    fields: dict[str, "_Shape"] = {}
    items: "_Shape | None" = None
    entries: "_Shape | None" = None


class _Tool(_Part):
    accepted: list[_Form]
    forms: dict[_Form, _Shape]
    timed: pydantic.NonNegativeInt = 0
    latency_ms: _Scale | None = None


class _File(_Part):
    version: Literal[1]
    tools: dict[str, _Tool]


def dump(baselines: Mapping[str, Baseline]) -> dict[str, Any]:
    tools = {
        name: _Tool(
            accepted=sorted(baseline.accepted),
            forms={form: _dump_shape(shape) for form, shape in sorted(baseline.shapes.items())},
            timed=baseline.timed,
            latency_ms=_dump_scale(baseline.latency),
        )
        for name, baseline in sorted(baselines.items())
    }
    return _File(version=1, tools=tools).model_dump(mode="json", exclude_defaults=True)


def _dump_shape(shape: Shape, optional: bool = False) -> _Shape:
    return _Shape(
        types=sorted(shape.kinds),
        seen=shape.seen,
        optional=optional,
        since=0 if optional else shape.since,
        scale=None if shape.is_id() else _dump_scale(shape.scale),
        variants=sorted(shape.variants),
        is_map=shape.is_map,
        fields={
            key: _dump_shape(child, key not in shape.required)
            for key, child in sorted(shape.fields.items())
            if child.seen >= MIN_SEEN
            or child.is_declared
            or (key in shape.required and not child.since)
        },
        items=_dump_shape(shape.items) if shape.items else None,
        entries=_dump_shape(shape.entries) if shape.entries else None,
    )


def _dump_scale(scale: Scale) -> _Scale | None:
    if not scale.high:
        return None
    # Rounded outwards, so that the file gives away no one's salary.
    low, high = (min(max(10 * log10(size), -3000), 3000) for size in (scale.low, scale.high))
    powers = (floor(low) / 10, ceil(high) / 10)
    return _Scale(powers_of_ten=powers, widened=scale.widened, has_zero=scale.has_zero)


def read(source: str | PathLike[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Check a baseline file, or what `dump` returned, and return a copy for `load`."""
    if not isinstance(source, str | PathLike | Mapping):
        raise ConfigurationError("baseline must be a path, or what export_baseline() returned")
    text, data = "", source
    try:
        if not isinstance(source, Mapping):
            content = Path(source).read_bytes()
            data = json.loads(text := content.decode(json.detect_encoding(content)))
        checked = _File.model_validate(data)
        twice = repeated_key(text)
        fault = (twice, "it is given twice") if twice else next(_contradictions(checked), None)
        if fault is None:
            return checked.model_dump(exclude_defaults=True)
    except pydantic.ValidationError as error:
        # A misspelt key is also a missing one, and its own line is the one to show.
        problem = min(error.errors(), key=lambda problem: problem["type"] == "missing")
        place = tuple(step for step in problem["loc"] if step != "[key]")
        fault = place, problem["msg"].removeprefix("Value error, ")
    except (OSError, ValueError, RecursionError) as error:
        raise _refusal(str(error)) from None
    line = f"line {line_of(text, fault[0])}, " if text else ""
    raise _refusal(f"{line}at {'.'.join(map(str, fault[0])) or 'its top level'}: {fault[1]}")


def _refusal(cause: str) -> ConfigurationError:
    return ConfigurationError(f"The baseline cannot be loaded ({cause}). Fix it or save it again.")


def _known_form(form: str) -> str:
    if form not in forms.KIND_OF:
        raise ValueError(f"{form!r} is not a form; the forms are {sorted(forms.KIND_OF)}")
    return form


def _contradictions(file: _File) -> Iterator[tuple[Place, str]]:
    """Yield each place that could not do what it says."""
    for name, tool in file.tools.items():
        for form, shape in tool.forms.items():
            place, kind = ("tools", name, "forms", form), forms.KIND_OF[form]
            if set(shape.types) != {kind}:
                yield (*place, "types"), f'it must be ["{kind}"]; add other forms to "accepted"'
            yield from _contradictions_in(shape, _load_shape(shape, ""), place, is_field=False)


def _contradictions_in(
    saved: _Shape, shape: Shape, place: Place, is_field: bool
) -> Iterator[tuple[Place, str]]:
    if not saved.types:
        yield (*place, "types"), "at least one type is needed"
    if saved.optional and not is_field:
        yield (*place, "optional"), 'only a field can be optional; "null" allows a null'
    if saved.is_map and saved.fields:
        yield (*place, "is_map"), 'a map has "entries" and no "fields"'
    if saved.scale and shape.is_id():
        yield (*place, "scale"), "the scale of an id is never checked"
    for part, kind in _PARTS.items():
        if getattr(saved, part) and kind not in saved.types:
            yield (*place, part), f'it needs "{kind}" among the "types"; add that or remove this'
    for key, child in saved.fields.items():
        yield from _contradictions_in(child, shape.fields[key], (*place, "fields", key), True)
    for part in ("items", "entries"):
        if child := getattr(saved, part):
            yield from _contradictions_in(child, getattr(shape, part), (*place, part), False)


def load(checked: Mapping[str, Any]) -> dict[str, Baseline]:
    """Build baselines from what `read` returned."""
    return {name: _load_tool(tool) for name, tool in _File.model_validate(checked).tools.items()}


def _load_tool(tool: _Tool) -> Baseline:
    # A form that is accepted and not described may hold anything.
    open_forms = {form: _Shape(types=[forms.KIND_OF[form]]) for form in tool.accepted}
    baseline = Baseline(
        shapes={form: _load_shape(shape, "") for form, shape in (open_forms | tool.forms).items()},
        accepted=set(tool.accepted),
        latency=_load_scale(tool.latency_ms),
        timed=tool.timed,
        is_declared=bool(tool.forms or tool.accepted),
    )
    baseline.room -= sum(shape.size() for shape in baseline.shapes.values())
    return baseline


def _load_shape(saved: _Shape, path: str) -> Shape:
    shape = Shape(
        path=path,
        is_declared=True,
        seen=saved.seen,
        since=saved.since,
        kinds=frozenset(saved.types),
        required=frozenset(key for key, child in saved.fields.items() if not child.optional),
        is_map=saved.is_map,
        scale=_load_scale(saved.scale),
        variants=frozenset(saved.variants),
        items=_load_shape(saved.items, f"{path}[]") if saved.items else None,
    )
    shape.fields = {key: _load_shape(s, shape.field_path(key)) for key, s in saved.fields.items()}
    shape.entries = _load_shape(saved.entries, shape.field_path("*")) if saved.entries else None
    return shape


def _load_scale(saved: _Scale | None) -> Scale:
    if saved is None:
        return Scale()
    low, high = sorted(10**power for power in saved.powers_of_ten)
    return Scale(low, high, saved.widened, saved.has_zero)
