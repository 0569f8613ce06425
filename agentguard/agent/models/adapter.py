"""What the adapters share: one body for sync and async clients, and one price for a request."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from agentguard._support.kinds import kind_of
from agentguard.agent.metering import Model, Schemas, counted, is_paid_for
from agentguard.agent.reading import read_arguments
from agentguard.agent.replies import ModelReply, ToolRequest, read_reply
from agentguard.agent.schemas import api_name
from agentguard.agent.transcript import Message
from agentguard.core import settings
from agentguard.core.call import ToolCall, current_call
from agentguard.core.sync import run_sync
from agentguard.errors import ConfigurationError, ValidationError
from agentguard.guard import guard
from agentguard.policy import Options
from agentguard.spend import LLMCost, ModelRequest, figures
from agentguard.spend.cost import affordable_cap
from agentguard.spend.requests import request_to
from agentguard.spend.responses import usage_of

DEFAULT_OUTPUT_CAP = figures.DEFAULT_OUTPUT_CAP

Ask: TypeAlias = Callable[[list[Message], Schemas], Awaitable[ModelReply]]
Describe: TypeAlias = Callable[[list[Message], Schemas], ModelRequest]

_CAPS = ("max_completion_tokens", "max_tokens")
_OURS_TO_SET = ("model", "messages", "tools", "system", "stream", "n")


def as_model(ask: Ask, name: str, is_async: bool, describe: Describe | None) -> Model:
    """Return `ask` as a function of the right kind, which `LLMCost` can price."""

    async def async_model(messages: list[Message], tools: Schemas) -> ModelReply:
        return await ask(messages, tools)

    def sync_model(messages: list[Message], tools: Schemas) -> ModelReply:
        return run_sync(ask(messages, tools))

    model: Any = async_model if is_async else sync_model
    model.__name__ = name
    if describe is not None:

        def model_request(call: ToolCall) -> ModelRequest:
            return describe(**call.inputs)  # type: ignore[call-arg]

        model.describe, model.model_request = describe, model_request
    return model  # type: ignore[no-any-return]


def without_retries(client: Any, expected: str, resource: str) -> Any:
    """Return a copy of the client that makes one request for each attempt."""
    if not (hasattr(client, "with_options") and hasattr(client, resource)):
        raise settings.invalid("client", expected, client)
    return client.with_options(max_retries=0)


def fixed_parameters(
    parameters: Mapping[str, Any] | None, cap_name: str, cap: int
) -> dict[str, Any]:
    """Return the keywords that go with every request, an output cap among them."""
    for name in (parameters or {}).keys() & _OURS_TO_SET:
        raise ConfigurationError(f"parameters= cannot hold '{name}', which the run decides")
    fixed = dict(parameters or {})
    cap_name = next((name for name in _CAPS if name in fixed), cap_name)
    cap = fixed.get(cap_name, cap)
    checked = settings.count("the output cap", cap)
    return fixed | {cap_name: cap if cap is DEFAULT_OUTPUT_CAP else checked}


def sdk_model(
    create: Callable[..., Any],
    model: str,
    compose: Callable[[list[Message], Schemas], dict[str, Any]],
    keep: Callable[[Any], dict[str, Any]],
    options: Options,
) -> Model:
    """Return a model that calls `create(**compose(messages, tools))` inside a guard.

    `keep(response)` returns what later requests must send back.
    """
    settings.text("model", model)
    is_async = kind_of(create).is_async

    def describe(messages: list[Message], tools: Schemas) -> ModelRequest:
        return request_to(create, {"model": model, **compose(messages, tools)})

    async def send(messages: list[Message], tools: Schemas) -> ModelReply:
        request = compose(messages, tools)
        caps = {k: affordable_cap(v) for k, v in request.items() if v is DEFAULT_OUTPUT_CAP}
        response = create(model=model, **(request | caps))
        response = await response if is_async else response
        if not hasattr(response, "model_dump"):  # The SDKs pass on a body that is not JSON.
            raise ValueError(f"the server of '{model}' did not answer in JSON; check its URL")
        reply, usage = read_reply(response)[1], usage_of(response)
        return replace(reply, usage=usage, native=keep(response))

    defaults: Options = {"idempotent": True}  # Asking a model again has no side effect.
    if not getattr(getattr(options.get("policy"), "cost", None), "is_model_call", False):
        defaults["cost"] = LLMCost()._if_known()
    protected = counted(guard(as_model(send, model, is_async, describe), **(defaults | options)))

    async def ask(messages: list[Message], tools: Schemas) -> ModelReply:
        if not is_paid_for(current_call()):
            reply = protected(messages, tools)
            return await reply if is_async else reply  # type: ignore[no-any-return]
        if options:  # Its retries and fallbacks would be requests that nobody had reserved.
            raise ConfigurationError(
                f"'{model}' has guard keywords of its own, and a priced guard around it; give "
                "all of them in one place"
            )
        return await send(messages, tools)

    adapter = as_model(ask, model, is_async, describe)
    vars(adapter)["__wrapped__"] = protected  # So that the testing kit finds its guard.
    return adapter


def as_sent_back(call: ToolRequest) -> tuple[str, dict[str, Any]]:
    """Return a past call's name and arguments. Servers refuse a history with broken ones."""
    try:
        arguments = read_arguments(call.name, call.arguments)
    except ValidationError:
        arguments = {}
    return api_name(call.name) or "unnamed", arguments
