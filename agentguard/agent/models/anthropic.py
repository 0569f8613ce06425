"""A model behind Anthropic's messages API."""

import re
from collections.abc import Mapping
from typing import Any, Unpack

from agentguard.agent import transcript
from agentguard.agent.media import Attachment
from agentguard.agent.metering import Model, Schemas
from agentguard.agent.models import adapter
from agentguard.agent.replies import result_block, text_of
from agentguard.agent.schemas import in_form
from agentguard.agent.stops import stop_of
from agentguard.agent.transcript import Message
from agentguard.policy import Options

_LARGEST_QUICK_REPLY = 8192
_FOR_THE_SYSTEM = ("system", "developer")


def anthropic_model(
    client: Any,
    model: str,
    *,
    max_output_tokens: int = adapter.DEFAULT_OUTPUT_CAP,
    parameters: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Model:
    """Return a model for `run_agent`, from an `anthropic.Anthropic` or `AsyncAnthropic`.

    The other arguments, and what is raised, are as for `openai_model`.
    """
    client = adapter.without_retries(client, "an anthropic.Anthropic or AsyncAnthropic", "messages")
    fixed = adapter.fixed_parameters(parameters, "max_tokens", max_output_tokens)
    if fixed.get("max_tokens", 0) > _LARGEST_QUICK_REPLY:
        import anthropic

        # On its default timeout, the SDK refuses to send a request that may take this long.
        if client.timeout == anthropic.DEFAULT_TIMEOUT:
            client = client.with_options(timeout=anthropic.Timeout(3600, connect=5))

    def compose(messages: list[Message], tools: Schemas) -> dict[str, Any]:
        request = {**fixed, "messages": _turns(messages)}
        if system := [text_of(m["content"]) for m in messages if m["role"] in _FOR_THE_SYSTEM]:
            request["system"] = "\n\n".join(system)
        if tools:
            request["tools"] = [_definition(**tool["function"]) for tool in tools]
        return request

    return adapter.sdk_model(client.messages.create, model, compose, _to_keep, options)


def _definition(name: str, parameters: dict[str, Any], description: str = "") -> dict[str, Any]:
    return in_form("anthropic", name, description, parameters)


def _turns(messages: list[Message]) -> list[Message]:
    """Return alternating turns, none of them empty, as the API demands."""
    turns: list[Message] = []
    ids = _Ids()
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = [] if message["role"] in _FOR_THE_SYSTEM else _blocks(message, ids)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


class _Ids:
    """Another provider's ids may repeat, or hold characters that this API refuses."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._unanswered: dict[str | None, list[str]] = {}

    def of_call(self, call_id: str | None) -> str:
        safe = re.sub(r"[^A-Za-z0-9_-]", "_", call_id or "call")
        while safe in self._taken:
            safe += f"_{len(self._taken)}"
        self._taken.add(safe)
        self._unanswered.setdefault(call_id, []).append(safe)
        return safe

    def of_result(self, call_id: str | None) -> str | None:
        waiting = self._unanswered.get(call_id)
        return waiting.pop(0) if waiting else call_id


def _blocks(message: Message, ids: _Ids) -> list[dict[str, Any]]:
    content = message.get("content")
    if message["role"] == "tool":
        call_id, is_error = ids.of_result(message["tool_call_id"]), bool(message.get("is_error"))
        attachments = [Attachment(**each) for each in message.get("attachments", ())]
        return [result_block(call_id, text_of(content), is_error, attachments)]
    calls = (
        {"type": "tool_use", "id": ids.of_call(call.id), "name": name, "input": arguments}
        for call in transcript.calls_in(message)
        for name, arguments in [adapter.as_sent_back(call)]
    )
    kept = message.get("native", {}).get("anthropic", ())
    placed = (next(calls, None) if block["type"] == "tool_use" else block for block in kept)
    blocks = [block for block in placed if block]
    if isinstance(content, list):
        blocks += content
    elif content and content.strip() and all(block["type"] != "text" for block in kept):
        blocks.append({"type": "text", "text": content})
    return [*blocks, *calls]


def _to_keep(response: Any) -> dict[str, Any]:
    """A turn goes on only if its thinking and its server's tools come back, each in its place."""
    blocks = [
        {"type": "tool_use"} if block.type == "tool_use" else block.model_dump(exclude_none=True)
        for block in response.content or ()
        if block.type != "text" or block.text.strip()
    ]
    goes_on = {"type": "tool_use"} in blocks or stop_of(response.stop_reason) == "paused"
    is_plain = all(block["type"] in ("text", "tool_use") for block in blocks)
    return {"anthropic": blocks} if goes_on and not is_plain else {}
