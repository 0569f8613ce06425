"""Runs recorded calls against today's tools, and reports changes in the shape of their results."""

import asyncio
import contextlib
import inspect
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import SkipTest

from agentguard._support.redaction import REDACTED, printable
from agentguard._support.values import NO_VALUE
from agentguard.core import settings
from agentguard.core.sync import run_sync
from agentguard.errors import ConfigurationError
from agentguard.observability.endings import SUCCEEDED
from agentguard.observability.payloads import OMITTED, safe_copy
from agentguard.observability.trace import open_trace
from agentguard.observability.trace_format import VERSION, TraceError
from agentguard.sessions import session
from agentguard.testing.shapes import shape_changes
from agentguard.testing.swapping import find_tool, override


class ReplayCase:
    """One recorded call that succeeded.

    Attributes:
        tool_name: The tool's name.
        arguments: As recorded.
        recorded: The result as recorded.
    """

    def __init__(self, function: Callable[..., Any], call: dict[str, Any], number: int) -> None:
        self.tool_name: str = call["tool"]
        self.arguments: dict[str, Any] = call["arguments"]
        self.recorded = call["result"]
        self._function, self._call, self._number = function, call, number
        self._tool = find_tool(function)

    def check(self, *, ignore: str | Sequence[str] = ()) -> None:
        """Make the call again, through the tool's layers but without its cache and fallbacks.

        Args:
            ignore: Paths, such as `"result.items[].meta"`, at or under which shape may change.

        Raises:
            AssertionError: The shape of the result has changed. It lists each change.
            SkipTest: The arguments were not recorded whole. Test runners report a skip.
        """
        __tracebackhide__ = True
        (asyncio.run if self._tool.is_async else run_sync)(self.acheck(ignore=ignore))

    async def acheck(self, *, ignore: str | Sequence[str] = ()) -> None:
        """Like `check`, on the running event loop."""
        __tracebackhide__ = True
        today = safe_copy(await self._run())
        ignored = tuple(f"{path}{mark}" for path in settings.several(ignore) for mark in ".[")
        changes = [
            f"  {path} {change}"
            for path, change in shape_changes([self.recorded], [today], "result")
            if not f"{path}.".startswith(ignored)
        ]
        if changes:
            raise AssertionError("\n".join([f"{self!r} has changed shape:", *changes]))

    def __str__(self) -> str:
        return f"{self.tool_name}-{self._number}"

    def __repr__(self) -> str:
        given = ", ".join(f"{name}={value!r}" for name, value in self.arguments.items())
        return printable(f"{self.tool_name}({given})")

    async def _run(self) -> Any:
        args, kwargs = self._bound()
        in_session = self._call.get("session")
        with (
            session(tenant=self._call.get("tenant")) if in_session else contextlib.nullcontext(),
            override(self._function, cache=None, fallback=None),
        ):
            value = self._function(*args, **kwargs)
            if not self._tool.is_stream:
                return await value if self._tool.is_async else value
            items = [item async for item in value] if self._tool.is_async else list(value)
        return items[-1] if items else NO_VALUE

    def _bound(self) -> tuple[list[Any], dict[str, Any]]:
        if not _is_whole(self.arguments):
            raise SkipTest(f"the arguments of {self} were redacted or cut short in the recording")
        parameters = inspect.signature(self._function).parameters
        needed = [name for name in self._tool.parameters.hidden if name in parameters]
        keywords = getattr(self._function, "keywords", {})
        if missing := [name for name in needed if name not in keywords]:
            raise SkipTest(f"'{self.tool_name}' needs '{missing[0]}'; bind it, or use a partial")
        kwargs, args = dict(self.arguments), []
        has_more = any(p.kind is p.VAR_POSITIONAL for p in parameters.values())
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                args += kwargs.pop(name, ())
                break
            if has_more or parameter.kind is parameter.POSITIONAL_ONLY:
                value = kwargs.pop(name, parameter.default)
                args += [] if value is parameter.empty else [value]
        return args, kwargs


def replay_cases(
    trace: str | os.PathLike[str],
    tools: Iterable[Callable[..., Any]],
    *,
    also: str | Sequence[str] = (),
    limit: int = 20,
) -> list[ReplayCase]:
    """Return a case for each recorded call that is safe to make again. None of them runs yet.

    Args:
        trace: A trace with arguments and results, or its export in a `.jsonl` file.
        tools: Today's guarded functions. Those not marked `idempotent=True` are left out.
        also: The names of tools to replay even though they are not marked.
        limit: The most cases for each tool: its latest calls with distinct arguments.

    Raises:
        ConfigurationError: The file is no trace, or it holds nothing to replay.
    """
    functions = {find_tool(function).name: function for function in tools}
    named, limit = set(settings.several(also)), settings.count("limit", limit)
    if unknown := named - functions.keys():
        raise settings.invalid("each of also", "the name of one of the tools", unknown.pop())
    safe = [name for name, tool in functions.items() if name in named or find_tool(tool).idempotent]
    if not safe:
        raise ConfigurationError("no tool is marked idempotent=True, or named in also=, to replay")
    try:
        cases = [
            ReplayCase(functions[name], call, number)
            for name, calls in _latest_first(Path(trace), safe)
            for number, call in enumerate(_distinct(calls, limit), 1)
        ]
    except TraceError as error:
        raise ConfigurationError(str(error)) from None
    if not cases:  # An empty list of parameters would pass for a green test.
        raise ConfigurationError(
            f"'{trace}' has no successful call of {', '.join(safe)} with its arguments and result; "
            "record with Recorder(path, arguments=True, results=True)"
        )
    return cases


def _latest_first(path: Path, names: list[str]) -> Iterator[tuple[str, Iterable[Any]]]:
    """Yield each tool's name with its calls."""
    if path.suffix.lower() == ".jsonl":
        calls = _read_export(path)
        yield from ((name, [call for call in calls if call["tool"] == name]) for name in names)
        return
    with open_trace(path) as trace:
        for name in names:
            yield name, trace.only(tool=name).calls("AND result NOTNULL ORDER BY rowid DESC")


def _distinct(calls: Iterable[dict[str, Any]], limit: int) -> list[dict[str, Any]]:
    """Return the first calls that the tool itself answered, reversed. Whole ones are preferred."""
    whole: dict[str, dict[str, Any]] = {}
    partial: dict[str, dict[str, Any]] = {}
    for call in calls:
        is_own_answer = call["outcome"] == SUCCEEDED and not call.get("code")
        if is_own_answer and {"arguments", "result"} <= call.keys():
            kept = whole if _is_whole(call["arguments"]) else partial
            if len(kept) < limit:
                kept.setdefault(json.dumps(call["arguments"], sort_keys=True), call)
        if len(whole) == limit:
            break
    return [*whole.values(), *partial.values()][:limit][::-1]


def _read_export(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise TraceError(f"cannot read '{path}' as UTF-8 text: {error}") from None
    calls: list[Any] = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {"version": VERSION, "type": ""}
        except ValueError:
            record = None
        match record:
            case {"version": version} if version != VERSION:
                raise TraceError(
                    f"line {number} of '{path}' is of format {version!r}, not {VERSION}"
                )
            case {"version": _, "type": "call", "tool": str(), "outcome": str()}:
                calls.append(record)
            case {"version": _, "type": "event" | ""}:
                pass
            case _:
                raise TraceError(f"line {number} of '{path}' is not from `agentguard export`")
    return calls[::-1]


def _is_whole(arguments: Any) -> bool:
    text = json.dumps(arguments)
    return OMITTED not in text and REDACTED not in text
