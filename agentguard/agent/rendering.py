"""Writes a tool's result for a model: text as it is, and the rest as compact JSON."""

import dataclasses
import itertools
from collections import UserString
from collections.abc import Mapping, Sequence, Set, ValuesView
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from agentguard._support.frameworks import lineage
from agentguard.agent.media import SHORTEST_ENCODED, Attachment, Media
from agentguard.agent.observation import render

_MAX_DEPTH = 64
# NumPy and pandas, Polars, Arrow, rows and named tuples, and MCP's helpers.
_CONVERTERS = ("tolist", "to_dicts", "to_pylist", "_asdict", "to_image_content", "to_audio_content")
_SCALARS = frozenset({int, float, bool, type(None)})
_ATOMS = _SCALARS | {str}
_SIGNS_OF_MEDIA = ('"mime', '"base64"', '"blob":', '"_meta":', "\\u0000", "%PDF-")


def written(value: Any) -> tuple[str, tuple[Attachment, ...]]:
    """Return the result's text, and the images and files for which that text has only a note."""
    if type(value) is str and len(value) < SHORTEST_ENCODED:
        return value, ()
    media = Media()
    try:
        text = str.__str__(value) if isinstance(value, str) else _text_of(value, media)
    except Exception:  # A circular value, for one. The tool has acted, so this is no failure.
        text = render(value)
    return media.of_text(text), tuple(media.attachments)


def _text_of(value: Any, media: Media) -> str:
    if type(value) in _SCALARS:
        return to_json(value).decode()
    if not _holds_named_tuples(value) and not isinstance(value, (bytes, bytearray)):
        try:  # Most results are plain data, for which pydantic is many times as fast.
            text = to_json(value).decode()
            if not any(map(text.__contains__, _SIGNS_OF_MEDIA)):
                return text
        except ValueError:
            pass
    plain = _Plain(media).of(value)
    return plain if isinstance(plain, str) else to_json(plain, fallback=str).decode()


def _holds_named_tuples(value: Any, depth: int = 3) -> bool:
    """Pydantic would drop their names. The first row of a list stands for all of them."""
    if isinstance(value, dict):
        inside: Any = itertools.islice(value.values(), 20)
    elif type(value) in (list, tuple):
        inside = value[:1]
    else:
        return hasattr(value, "_asdict")
    for item in inside if depth else ():
        if type(item) not in _ATOMS and _holds_named_tuples(item, depth - 1):
            return True
    return False


class _Plain:
    """Turns a value into what JSON can hold. No library is imported to recognise its types."""

    def __init__(self, media: Media) -> None:
        self._media = media
        self._around: set[int] = set()

    def of(self, value: Any) -> Any:
        if type(value) in _ATOMS or isinstance(value, str):
            return value
        if id(value) in self._around or len(self._around) > _MAX_DEPTH:
            return "[circular, or nested too deeply]"
        self._around.add(id(value))
        try:
            return self._converted(value)
        finally:
            self._around.discard(id(value))

    def _converted(self, value: Any) -> Any:
        if isinstance(value, bytes | bytearray | memoryview):
            return self._media.of_bytes(bytes(value))
        if isinstance(value, Mapping):
            members = ((self._key(key), self.of(item)) for key, item in value.items())
            return self._media.of_block(value) or dict(members)
        if (simpler := self._simpler(value)) is not value:
            return self.of(simpler)
        if isinstance(value, Sequence | Set | ValuesView) and not isinstance(value, UserString):
            return [self.of(item) for item in value]
        return value

    def _key(self, key: Any) -> Any:
        plain = self.of(key)
        return str(key) if isinstance(plain, list | dict) else plain

    def _simpler(self, value: Any) -> Any:
        cls: type = type(value)
        names = lineage(cls)
        if "pandas.DataFrame" in names:
            return _table(value)
        if "pandas.Series" in names:
            return _table(value.to_frame(name="value" if value.name is None else value.name))
        if "pandas.NaTType" in names or "pandas.NAType" in names:
            return None
        if "PIL.Image" in names:
            return self._media.of_picture(value)
        if "mcp_types.TextContent" in names:
            return value.text
        if isinstance(value, BaseModel):
            return value.model_dump(by_alias=True, warnings=False)
        if "numpy.datetime64" in names or "numpy.timedelta64" in names:
            return str(value)
        if "numpy.ndarray" in names and value.dtype.kind in "Mm":  # Its list would hold numbers.
            return value.astype(str).tolist()
        if "sqlite3.Row" in names:
            return dict(value) if len(set(value.keys())) == len(value) else tuple(value)
        for method in _CONVERTERS:
            if callable(getattr(cls, method, None)):
                return getattr(value, method)()
        if dataclasses.is_dataclass(cls):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(cls)}
        return value


def _table(frame: Any) -> dict[str, Any]:
    """Name the columns once. The index is a column too, unless it only counts the rows."""
    if any(frame.index.names) or frame.index.tolist() != list(range(len(frame))):
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return {"columns": frame.columns.tolist(), "rows": cells.to_numpy().tolist()}
