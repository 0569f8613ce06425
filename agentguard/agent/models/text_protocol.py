"""Reads a reply in the Thought / Action / Final Answer protocol."""

import re
from collections.abc import Mapping
from typing import Any

from agentguard.agent.reading import MAX_TEXT_LENGTH, read_value, unfenced
from agentguard.agent.replies import ModelReply, ToolRequest
from agentguard.arguments.literals import UNREADABLE

FORMAT = """To use a tool, write these three lines and then stop. An Observation will follow.
Thought: why
Action: the tool's name
Action Input: its arguments, as one JSON object

To finish, which you may do at once if no tool is needed or none can help, write:
Thought: why
Final Answer: your answer"""

# A label begins a line, perhaps in Markdown and with a number. Two of them are so unlike prose
# that they count in the middle of a line too.
_LABEL = re.compile(
    r"(?:^[ \t>#*_-]{0,12}(?i:(thought|action[ _]?input|action|observation|final[ _]?answer))"
    r"|(?<=[ .*])(Action Input|Final Answer))"
    r" ?\d{0,3}[*_]{0,2} ?[:\uff1a](?:\*\*|__)?",
    re.MULTILINE,
)
_NAME = re.compile(r"""[`*"'\[]{0,4}([\w.-]{1,200})[`*"'\]]{0,4}""")
_NOTHING = frozenset({"", "none", "null", "n/a", "no action", "final answer"})


def parse(text: str, sole_parameters: Mapping[str, str], cut_off: bool = False) -> ModelReply:
    """Return the one action or the final answer in `text`, or a reply with a `problem`.

    `sole_parameters` names, for each tool that has one, the parameter that bare text is for.
    """
    if len(text) > MAX_TEXT_LENGTH:
        return _unreadable("", f"It is longer than {MAX_TEXT_LENGTH:,} characters.")
    text = _without_wrapping(text)
    if not text:
        return ModelReply()
    sections = _sections(text)
    for position, (label, start, end) in enumerate(sections):
        later = [section[0] for section in sections[position + 1 : position + 3]]
        if label == "observation":
            return _unreadable(text, "It has an Observation, which only a tool can give.")
        if label == "finalanswer":
            if {"action", "actioninput"} <= {section[0] for section in sections[position:]}:
                return _unreadable(text, "It has both a Final Answer and an Action.")
            return ModelReply(text[start:].strip(), native={"text": text})
        if label == "action" and text[start:end].strip(" \t\r\n.`*").lower() not in _NOTHING:
            written = None
            if later[:1] == ["actioninput"]:
                written = text[sections[position + 1][1] : sections[position + 1][2]].strip()
            action = text[start:end].strip()
            stop = end if written is None else sections[position + 1][2]
            call = _call(action, written, sole_parameters, cut_off and stop == len(text))
            if call is None:
                return _unreadable(text, "Its Action does not begin with a tool's name.")
            # What follows the first action was written without its result, and so is invented.
            kept = text[:stop].strip()
            return ModelReply(kept, [call], native={"text": kept})
    return _unreadable(text, "It has neither an Action nor a Final Answer.")


def _sections(text: str) -> list[tuple[str, int, int]]:
    """Return each label, and where its text starts and ends."""
    labels: list[tuple[str, int, int]] = []
    matches = list(_LABEL.finditer(text))
    last_action = max((m.start() for m in matches if (m[1] or "").lower() == "action"), default=0)
    for match in matches:
        if match[2] == "Final Answer" and match.start() < last_action:
            continue  # A thought that speaks of the answer to come.
        if match[2] and labels and labels[-1][0] == "actioninput":
            continue  # Inside an argument's value.
        label = (match[1] or match[2]).lower().replace(" ", "").replace("_", "")
        labels.append((label, match.start(), match.end()))
    ends = [*(begins for _, begins, _ in labels), len(text)][1:]
    return [(label, start, end) for (label, _, start), end in zip(labels, ends, strict=True)]


def _without_wrapping(text: str) -> str:
    text = text.strip()
    if text.startswith("<think>"):
        text = text.partition("</think>")[2].strip()
    is_fenced = text.startswith("```") and text.endswith("```") and text.count("```") == 2
    return unfenced(text) if is_fenced else text


def _call(
    action: str, written: str | None, sole_parameters: Mapping[str, str], cut_off: bool
) -> ToolRequest | None:
    if written is None and isinstance(whole := read_value(action), dict):
        name = whole.get("action", whole.get("name"))
        keys = [key for key in ("action_input", "arguments", "parameters") if key in whole]
        if not isinstance(name, str) or len(whole) > 1 + len(keys[:1]):
            return None
        return ToolRequest(name, whole[keys[0]] if keys else None)
    match = _NAME.match(action)
    if match is None:
        return None
    name, rest = match[1].rstrip("."), action[match.end() :].strip()
    if written is None:
        is_bracketed = rest[:1] + rest[-1:] in ("()", "[]")
        written = rest[1:-1] if is_bracketed else rest
        if not is_bracketed:  # Any words after the name are no argument.
            return ToolRequest(name, written, cut_off=cut_off and not written.endswith("}"))
    arguments = _arguments(written, sole_parameters.get(name))
    return ToolRequest(name, arguments, cut_off=cut_off and not written.endswith("}"))


def _arguments(written: str, sole_parameter: str | None) -> Any:
    """Take bare text as the value of a tool's only parameter. The toolbox reads all else."""
    if written.lower() in _NOTHING:
        return None
    head, gap, rest = written.rpartition("}")
    if gap and rest[:1] == "\n" and "{" not in rest and isinstance(read_value(head + gap), dict):
        return head + gap  # Words on later lines, such as "I will wait for the result."
    if sole_parameter is None or any(mark in written for mark in "{`\n"):
        return written
    value = read_value(written)
    if value is not UNREADABLE:
        return {sole_parameter: value if isinstance(value, str) else written}
    is_half_structured = written[0] in "\"'" or re.match(r"\w{1,200} ?(=|: )", written)
    return written if is_half_structured else {sole_parameter: written}


def _unreadable(text: str, cause: str) -> ModelReply:
    problem = f"Your reply could not be read. {cause}\n\n{FORMAT}"
    return ModelReply(text, problem=problem, native={"text": text})
