"""Counts each request to a model in the session exactly once, whatever the callable is."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from agentguard._support.values import NO_VALUE
from agentguard.agent.observation import render
from agentguard.agent.replies import ModelReply
from agentguard.agent.transcript import Message
from agentguard.core import settings
from agentguard.core.call import ToolCall, attempt_of
from agentguard.core.layer import Handler
from agentguard.core.pricing import FREE, Price, Quote
from agentguard.core.session import Session
from agentguard.core.tool import Tool
from agentguard.core.usage import Amounts
from agentguard.errors import BudgetExceededError, ConfigurationError
from agentguard.guard import ensure_guarded, tool_of
from agentguard.sessions import current_session, session
from agentguard.spend.cost import LLMCost, limits_cost
from agentguard.spend.reservations import amounts_of

Schemas: TypeAlias = list[dict[str, Any]]
Model: TypeAlias = Callable[[list[Message], Schemas], Any]
"""`model(messages, tools)`, sync or async, that returns a `ModelReply` or the answer's text."""

_CHARACTERS_PER_TOKEN = 4


def own_session(deps: Any = None, budget: Any = None) -> Session:
    """Return a session that has its own usage, and is otherwise part of the one around it."""
    around = current_session()
    joins = around is not None and not around.owner.is_transparent
    own = session(deps=deps, budget=budget, transparent=joins)
    if deps is None and budget is None:
        own.reach = 0  # The program did not ask for it, so it cannot make up for a lost one.
    return own


def metered(model: Model) -> Callable[[list[Message], Schemas], Awaitable[ModelReply]]:
    """Return a function that asks the model. It suspends only if the model is async."""
    settings.callback("the model", model, 2)
    function = counted(model)
    tool = tool_of(function)
    assert tool is not None
    price = tool.price if isinstance(tool.price, _Counting) else None
    if tool.is_stream:
        raise ConfigurationError(f"the model '{tool.name}' must return one reply, not a stream")

    async def ask(messages: list[Message], tools: Schemas) -> ModelReply:
        expected_to_count = price is not None and not price.defers
        try:
            reply = function(messages, tools)
            return as_reply(await reply if tool.is_async else reply)
        except BudgetExceededError:
            if not (expected_to_count and price and price.was_in_the_way):
                raise
        return await ask(messages, tools)

    return ask


def as_reply(reply: Any) -> ModelReply:
    if isinstance(reply, ModelReply):
        return reply
    if reply is None or isinstance(reply, str):
        return ModelReply(reply or "")
    raise settings.invalid("what a model returns", "a ModelReply or text", reply)


def counted(model: Model) -> Model:
    """Return the model inside a guard that counts its requests."""
    tool = tool_of(model)
    options = tool.options if tool else {}
    changes: dict[str, Any] = {}
    if options.get("fallback"):  # A fallback runs bare, so each needs a guard of its own.
        changes["fallback"] = [counted(other) for other in options["fallback"]]
    price, source = (tool.price, tool.function) if tool else (FREE, model)
    if price is FREE and hasattr(source, "cost_per_request"):
        price = Price(source.cost_per_request)
    is_adapter = price is FREE and hasattr(source, "model_request")
    if is_adapter and options.get("budget"):  # The adapter's own guard would not charge it.
        changes["cost"] = LLMCost()._if_known()
    elif not price.is_model_call:
        changes["cost"] = _Counting(price, always_defers=is_adapter)
    return ensure_guarded(model, **changes)


def is_paid_for(call: ToolCall | None) -> bool:
    """Whether a guard around this point already prices the request that is about to be made."""
    for outer in call.outwards() if call else ():
        price = outer.tool.price
        if not isinstance(price, _Counting) or price.base is not FREE:
            return price.is_model_call
    return False


@dataclass
class _Terms:
    base: Quote
    prompt_tokens: int
    was_deferred: bool | None = None


class _Counting(Price):
    """Makes a callable count as a request, unless a model call inside it has counted already.

    That is known only afterwards, so each attempt expects what the one before it did.
    """

    is_model_call = True

    def __init__(self, base: Price, *, always_defers: bool) -> None:
        self.fixed = None
        self.layer = None if always_defers else self
        self.callbacks = base.callbacks
        self.base = base
        self.defers = always_defers
        self.was_in_the_way = False
        """Whether our own reservation may be why the first model call inside was refused."""

    async def quote(self, call: ToolCall) -> Quote:
        terms = _Terms(await self.base.quote(call), _rough_tokens(call.args))
        cost = terms.base.amounts.cost
        if self.defers:
            return Quote(Amounts(cost), terms=terms)
        # The output has no known cap. One token keeps the call from passing a spent limit.
        return Quote(amounts_of(cost, terms.prompt_tokens, 1), terms=terms)

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        async def run(call: ToolCall) -> Any:
            with own_session() as inside:
                is_refused = False
                try:
                    return await inner(call)
                except BudgetExceededError:
                    is_refused = True
                    raise
                finally:
                    used = inside.usage
                    self.was_in_the_way = is_refused and not (used.requests or used.tool_calls)
                    terms = attempt_of(call).bill.quote.terms
                    self.defers = terms.was_deferred = is_refused or used.requests > 0

        return run

    async def actual_use(
        self, call: ToolCall, quote: Quote, value: Any, error: BaseException | None
    ) -> Amounts | None:
        terms: _Terms = quote.terms
        used = await self.base.actual_use(call, terms.base, value, error)
        cost = (used or terms.base.amounts).cost
        if self.defers if terms.was_deferred is None else terms.was_deferred:
            return Amounts(0 if self.was_in_the_way else cost)
        usage = getattr(value, "usage", None)
        if usage is None:
            written = 0 if value is NO_VALUE else _rough_tokens(_words_of(as_reply(value)))
            return amounts_of(cost, terms.prompt_tokens, written)
        if self.base is FREE and limits_cost(call):
            raise ConfigurationError(
                f"the model '{call.tool_name}' uses tokens under a cost limit, but has no price; "
                "guard it with cost=LLMCost(request=...), or with cost=0 if it is free"
            )
        return amounts_of(cost, usage.input_tokens, usage.output_tokens)


def _words_of(reply: ModelReply) -> list[Any]:
    return [reply.text, *((call.name, call.arguments) for call in reply.tool_calls)]


def _rough_tokens(value: Any) -> int:
    return len(render(value)) // _CHARACTERS_PER_TOKEN + 1
