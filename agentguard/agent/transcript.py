"""A run's messages: JSON data in OpenAI's chat form, which adapters translate as they need."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from agentguard.agent.observation import Observation, render
from agentguard.agent.replies import ModelReply, ToolRequest, read_reply
from agentguard.core.ids import unique_id

Message: TypeAlias = dict[str, Any]

OWN_KEYS = ("is_error", "native")
"""What our messages may hold that the chat form does not."""


def with_unique_ids(reply: ModelReply) -> ModelReply:
    """Some servers give calls no id, or all the same one, and results are matched by it."""
    ids = {call.id for call in reply.tool_calls}
    if all(ids) and len(ids) == len(reply.tool_calls):
        return reply
    calls = [replace(call, id=f"call_{unique_id()}") for call in reply.tool_calls]
    return replace(reply, tool_calls=calls)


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
    return {
        "role": "tool",
        "tool_call_id": seen.call_id,
        "content": seen.text,
        "is_error": not seen.ok,
    }


def unanswered_calls(messages: Sequence[Message]) -> list[ToolRequest]:
    """Return the calls of the last reply that have no result yet, as after a pause."""
    answered = set()
    for message in reversed(messages):
        if message["role"] != "tool":
            calls = read_reply(message)[1].tool_calls if message.get("tool_calls") else ()
            return [call for call in calls if call.id not in answered]
        answered.add(message.get("tool_call_id"))
    return []


def _text_of_arguments(call: ToolRequest) -> str:
    return "{}" if call.arguments is None else render(call.arguments)
