"""Reads a reply in the Thought / Action / Final Answer protocol."""

import bisect
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from agentguard.agent.observation import render
from agentguard.agent.reading import MAX_TEXT_LENGTH, read_value, unfenced
from agentguard.agent.reasoning import without_reasoning
from agentguard.agent.replies import ModelReply, ToolRequest
from agentguard.agent.stray_calls import call_spelt_by, with_stray_calls
from agentguard.arguments.literals import UNREADABLE
from agentguard.arguments.names import folded, tool_meant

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
    r"(?:^[ \t#*_-]{0,12}(?:\d{1,2}\. \*{0,2})?"
    r"(?i:(thought|observation|final[ _]?answer|action|tool"
    r"|(?:action|tool)[ _]?(?:input|arguments|args)|input|arguments|args|parameters))"
    r"|(?<=[ .*])(Action Input|Final Answer))"
    r" ?\d{0,3}[*_]{0,2} ?[:\uff1a](?:\*\*|__)?",
    re.MULTILINE,
)
_NAME = re.compile(r"""[`*"'\[]{0,4}([\w.-]{1,200})[`*"'\]]{0,4}""")
_NOTHING = frozenset({"", "none", "null", "n/a", "no action", "final answer"})
_NO_ACTION = re.compile(
    r"[\s.`*]*+(?:(?:none|null|n/a|no (?:action|tool))(?: needed| required)?[.`*]*+"
    r"(?:\s*+(?:\(|[,:\u2014]|- ).*)?|final answer)?[\s.`*]*+",
    re.IGNORECASE | re.DOTALL,
)
_FINISH = re.compile(r"[`*]{0,2}finish ?\[(.*)\][`*.]{0,3}", re.IGNORECASE | re.DOTALL)
_FENCE_OR_QUOTE = re.compile(
    r"(?:^[ \t]{0,12}|(?<=: ))(```|~~~)(?![^`\n]*+```)|^[ \t]{0,12}>.*", re.MULTILINE
)
# What a server leaves of the stop sequence "Observation:".
_STUB = re.compile(r"\n\s{0,8}\**O(?:b(?:s(?:e(?:r(?:v(?:a(?:t(?:i(?:on?)?)?)?)?)?)?)?)?)?$")


def parse(text: str, tools: Mapping[str, str], cut_off: bool = False) -> ModelReply:
    """Return the one action or the final answer in `text`, or a reply with a `problem`.

    `tools` gives for each tool the parameter that bare text is for, or "" if it has none.
    """
    if len(text) > MAX_TEXT_LENGTH:
        return _unreadable("", f"It is longer than {MAX_TEXT_LENGTH:,} characters.")
    said = without_reasoning(text)
    reply = _parsed(_without_fence(said), tools, cut_off)
    if cut_off and said == text:  # All of it may be reasoning, whose start tag was in the prompt.
        return replace(reply, tool_calls=[replace(c, cut_off=True) for c in reply.tool_calls])
    return reply


def _parsed(text: str, tools: Mapping[str, str], cut_off: bool) -> ModelReply:
    if not text:
        return ModelReply()
    if text.startswith("{") and isinstance(whole := read_value(text), dict) and "action" in whole:
        text = f"Action: {text}"
    sections = _sections(text)
    for position, (label, start, end) in enumerate(sections):
        later = [section[0] for section in sections[position + 1 : position + 3]]
        if label == "observation":
            return _unreadable(text, "It has an Observation, which only a tool can give.")
        if label == "finalanswer":
            if {"action", "actioninput"} <= {section[0] for section in sections[position:]}:
                return _unreadable(text, "It has both a Final Answer and an Action.")
            return ModelReply(text[start:].strip(), native={"text": text})
        if label == "action" and not _NO_ACTION.fullmatch(text, start, end):
            written = None
            if later[:1] == ["actioninput"]:
                written = text[sections[position + 1][1] : sections[position + 1][2]].strip()
                written = _STUB.sub("", written).strip()
            action = _STUB.sub("", text[start:end].strip()).strip()
            stop = end if written is None else sections[position + 1][2]
            call = _call(action, written, tools, cut_off and stop == len(text))
            if call is None:
                return _unreadable(text, "Its Action does not begin with a tool's name.")
            # What follows the first action was written without its result, and so is invented.
            kept = text[:stop].strip()
            if (answer := _answer_in(action, written, call, tools)) is not None:
                return ModelReply(answer, native={"text": kept})
            return ModelReply(kept, [call], native={"text": kept})
    if not cut_off and (calls := with_stray_calls(ModelReply(text), tools.__contains__).tool_calls):
        return ModelReply(text, calls[:1], native={"text": text})
    return _unreadable(text, "It has neither an Action nor a Final Answer.")


