"""Which tools may run in a session."""

from collections.abc import Iterable
from typing import Any, NoReturn

from agentguard.core import settings
from agentguard.core.tool import Tool
from agentguard.errors import PermissionDeniedError


class ToolList:
    """Tools by name, by the id of their guard, or as the plain function that was guarded."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._names: set[str] = set()
        self._ids: set[str] = set()
        self._functions: list[Any] = []
        for entry in entries:
            if isinstance(entry, Tool):
                self._ids.add(entry.id)
            elif isinstance(entry, str):
                self._names.add(entry)
            elif callable(entry):
                self._functions.append(entry)
            else:
                raise settings.invalid("each of tools", "a name or a function", entry)

    def __contains__(self, tool: Tool) -> bool:
        return tool.name in self._names or tool.id in self._ids or tool.function in self._functions


async def refuse_unlisted(call: Any) -> NoReturn:
    """The whole chain of a tool that its session does not allow."""
    raise PermissionDeniedError(
        f"'{call.tool_name}' is not among this session's tools", tool_name=call.tool_name
    )
