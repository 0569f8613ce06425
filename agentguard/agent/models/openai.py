"""A model behind OpenAI's chat completions API, or a server that speaks it."""

import re
from collections.abc import Mapping
from typing import Any, Unpack

from agentguard.agent import transcript
from agentguard.agent.metering import Model, Schemas
from agentguard.agent.models import adapter
from agentguard.agent.observation import render
from agentguard.agent.transcript import Message
from agentguard.policy import Options

_OPENAIS_OWN = re.compile(r"(?:^|[/:])(?:gpt-\d|o\d)")
_REASONING = ("reasoning_content", "reasoning_details", "reasoning", "extra_content")


def openai_model(
    client: Any,
    model: str,
    *,
    max_output_tokens: int = adapter.DEFAULT_OUTPUT_CAP,
    parameters: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> Model:
    """Return a model for `run_agent`. It is async if the client is.

    Args:
        client: An `openai.OpenAI` or `AsyncOpenAI`, with any `base_url`. A copy of it is used,
            with the SDK's own retries off.
        model: The model's name.
        max_output_tokens: The output cap of each request.
        parameters: More keywords for `create`, such as `temperature`.
        options: Keywords of `guard`, such as `max_retries=`, `fallback=` and `cost=`.

    Raises:
        ConfigurationError: A setting is impossible. A request raises it under a cost limit if the
            model has no known price.
    """
    client = adapter.without_retries(client, "an openai.OpenAI or AsyncOpenAI", "chat")
    # OpenAI's newer models refuse the old name, and some other servers ignore the new one.
    is_openai = client.base_url.host.endswith(("openai.com", "azure.com"))
    is_new = is_openai or _OPENAIS_OWN.search(str(model))
    cap_name = "max_completion_tokens" if is_new else "max_tokens"
    fixed = adapter.fixed_parameters(parameters, cap_name, max_output_tokens)

    def compose(messages: list[Message], tools: Schemas) -> dict[str, Any]:
        request = {**fixed, "messages": [sent for m in messages if (sent := _as_sent(m))]}
        return request | {"tools": tools} if tools else request

    create = client.chat.completions.create
    return adapter.sdk_model(create, model, compose, _to_keep, options)


def _as_sent(message: Message) -> Message | None:
    sent = {key: value for key, value in message.items() if key not in transcript.OWN_KEYS}
    kept = message.get("native", {}).get("openai", {})
    if calls := transcript.calls_in(message):
        sent["content"] = sent.get("content") or None
        sent["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": name, "arguments": render(args)},
            }
            for call in calls
            for name, args in [adapter.as_sent_back(call)]
        ]
        for call, extra in zip(sent["tool_calls"], kept.get("calls", ()), strict=False):
            call.update(extra)
    elif message["role"] == "assistant" and not message.get("content"):
        return None
    return sent | kept.get("message", {})  # type: ignore[no-any-return]


def _to_keep(response: Any) -> dict[str, Any]:
    """Some servers refuse a tool's result unless the reasoning behind its call comes back too."""
    message = response.choices[0].message if response.choices else None
    if message is None or not message.tool_calls:
        return {}
    reasoning = _extras(message, _REASONING)
    signatures = [_extras(call, ("extra_content",)) for call in message.tool_calls]
    has_any = reasoning or any(signatures)
    return {"openai": {"message": reasoning, "calls": signatures}} if has_any else {}


def _extras(part: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(part, name, None)) is not None}
