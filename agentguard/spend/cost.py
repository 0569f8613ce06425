"""The price of a model call."""

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from agentguard._support.values import NO_VALUE
from agentguard.core import settings
from agentguard.core.call import ToolCall, attempt_of, current_call
from agentguard.core.callbacks import consult
from agentguard.core.events import emit
from agentguard.core.layer import Handler
from agentguard.core.pricing import Price, Quote
from agentguard.core.runtime import RUNTIME
from agentguard.core.tool import Tool
from agentguard.core.usage import Amounts, to_dollars
from agentguard.core.verdicts import verdict_on
from agentguard.errors import ConfigurationError
from agentguard.failures import Effect, judge
from agentguard.spend import requests, sdks, streams
from agentguard.spend.events import Meter
from agentguard.spend.figures import (
    DEFAULT_OUTPUT_CAP,
    Consumption,
    ModelRequest,
    TokenUsage,
    read,
    service_of,
)
from agentguard.spend.prices import NO_CHARGE, Prices, PriceTable, Tariff
from agentguard.spend.prompts import Survey
from agentguard.spend.reservations import Reservation, amounts_of, remember_size, size_of_earlier
from agentguard.spend.responses import consumption_of, has_known_shape

_ASSUMED_CONTEXT_WINDOW = 1_000_000
_OTHER_SHAPES = "describe it with LLMCost(request=..., usage=...)"


class _Terms(NamedTuple):
    """What sending and settling need from the time of the quote."""

    tariffs: Mapping[str, Tariff]
    """Of each model that the request names, its own first."""
    service: tuple[tuple[str, str], ...]
    meter: Meter
    lowered_cap: int | None = None

    def tariff_of(self, answered: str | None) -> Tariff:
        asked, tariff = next(iter(self.tariffs.items()))
        if not answered or answered in self.tariffs:
            return self.tariffs[answered or asked]
        # Part of the name that was asked for is only its family, which may have another price.
        if answered.rpartition("/")[2].lower() in asked.lower():
            return tariff
        named = [name for name in self.tariffs if answered.startswith(name)]
        return (self.tariffs[max(named, key=len)] if named else tariff).of_model(answered)