def _answer_in(
    action: str, written: str | None, call: ToolRequest, tools: Mapping[str, str]
) -> str | None:
    """Return the answer of an action such as `Finish[42]`, unless a tool has that name."""
    if folded(call.name) not in ("finish", "finalanswer") or tool_meant(call.name, tools):
        return None
    if finish := _FINISH.fullmatch(action):
        return finish[1].strip()
    answer = call.arguments if written is None else written
    return "" if answer is None else render(answer)


def _unquoted_labels(text: str) -> list[re.Match[str]]:
    """Return the labels that are the model's own, and not in a quotation or an example."""
    fences: list[int] = []
    quotes: list[int] = []
    for mark in _FENCE_OR_QUOTE.finditer(text):
        if mark[1]:
            fences.append(mark.end())
        else:
            quotes += mark.span()
    labels = [m for m in _LABEL.finditer(text) if not bisect.bisect(quotes, m.start()) % 2]
    outside = [m for m in labels if not bisect.bisect(fences, m.start()) % 2]
    # Some models fence the action that follows their thought, and then stop.
    is_only_thought = [_label(m) for m in outside] == ["thought"] and len(fences) == 2
    is_introduced = is_only_thought and text[: fences[0] - 3].rstrip().endswith(":")
    return labels if is_only_thought and fences[1] == len(text) and not is_introduced else outside


def _label(match: re.Match[str]) -> str:
    label = folded(match[1] or match[2])
    if label in ("thought", "observation", "finalanswer"):
        return label
    return "action" if label in ("action", "tool") else "actioninput"


def _sections(text: str) -> list[tuple[str, int, int]]:
    """Return each label, and where its text starts and ends."""
    labels: list[tuple[str, int, int]] = []
    matches = _unquoted_labels(text)
    deciding = (m.start() for m in matches if m[1] and _label(m) in ("action", "finalanswer"))
    last_decision = max(deciding, default=0)
    has_own_label = any(folded(m[1] or "") in ("action", "finalanswer") for m in matches)
    for match in matches:
        if match[2] == "Final Answer" and match.start() < last_decision:
            continue  # A thought that speaks of the answer to come.
        if match[2] and labels and labels[-1][0] == "actioninput":
            continue  # Inside an argument's value.
        label, previous = _label(match), labels[-1][0] if labels else ""
        if not folded(match[1] or "action").startswith("action"):  # These are common words.
            if label == "actioninput" and previous != "action":
                continue
            if label == "action" and (previous not in ("", "thought") or has_own_label):
                continue
        labels.append((label, match.start(), match.end()))
    ends = [*(begins for _, begins, _ in labels), len(text)][1:]
    return [(label, start, end) for (label, _, start), end in zip(labels, ends, strict=True)]


def _without_fence(text: str) -> str:
    text = text.strip()
    is_fenced = text.startswith("```") and text.endswith("```") and text.count("```") == 2
    return unfenced(text) if is_fenced else text


def _call(
    action: str, written: str | None, tools: Mapping[str, str], cut_off: bool
) -> ToolRequest | None:
    if written is None and isinstance(whole := read_value(action), dict):
        call = call_spelt_by(whole)
        if call is None or not isinstance(call.arguments, str):
            return call
        sole_parameter = tools.get(tool_meant(call.name, tools) or "") or None
        return replace(call, arguments=_arguments(call.arguments, sole_parameter))
    if action[:1] == action[-1:] == "`":
        action = unfenced(action)
    match = _NAME.match(action)
    if match is None:
        return None
    name, rest = match[1].rstrip("."), action[match.end() :].strip()
    if written is None:
        is_bracketed = rest[:1] + rest[-1:] in ("()", "[]")
        written = rest[1:-1] if is_bracketed else rest
        if not is_bracketed:  # Any words after the name are no argument.
            return ToolRequest(name, written, cut_off=cut_off and not written.endswith("}"))
    arguments = _arguments(written, tools.get(tool_meant(name, tools) or "") or None)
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
