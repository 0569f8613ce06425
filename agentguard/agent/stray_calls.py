"""Finds the tool calls that a server has left in a reply's text."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from agentguard.agent.reading import MAX_TEXT_LENGTH, end_of_value, read_value, unfenced
from agentguard.agent.replies import ModelReply, ToolRequest

_NAME_KEYS = ("name", "action", "tool", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "action_input", "args", "input", "tool_input")
_ENVELOPES = ("tool_call", "function_call", "function")
_MARKER = re.compile(
    r"(?:^|(?<=[.!] )|(?<=[.!]))(?:<tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=)",
    re.MULTILINE,
)
_BETWEEN = re.compile(r"(?:[\s;]|</?tool_call>|\[TOOL_CALLS\]|<\|\w{1,20}\|>)*+")
_FUNCTION = re.compile(r"<function=([^<>\n]{1,200})>")
_NAMED = re.compile(r"([\w.-]{1,200})(?:\[ARGS\])?(?=\{)")
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]{1,200})>\n?(.*?)\n?</parameter>", re.DOTALL)
_UNREADABLE = "Your tool call could not be read, and did not run. Make the call again."


def with_stray_calls(reply: ModelReply, is_tool: Callable[[str], Any]) -> ModelReply:
    """Return the reply with the calls that make up its text, or that end it in a template's tags.

    A call in a fence or a quotation among other words is only being spoken of.
    """
    if len(reply.text) > MAX_TEXT_LENGTH:
        return reply
    text = reply.text.strip()
    if text.startswith("```") and text.endswith("```"):
        text = unfenced(text)
    if text.startswith(("{", "[")) and not _MARKER.match(text):
        calls = _calls_in(text, 0)
        is_meant = calls and all(is_tool(call.name) for call in calls)
        return replace(reply, text="", tool_calls=calls) if is_meant else reply
    if (marker := _MARKER.search(text)) is None:
        return reply
    before = text[: marker.start()]
    if before.count("```") % 2 or before.rpartition("\n")[2].lstrip().startswith(">"):
        return reply
    if calls := _calls_in(text, marker.start()):
        return replace(reply, text=before.strip(), tool_calls=calls)
    return replace(reply, problem=_UNREADABLE)


def call_spelt_by(value: Any) -> ToolRequest | None:
    """Return the call, if the value is an object with a tool's name, its arguments and no more."""
    if not isinstance(value, dict):
        return None
    members = {key: item for key, item in value.items() if key not in ("type", "id")}
    match list(members.items()):
        case [(key, dict(inside))] if key in _ENVELOPES:
            return call_spelt_by(inside)
    names = [members[key] for key in _NAME_KEYS if key in members]
    arguments = [members[key] for key in _ARGUMENT_KEYS if key in members]
    if len(names) != 1 or not isinstance(names[0], str) or len(members) != 1 + len(arguments[:1]):
        return None
    return ToolRequest(names[0], arguments[0] if arguments else None)


def _calls_in(text: str, at: int) -> list[ToolRequest]:
    """Return the calls from `at` on, or none if anything else stands there too."""
    is_tagged = _MARKER.match(text, at) is not None
    calls: list[ToolRequest | None] = []
    while (between := _BETWEEN.match(text, at)) and (at := between.end()) < len(text):
        if opening := _FUNCTION.match(text, at):
            if (end := text.find("</function>", at)) < 0:
                return []
            calls.append(ToolRequest(opening[1], _parameters(text[opening.end() : end])))
            at = end + len("</function>")
            continue
        named = _NAMED.match(text, at) if is_tagged else None
        at = named.end() if named else at
        if text[at] not in "{[" or not (end := end_of_value(text, at)):
            return []
        if named:
            calls.append(ToolRequest(named[1], text[at:end]))
        else:
            value = read_value(text[at:end])
            calls += map(call_spelt_by, value if isinstance(value, list) else [value])
        at = end
    # With no tag, {"name": "search"} may as well be an answer.
    whole = [call for call in calls if call and (is_tagged or call.arguments is not None)]
    return whole if len(whole) == len(calls) else []


def _parameters(body: str) -> Any:
    """Return the members of Qwen's XML form, or else the text, for the dispatch to read."""
    members: dict[str, str] = {}
    at = 0
    while (member := _PARAMETER.match(body, at)) and member[1] not in members:
        members[member[1]], at = member[2], member.end()
    return body if body[at:].strip() else members
