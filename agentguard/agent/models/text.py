"""Gives tools to a model that has no tool calling, through a protocol in plain text."""

import json
from dataclasses import replace
from typing import Any

from agentguard._support.kinds import kind_of
from agentguard.agent import transcript
from agentguard.agent.metering import Model, Schemas, as_reply, is_paid_for, metered
from agentguard.agent.models.adapter import as_model
from agentguard.agent.models.text_protocol import FORMAT, parse
from agentguard.agent.observation import render
from agentguard.agent.replies import ModelReply, text_of
from agentguard.agent.transcript import Message
from agentguard.core.call import current_call
from agentguard.spend import ModelRequest


def text_model(model: Model) -> Model:
    """Return a model that speaks Thought / Action / Final Answer to `model`.

    Args:
        model: Any model, such as `openai_model(...)`. It is sent plain messages and no tools.
    """
    is_async = kind_of(model).is_async
    counted = metered(model)
    describe_inner: Any = getattr(model, "describe", None)

    async def ask(messages: list[Message], tools: Schemas) -> ModelReply:
        plain = _as_plain_text(messages, tools)
        if is_paid_for(current_call()):
            said = as_reply(await model(plain, []) if is_async else model(plain, []))
        else:
            said = await counted(plain, [])
        if said.stop in ("refused", "failed", "paused"):
            return replace(said, tool_calls=())
        reply = parse(said.text, _sole_parameters(tools), said.cut_off)
        return replace(reply, usage=said.usage, cut_off=said.cut_off)

    def describe(messages: list[Message], tools: Schemas) -> ModelRequest:
        return describe_inner(_as_plain_text(messages, tools), [])  # type: ignore[no-any-return]

    return as_model(ask, "text_model", is_async, describe_inner and describe)


def _as_plain_text(messages: list[Message], tools: Schemas) -> list[Message]:
    """Return the conversation with the tools in its prompt, and with strictly alternating turns."""
    listed = "\n".join(_describe(tool["function"]) for tool in tools) or "There are none."
    plain: list[Message] = []
    for message in transcript.with_instruction(messages, f"Your tools:\n{listed}\n\n{FORMAT}"):
        role, text = "user" if message["role"] == "tool" else message["role"], _spelt(message)
        if plain and plain[-1]["role"] == role:
            plain[-1]["content"] += f"\n\n{text}"
        elif text:
            plain.append({"role": role, "content": text})
    return plain


def _describe(tool: dict[str, Any]) -> str:
    schema = json.dumps(tool["parameters"], ensure_ascii=False)
    return f"- {tool['name']}: {tool.get('description', '')}\n  Arguments: {schema}"


def _spelt(message: Message) -> str:
    text = text_of(message.get("content"))
    if message["role"] == "tool":
        return f"Observation: {text}"
    if message["role"] != "assistant":
        return text
    if "text" in message.get("native", ()):
        return str(message["native"]["text"])
    # Another kind of model wrote this, before a fallback or in an earlier run.
    actions = [
        f"Action: {call.name}\nAction Input: {render(call.arguments)}"
        for call in transcript.calls_in(message)
    ]
    return "\n".join(actions) or (text and f"Final Answer: {text}")


def _sole_parameters(tools: Schemas) -> dict[str, str]:
    """Return, for each tool, the name of the one string that it needs, or else nothing."""
    sole = {tool["function"]["name"]: "" for tool in tools}
    for tool in tools:
        schema = tool["function"]["parameters"]
        properties = schema.get("properties", {})
        names = schema.get("required") or list(properties)
        match [properties.get(name) for name in names]:
            case [{"type": "string"}]:
                sole[tool["function"]["name"]] = names[0]
    return sole
