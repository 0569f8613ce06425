"""A model's reply: our own form of it, and reading it from the SDKs' forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from agentguard.agent.observation import Observation
from agentguard.agent.schemas import Form
from agentguard.core import settings

if TYPE_CHECKING:
    from agentguard.spend import TokenUsage

_OUT_OF_ROOM = ("length", "max_tokens", "model_context_window_exceeded")


@dataclass(frozen=True, slots=True)
class ToolRequest:
    """A model's request to call a tool.

    Attributes:
        name: The tool that it asks for.
        arguments: An object, or the text that the model wrote.
        id: The model's id for the call. A run makes one up if there is none.
        cut_off: Whether the reply ran out of room in this call, which then does not run.
    """

    name: str
    arguments: Any = None
    id: str | None = None
    cut_off: bool = False


@dataclass(frozen=True, slots=True)
class ModelReply:
    """What a model answered to one request.

    Attributes:
        text: Its words. Without tool calls, they are the final answer.
        tool_calls: The calls that it asks for.
        usage: The tokens that the request took, if known.
        cut_off: Whether it ran into the output cap.
        problem: If the reply cannot be read: what to tell the model.
        native: JSON data that an adapter needs back in later requests, under its own key.
    """

    text: str = ""
    tool_calls: Sequence[ToolRequest] = ()
    usage: "TokenUsage | None" = None
    cut_off: bool = False
    problem: str = ""
    native: Mapping[str, Any] = field(default_factory=dict, repr=False)


def read_reply(reply: Any) -> tuple[Form, ModelReply]:
    """Read an SDK's response or assistant message, or the same as a dict, and name its form."""
    data = reply.model_dump(warnings=False) if hasattr(reply, "model_dump") else reply
    if isinstance(data, Mapping):
        if "choices" in data:
            choice = (data["choices"] or [{}])[0]
            return "openai", _read_chat(choice.get("message") or {}, choice.get("finish_reason"))
        if isinstance(data.get("output"), list):
            return "openai-responses", _read_response(data)
        if isinstance(data.get("content"), list) and not data.get("tool_calls"):
            return "anthropic", _read_blocks(data["content"], data.get("stop_reason"))
        if "role" in data or "tool_calls" in data:
            return "openai", _read_chat(data, None)
    raise settings.invalid("a reply", "a whole OpenAI or Anthropic response or message", reply)


def result_messages(form: Form, observations: Sequence[Observation]) -> list[dict[str, Any]]:
    """Return the messages that answer a reply's tool calls."""
    if form == "anthropic":
        blocks = [result_block(seen.call_id, seen.text, not seen.ok) for seen in observations]
        return [{"role": "user", "content": blocks}] if blocks else []
    if form == "openai-responses":
        return [
            {"type": "function_call_output", "call_id": seen.call_id, "output": seen.text}
            for seen in observations
        ]
    return [
        {"role": "tool", "tool_call_id": seen.call_id, "content": seen.text}
        for seen in observations
    ]


def result_block(call_id: str | None, text: str, is_error: bool) -> dict[str, Any]:
    return {"type": "tool_result", "tool_use_id": call_id, "content": text, "is_error": is_error}


def text_of(content: Any) -> str:
    """Return the words of a message's content, which is text or a list of parts."""
    if not isinstance(content, list):
        return content or ""
    return "".join(part.get("text") or part.get("refusal") or "" for part in content)


def _read_chat(message: Mapping[str, Any], finish_reason: str | None) -> ModelReply:
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") or call.get("custom") or {}
        arguments = function.get("arguments", function.get("input"))
        calls.append(ToolRequest(function.get("name") or "", arguments, call.get("id")))
    text = text_of(message.get("content") or message.get("refusal"))
    return _reply(text, calls, finish_reason in _OUT_OF_ROOM)


def _read_response(response: Mapping[str, Any]) -> ModelReply:
    items = response["output"]
    calls = [
        ToolRequest(item.get("name") or "", item.get("arguments"), item.get("call_id"))
        for item in items
        if item.get("type") == "function_call"
    ]
    text = "".join(text_of(item.get("content")) for item in items if item.get("type") == "message")
    return _reply(text, calls, response.get("status") == "incomplete")


def _read_blocks(blocks: list[Any], stop_reason: str | None) -> ModelReply:
    blocks = [block.model_dump() if hasattr(block, "model_dump") else block for block in blocks]
    calls = [
        ToolRequest(block.get("name") or "", block.get("input"), block.get("id"))
        for block in blocks
        if block.get("type") == "tool_use"
    ]
    return _reply(text_of(blocks), calls, stop_reason in _OUT_OF_ROOM)


def _reply(text: str, calls: list[ToolRequest], cut_off: bool) -> ModelReply:
    # Text that stops half-way is refused when it is read. An object that the server has closed
    # for the model, or text that never began, would pass for a whole call.
    last = calls[-1].arguments if cut_off and calls else "{}"
    if not (isinstance(last, str) and last.rstrip().endswith("}")):
        calls[-1] = replace(calls[-1], cut_off=True)
    return ModelReply(text, calls, cut_off=cut_off)
