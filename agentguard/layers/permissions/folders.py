"""The rule for paths."""

import os
from pathlib import PurePath
from typing import Any

from agentguard.errors import ConfigurationError
from agentguard.kit import ToolCall, settings
from agentguard.layers.permissions.rules import Breach, Rule

_MAX_LENGTH = 4096


class Within(Rule):
    """Passes a path inside one of these folders, once links and `..` are resolved.

    The tool gets the resolved path. A relative one starts from the working directory, and the
    folders themselves are resolved once, here.
    """

    rewrites = True

    def __init__(self, *folders: str | os.PathLike[str]) -> None:
        if not folders:
            raise ConfigurationError("Within needs at least one folder")
        for folder in folders:
            if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
                raise settings.invalid("each folder of Within", "a path", folder)
        self.folders = tuple(os.path.realpath(os.path.expanduser(each)) for each in folders)
        self._prefixes = tuple(os.path.normcase(os.path.join(each, "")) for each in self.folders)

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        try:
            path = _resolved(os.fsdecode(value))
        except (OSError, TypeError, ValueError):
            return Breach(value, "is not a path that can be followed")
        judged: Any = path
        if not isinstance(value, str):
            is_bytes, is_path = isinstance(value, bytes), isinstance(value, PurePath)
            judged = os.fsencode(path) if is_bytes else type(value)(path) if is_path else path
        if os.path.normcase(path + os.sep).startswith(self._prefixes):
            return judged
        return Breach(judged, "is outside the folders that are allowed")

    def __repr__(self) -> str:
        return f"Within({', '.join(map(repr, self.folders))})"


def _resolved(path: str) -> str:
    if not 0 < len(path) <= _MAX_LENGTH or "://" in path:
        raise ValueError
    try:
        return os.path.realpath(path, strict=True)
    except (FileNotFoundError, NotADirectoryError):  # The tool may be about to make it.
        resolved = os.path.realpath(path)
    # Without `strict`, a loop of links or an overlong step leaves the links after it unresolved.
    if os.path.realpath(resolved) != resolved:
        raise ValueError
    return resolved
