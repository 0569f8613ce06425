"""A model behind Anthropic's messages API."""

import re
from collections.abc import Mapping
from typing import Any, Unpack

from agentguard.agent import transcript
from agentguard.agent.metering import Model, Schemas
from agentguard.agent.models import adapter
from agentguard.agent.replies import result_block, text_of
from agentguard.agent.schemas import in_form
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
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = [] if message["role"] in _FOR_THE_SYSTEM else _blocks(message)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _blocks(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    if message["role"] == "tool":
        is_error = bool(message.get("is_error"))
        return [result_block(_safe_id(message["tool_call_id"]), text_of(content), is_error)]
    blocks = list(message.get("native", {}).get("anthropic", ()))
    if isinstance(content, list):
        blocks += content
    elif content and content.strip():
        blocks.append({"type": "text", "text": content})
    for call in transcript.calls_in(message):
        name, arguments = adapter.as_sent_back(call)
        blocks.append(
            {"type": "tool_use", "id": _safe_id(call.id), "name": name, "input": arguments}
        )
    return blocks


def _safe_id(call_id: str | None) -> str:
    """Another provider's id, from before a fallback, may hold characters that this API refuses."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", call_id or "")


def _to_keep(response: Any) -> dict[str, Any]:
    """The API refuses a tool's result unless the thinking behind its call comes back too."""
    thinking = [
        block.model_dump(exclude_none=True)
        for block in response.content or ()
        if block.type in ("thinking", "redacted_thinking")
    ]
    return {"anthropic": thinking} if thinking and response.stop_reason == "tool_use" else {}
