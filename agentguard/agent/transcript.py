"""A run's messages: JSON data in OpenAI's chat form, which adapters translate as they need."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from agentguard._support.ids import unique_id
from agentguard.agent.observation import Observation, render
from agentguard.agent.replies import ModelReply, ToolRequest, read_reply, text_of
from agentguard.core import settings

Message: TypeAlias = dict[str, Any]

OWN_KEYS = ("is_error", "is_correction", "native", "attachments")
"""What our messages may hold that the chat form does not."""


def opened(earlier: Sequence[Message], instructions: str | None, default: str) -> list[Message]:
    """Return a copy of the earlier messages that begins with one system prompt."""
    if not all(isinstance(message, Mapping) and "role" in message for message in earlier):
        raise settings.invalid("messages", "a list of dicts that each have a 'role'", earlier)
    messages = list(earlier)
    if messages and messages[0]["role"] == "system":
        default = text_of(messages.pop(0).get("content"))
    if not (instructions is None or isinstance(instructions, str)):
        raise settings.invalid("instructions", "a string", instructions)
    return [{"role": "system", "content": instructions or default}, *messages]


def with_instruction(messages: Sequence[Message], instruction: str) -> list[Message]:
    """Return a copy with more in its system prompt. Some chat templates allow only one."""
    if not instruction:
        return list(messages)
    rest = list(messages)
    system = text_of(rest.pop(0)["content"]) if rest and rest[0]["role"] == "system" else ""
    return [{"role": "system", "content": f"{system}\n\n{instruction}".strip()}, *rest]


def is_working_on(messages: Sequence[Message], prompt: str) -> bool:
    """Whether the messages end in the middle of the answer to this very prompt."""
    asked = [m for m in messages if m["role"] == "user" and not m.get("is_correction")]
    return messages[-1]["role"] != "assistant" and bool(asked) and asked[-1]["content"] == prompt


def correction(feedback: str) -> Message:
    return {"role": "user", "content": feedback, "is_correction": True}


def with_unique_ids(reply: ModelReply, earlier: Sequence[Message]) -> ModelReply:
    """Some servers give calls no id, or the same in every turn, and results are matched by it."""
    taken = {call.get("id") for message in earlier for call in message.get("tool_calls") or ()}
    calls = []
    for call in reply.tool_calls:
        is_new = call.id and call.id not in taken
        calls.append(call if is_new else replace(call, id=f"call_{unique_id()}"))
        taken.add(call.id)
    return replace(reply, tool_calls=calls)


def without_attachments(message: Message) -> Message:
    if "attachments" not in message:
        return message
    return {key: value for key, value in message.items() if key != "attachments"}


def assistant_message(reply: ModelReply) -> Message:
    message: Message = {"role": "assistant", "content": reply.text}
    if reply.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": _text_of_arguments(call)},
            }
            for call in reply.tool_calls
        ]
    return message | {"native": dict(reply.native)} if reply.native else message


def tool_message(seen: Observation) -> Message:
    message: Message = {
        "role": "tool",
        "tool_call_id": seen.call_id,
        "content": seen.text,
        "is_error": not seen.ok,
    }
    if seen.attachments:
        message["attachments"] = [attachment._asdict() for attachment in seen.attachments]
    return message


def unanswered_calls(messages: Sequence[Message]) -> list[ToolRequest]:
    """Return the calls of the last reply that have no result yet, as after a pause."""
    answered = set()
    for message in reversed(messages):
        if message["role"] != "tool":
            return [call for call in calls_in(message) if call.id not in answered]
        answered.add(message.get("tool_call_id"))
    return []


def sort_results(messages: list[Message]) -> None:
    """Put the last results in the order of their calls. Some chat templates go by that alone."""
    reply = next(at for at in reversed(range(len(messages))) if messages[at]["role"] != "tool")
    order = {call.id: at for at, call in enumerate(calls_in(messages[reply]))}
    results = messages[reply + 1 :]
    messages[reply + 1 :] = sorted(results, key=lambda m: order.get(m.get("tool_call_id"), 0))


def calls_in(message: Message) -> Sequence[ToolRequest]:
    return read_reply(message)[1].tool_calls if message.get("tool_calls") else ()


def _text_of_arguments(call: ToolRequest) -> str:
    return "{}" if call.arguments is None else render(call.arguments)