class LLMCost(Price):
    """The price of a model call, for `guard(client.chat.completions.create, cost=LLMCost())`.

    It reserves the most that the prompt and the output cap can cost, and settles from the usage in
    the response. It reads the SDKs of OpenAI, Anthropic, Google, Bedrock, Cohere, Mistral, Groq,
    Ollama and LiteLLM, streamed or not. Their retries become the guard's, where budgets see them.

    Args:
        prices: Dollars per million tokens, by model: `{"input": 3, "output": 15}`, optionally with
            `"cache_read"`, `"cache_write"` and `"cache_write_1h"`; the pair `(3, 15)`; or 0 for a
            free model. A name may hold `*`. Other models are looked up in genai-prices.
        request: `f(call)` that returns a `ModelRequest`, for a call of another shape.
        usage: `f(value)` that returns a `TokenUsage`, or None if it is unknown, for a result of
            another shape. For a stream that ran to its end, `value` is the last item.
        count_tokens: `f(text)` that returns its number of tokens. The default is its number of
            bytes, which is never too few.
        unseen_tokens: Tokens to reserve for input whose size a request does not show, such as a
            PDF or a stored conversation. The default is the model's context window.

    Raises:
        ConfigurationError: A setting is impossible. A call raises it, before anything is sent, if
            its model has no price, or if a limit needs an output cap and it has none. After a
            response that cannot be read, the error has that response as `response`.
    """

    is_model_call = True
    _unpriced: set[str] | None = None
    """The models that it has let pass without a price, if it does so."""

    @settings.checked
    def __init__(
        self,
        prices: Prices | None = None,
        *,
        request: Callable[[ToolCall], Any] | None = None,
        usage: Callable[[Any], Any] | None = None,
        count_tokens: Callable[[str], int] | None = None,
        unseen_tokens: int | None = None,
    ) -> None:
        callbacks = {"request": request, "usage": usage, "count_tokens": count_tokens}
        self.callbacks = tuple(
            settings.callback(name, item) for name, item in callbacks.items() if item is not None
        )
        if unseen_tokens is not None:
            settings.count("unseen_tokens", unseen_tokens, minimum=0)
        self.fixed = None
        self.layer = _Follow(follows_any_iterator=usage is None)
        self._prices = PriceTable(prices)
        self._request, self._usage, self._count_tokens = request, usage, count_tokens
        self._unseen_tokens = unseen_tokens

    def _if_known(self) -> Self:
        """Return a twin by which, under no cost limit, a model with no price counts its tokens."""
        twin = copy.copy(self)
        twin._unpriced = set()
        return twin

    async def quote(self, call: ToolCall) -> Quote:
        request, arguments = await self._describe(call)
        try:
            survey = Survey(request.prompt)
        except RecursionError:
            raise ConfigurationError(
                f"the prompt of '{call.tool_name}' holds itself, or is nested too deeply to send"
            ) from None
        survey.note_searching(request.model, arguments)
        survey.draws |= "image" in request.model
        models = request.model, *requests.fallback_models(arguments)
        tariffs = {
            model: self._tariff_for(call, model, request.provider)
            for model in (*models, *survey.advisors)
        }
        sent = await self._count(call, survey.text) + max(map(survey.tokens_beside_text, models))
        earlier = size_of_earlier(arguments.get("previous_response_id"))
        sent += earlier or 0
        if earlier is None or survey.has_unseen or requests.refers_to_unseen(arguments):
            if self._unseen_tokens is None:
                windows = (tariffs[m].context_window or _ASSUMED_CONTEXT_WINDOW for m in models)
                sent = max(sent, *windows)
            else:
                sent += self._unseen_tokens
        # Claude caches only on request. Code between us and the SDK might add one.
        is_direct = sdks.sdk_of(call.tool.function) in ("anthropic", "botocore")
        may_cache = survey.asks_for_cache or not (is_direct and "claude" in request.model)
        reservation = Reservation(
            [tariffs[model] for model in models],
            [tariffs[model] for model in survey.advisors],
            sent,
            survey,
            arguments,
            may_write_cache=may_cache and any(t.charges_for_caching for t in tariffs.values()),
        )
        cap = request.max_output_tokens
        terms = _Terms(tariffs, service_of(arguments), Meter())
        if cap is not None and request._may_lower_cap:
            return _adjustable_quote(reservation, cap, terms)
        amounts = reservation.amounts(DEFAULT_OUTPUT_CAP if cap is None else cap)
        return Quote(amounts, requests.why_unbounded(call, request, arguments), terms)

    async def actual_use(
        self, call: ToolCall, quote: Quote, value: Any, error: BaseException | None
    ) -> Amounts | None:
        terms: _Terms = quote.terms
        is_unanswered = error is not None and not terms.meter.has_begun and value is NO_VALUE
        if is_unanswered and error and _was_turned_away(call, error):
            return Amounts(requests=1)
        try:
            if self._usage is None:
                used = _consumption(call, terms.meter, value, error)
            else:
                used = None if value is NO_VALUE else await self._ask_usage(call, value)
        except ConfigurationError as problem:
            if error is not None:
                return None  # A rejected result may well be unreadable, and has its own error.
            vars(problem)["response"] = value  # It has been paid for.
            raise
        if used is None:
            if error is None:
                emit("usage_missing", call, logging.WARNING, cost=to_dollars(quote.amounts.cost))
            return None
        # What the response says of the service wins over what was asked for.
        parts = [p._replace(service=terms.service + used.service) for p in (used, *used.others)]
        if (cost := used.stated_cost) is None:
            cost = sum(terms.tariff_of(part.model).charge(part) for part in parts)
        sent = sum(part.tokens.input_tokens for part in parts)
        return amounts_of(cost, sent, sum(part.tokens.output_tokens for part in parts))

    def covers(self, fallback: Callable[..., Any]) -> bool:
        return sdks.sdk_of(fallback) is not None

    def take_over_retries(
        self, function: Callable[..., Any]
    ) -> tuple[Callable[..., Any], Callable[[BaseException], bool] | None]:
        if (single := sdks.single_request(function)) is None:
            return function, None

        def has_one_left(error: BaseException) -> bool:
            call = current_call()
            return call is not None and call.retry < single.retries(call.kwargs)

        return single.send, has_one_left

    def _tariff_for(self, call: ToolCall, model: str, provider: str | None) -> Tariff:
        try:
            return self._prices.find(call.tool_name, model, provider)
        except ConfigurationError:
            if self._unpriced is None or limits_cost(call):
                raise
        if model not in self._unpriced:
            self._unpriced.add(model)
            emit("model_not_priced", call, logging.WARNING)
        return NO_CHARGE

    async def _describe(self, call: ToolCall) -> tuple[ModelRequest, dict[str, Any]]:
        """Return the request, and the SDK's arguments as far as they are known."""
        target = requests.target_of(call.tool)
        describe = self._request or getattr(target, "model_request", None)
        if describe is None:
            arguments = requests.arguments_of(call)
            if requests.model_in(arguments) is None:
                raise ConfigurationError(
                    f"LLMCost cannot read the request of '{call.tool_name}'; call it with model= "
                    f"and a provider's other keywords, or {_OTHER_SHAPES}"
                )
            requests.require_checkable(call, arguments)
            return requests.request_to(target, arguments), arguments
        role = "LLMCost(request=)" if self._request else "model_request"
        request = await consult(call, role, describe, call)
        if not isinstance(request, ModelRequest):
            raise settings.invalid(f"what {role} returns", "a ModelRequest", request)
        return request, requests.as_sent(request.prompt) if isinstance(request.prompt, dict) else {}

    async def _count(self, call: ToolCall, text: str) -> int:
        if self._count_tokens is None:
            return len(text.encode(errors="surrogatepass"))  # No token is shorter than a byte.
        count = await consult(call, "LLMCost(count_tokens=)", self._count_tokens, text)
        return settings.count("what LLMCost(count_tokens=) returns", count, minimum=0)

    async def _ask_usage(self, call: ToolCall, value: Any) -> Consumption | None:
        assert self._usage is not None
        tokens = await consult(call, "LLMCost(usage=)", self._usage, value)
        if not isinstance(tokens, TokenUsage | None):
            raise settings.invalid("what LLMCost(usage=) returns", "a TokenUsage", tokens)
        return None if tokens is None else Consumption.of(tokens)


