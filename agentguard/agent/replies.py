"""A model's reply: our own form of it, and reading it from the SDKs' forms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from agentguard.agent.media import Attachment
from agentguard.agent.observation import Observation
from agentguard.agent.schemas import Form
from agentguard.agent.stops import Stop, error_in, stop_of
from agentguard.core import settings

if TYPE_CHECKING:
    from agentguard.spend import TokenUsage

_SPOKEN = (None, "text", "input_text", "output_text", "refusal")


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
        stop: `"paused"` if the model is to go on from it. If `"refused"` or `"failed"`, neither
            its text nor its calls are used.
    """

    text: str = ""
    tool_calls: Sequence[ToolRequest] = ()
    usage: "TokenUsage | None" = None
    cut_off: bool = False
    problem: str = ""
    native: Mapping[str, Any] = field(default_factory=dict, repr=False)
    stop: Stop = "end"


def read_reply(reply: Any) -> tuple[Form, ModelReply]:
    """Read an SDK's response or assistant message, or the same as a dict, and name its form.

    Raises:
        GatewayError: It reports an error.
    """
    data = reply.model_dump(warnings=False) if hasattr(reply, "model_dump") else reply
    if isinstance(data, Mapping):
        if (error := error_in(data)) is not None:
            raise error
        if "choices" in data:
            choice = (data["choices"] or [{}])[0]
            return "openai", _read_chat(choice.get("message") or {}, choice.get("finish_reason"))
        if isinstance(data.get("output"), list):
            return "openai-responses", _read_response(data)
        if isinstance(data.get("content"), list) and not data.get("tool_calls"):
            return "anthropic", _read_blocks(data["content"], data.get("stop_reason"))
        if "role" in data or "tool_calls" in data:
            return "openai", _read_chat(data, data.get("stop_reason"))
    raise settings.invalid("a reply", "a whole OpenAI or Anthropic response or message", reply)


def result_messages(form: Form, observations: Sequence[Observation]) -> list[dict[str, Any]]:
    """Return the messages that answer a reply's tool calls."""
    if form == "anthropic":
        blocks = [result_block(s.call_id, s.text, not s.ok, s.attachments) for s in observations]
        return [{"role": "user", "content": blocks}] if blocks else []
    if form == "openai-responses":
        return [
            {"type": "function_call_output", "call_id": seen.call_id, "output": _output(seen)}
            for seen in observations
        ]
    return [
        {"role": "tool", "tool_call_id": seen.call_id, "content": seen.text}
        for seen in observations
    ]


def result_block(
    call_id: str | None, text: str, is_error: bool, attachments: Sequence[Attachment]
) -> dict[str, Any]:
    content = content_blocks(text, attachments) if attachments else text
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}


def content_blocks(text: str, attachments: Sequence[Attachment]) -> list[dict[str, Any]]:
    """Return a result in Anthropic's blocks."""
    return [
        {"type": "text", "text": text},
        *(
            {
                "type": "image" if kind.startswith("image/") else "document",
                "source": {"type": "base64", "media_type": kind, "data": data},
            }
            for kind, data in attachments
        ),
    ]


def _output(seen: Observation) -> Any:
    parts = [{"type": "input_text", "text": seen.text}]
    for kind, data in seen.attachments:
        url = f"data:{kind};base64,{data}"
        if kind.startswith("image/"):
            parts.append({"type": "input_image", "image_url": url})
        else:
            parts.append({"type": "input_file", "filename": "result.pdf", "file_data": url})
    return parts if seen.attachments else seen.text


def text_of(content: Any) -> str:
    """Return the words of a message's content, which is text or a list of parts."""
    if not isinstance(content, list):
        return content or ""
    spoken = (part for part in content if part.get("type") in _SPOKEN)
    return "".join(part.get("text") or part.get("refusal") or "" for part in spoken)


def _read_chat(message: Mapping[str, Any], finish_reason: str | None) -> ModelReply:
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function") or call.get("custom") or {}
        arguments = function.get("arguments", function.get("input"))
        calls.append(ToolRequest(function.get("name") or "", arguments, call.get("id")))
    text = text_of(message.get("content") or message.get("refusal"))
    # A refusal in the model's own words is its answer, unless other things came with it.
    is_refused = message.get("refusal") and (calls or message.get("content"))
    if message.get("function_call") and not calls:  # We never offer tools in that older form.
        return _reply(text, calls, "failed")
    return _reply(text, calls, "refused" if is_refused else stop_of(finish_reason))


def _read_response(response: Mapping[str, Any]) -> ModelReply:
    items = response["output"]
    calls = [
        ToolRequest(
            item.get("name") or "",
            item.get("arguments"),
            item.get("call_id"),
            item.get("status") == "incomplete",
        )
        for item in items
        if item.get("type") == "function_call"
    ]
    text = "".join(text_of(item.get("content")) for item in items if item.get("type") == "message")
    parts = [p for item in items if isinstance(item.get("content"), list) for p in item["content"]]
    if calls and any(part.get("type") == "refusal" for part in parts):
        return _reply(text, calls, "refused")
    reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
    return _reply(text, calls, stop_of(reason))


def _read_blocks(blocks: list[Any], stop_reason: str | None) -> ModelReply:
    blocks = [block.model_dump() if hasattr(block, "model_dump") else block for block in blocks]
    calls = [
        ToolRequest(block.get("name") or "", block.get("input"), block.get("id"))
        for block in blocks
        if block.get("type") == "tool_use"
    ]
    return _reply(text_of(blocks), calls, stop_of(stop_reason))


def _reply(text: str, calls: list[ToolRequest], stop: Stop) -> ModelReply:
    cut_off = stop == "cut off"
    # Text that stops half-way is refused when it is read. An object that the server has closed
    # for the model, or text that never began, would pass for a whole call.
    last = calls[-1].arguments if cut_off and calls else "{}"
    if not (isinstance(last, str) and last.rstrip().endswith("}")):
        calls[-1] = replace(calls[-1], cut_off=True)
    return ModelReply(text, calls, cut_off=cut_off, stop=stop)
