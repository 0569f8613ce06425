"""Baselines as JSON that people can review."""

import json
from collections.abc import Mapping
from math import ceil, floor, log10
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic

from agentguard.errors import ConfigurationError
from agentguard.verification import values
from agentguard.verification.baseline import Baseline
from agentguard.verification.scale import Scale
from agentguard.verification.shape import Shape

MIN_SEEN = 3
"""Responses that an optional field needs to be exported. A rarer key may be someone's data."""

_Exponent = Annotated[float, pydantic.Field(ge=-300, le=300)]


class _Part(pydantic.BaseModel, extra="forbid"):
    """A misspelt key in an edited file is an error, and not a check silently lost."""


class _Scale(_Part):
    powers_of_ten: tuple[_Exponent, _Exponent]
    widened: pydantic.NonNegativeInt = 0
    has_zero: bool = False


class _Shape(_Part):
    types: list[Literal[values.KINDS]]  # type: ignore[valid-type]
    seen: pydantic.NonNegativeInt
    optional: bool = False
    since: pydantic.NonNegativeInt = 0
    scale: _Scale | None = None
    variants: list[int] = []
    is_map: bool = False
    fields: dict[str, "_Shape"] = {}
    items: "_Shape | None" = None
    entries: "_Shape | None" = None


class _Tool(_Part):
    accepted: list[str]
    forms: dict[str, _Shape]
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
            if child.seen >= MIN_SEEN or (key in shape.required and not child.since)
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


def load(source: str | PathLike[str] | Mapping[str, Any]) -> dict[str, Baseline]:
    """Read baselines from a file, or from what `dump` returned."""
    if not isinstance(source, str | PathLike | Mapping):
        raise ConfigurationError("baseline must be a path, or what export_baseline() returned")
    try:
        data = source if isinstance(source, Mapping) else json.loads(Path(source).read_bytes())
        tools = _File.model_validate(data).tools
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "its top level"
        cause = f"at {where}: {problem['msg']}"
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    else:
        return {name: _load_tool(tool) for name, tool in tools.items()}
    raise ConfigurationError(f"The baseline cannot be loaded ({cause}). Fix it or save it again.")


def _load_tool(tool: _Tool) -> Baseline:
    baseline = Baseline(
        shapes={form: _load_shape(shape, "") for form, shape in tool.forms.items()},
        accepted=set(tool.accepted) & tool.forms.keys(),
        latency=_load_scale(tool.latency_ms),
        timed=tool.timed,
    )
    baseline.room -= sum(shape.size() for shape in baseline.shapes.values())
    return baseline


def _load_shape(saved: _Shape, path: str) -> Shape:
    shape = Shape(
        path=path,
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