def limits_cost(call: ToolCall) -> bool:
    own = call.tool.options.get("budget") or ()
    around = call.session.budgets_in_force if call.session else ()
    return any(budget.caps_cost for budget in (*own, *around))


def affordable_cap(default: int) -> int:
    """Return the output cap to send, inside a model call whose request named our default."""
    running = current_call()
    for call in running.outwards() if running else ():
        if isinstance(terms := read(call.attempt, "bill", "quote", "terms"), _Terms):
            return terms.lowered_cap or int(default)
    return int(default)


def _was_turned_away(call: ToolCall, error: BaseException) -> bool:
    if (beneath := sdks.underlying(error)) is error:
        return verdict_on(call, error).effect <= Effect.TURNED_AWAY
    return judge(beneath, RUNTIME.clock.wall(), asks_a_model=True).effect <= Effect.TURNED_AWAY


def _adjustable_quote(reservation: Reservation, cap: int, terms: _Terms) -> Quote:
    def shrink(resource: int, room: int) -> Quote | None:
        if (lower := reservation.highest_cap(cap, resource, room)) is None:
            return None
        return _adjustable_quote(reservation, lower, terms._replace(lowered_cap=lower))

    return Quote(reservation.amounts(cap), "", terms, shrink)


def _consumption(
    call: ToolCall, meter: Meter, value: Any, error: BaseException | None
) -> Consumption | None:
    response = value
    if meter.has_begun:
        response = meter.response if meter.is_final or value is not NO_VALUE else None
    elif value is NO_VALUE:
        response = read(error, "completion")  # A reply that `parse` found cut off.
    remedy = _OTHER_SHAPES
    try:
        if used := consumption_of(response):
            remember_size(response, used.tokens)
            return used
        is_known = meter.has_known_shape if meter.has_begun else has_known_shape(value)
        if value is NO_VALUE or value is None or is_known:
            return None
    except ImportError:
        remedy = f"install genai-prices, or {remedy}"
    raise ConfigurationError(
        f"LLMCost cannot read the usage in the {type(value).__name__} that '{call.tool_name}' "
        f"returned; {remedy}. Its reservation was charged, and the answer is in `response`"
    )


class _Follow:
    """Shows a stream's events to the attempt's meter."""

    def __init__(self, *, follows_any_iterator: bool) -> None:
        self._follows_any_iterator = follows_any_iterator

    def wrap(self, inner: Handler, tool: Tool) -> Handler:
        requests.require_direct_method(tool)

        async def run_item(call: ToolCall) -> Any:
            item = await inner(call)
            _meter_of(call).see(item)
            return item

        async def run(call: ToolCall) -> Any:
            given, asking = call.kwargs, requests.asking_for_usage(call)
            call.kwargs = asking or given
            try:
                value = await inner(call)
            finally:
                call.kwargs = given
            # What `usage=` reads may be an iterator of the user's own, and no stream of events.
            if not (self._follows_any_iterator or sdks.sdk_of(value.__class__)):
                return value
            return streams.follow(call, value, _meter_of(call), hides_usage=bool(asking))

        return run_item if tool.is_stream else run


def _meter_of(call: ToolCall) -> Meter:
    terms: _Terms = attempt_of(call).bill.quote.terms
    return terms.meter
