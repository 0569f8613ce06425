"""The price of a model call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import cachetools

from agentguard._support.locking import LOCK
from agentguard._support.values import NO_VALUE
from agentguard.core import settings
from agentguard.core.call import ToolCall, attempt_of
from agentguard.core.callbacks import consult
from agentguard.core.layer import Handler
from agentguard.core.pricing import Price, Quote
from agentguard.core.tool import Tool
from agentguard.core.usage import Amounts
from agentguard.core.verdicts import verdict_on
from agentguard.errors import ConfigurationError
from agentguard.failures import Effect
from agentguard.spend import requests, streams
from agentguard.spend.figures import Consumption, ModelRequest, TokenUsage, read, service_of
from agentguard.spend.prices import Prices, PriceTable, Tariff
from agentguard.spend.prompts import Survey
from agentguard.spend.responses import Meter, consumption_of

_ASSUMED_CONTEXT_WINDOW = 1_000_000
_ASSUMED_OUTPUT_TOKENS = 4_096  # For a request with no cap, which no limit lets through.
_REMEMBERED_RESPONSES = 10_000


class _Terms(NamedTuple):
    """What settling needs from the time of the quote."""

    tariff: Tariff
    service: tuple[tuple[str, str], ...]
    meter: Meter


class LLMCost(Price):
    """The price of a model call, for `guard(client.chat.completions.create, cost=LLMCost())`.

    It reserves the most that the prompt and the output cap can cost, and settles from the usage in
    the response. It reads OpenAI chat, OpenAI responses and Anthropic messages, streamed or not.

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
            its model has no price, or if a limit needs an output cap and it has none.
    """

    is_model_call = True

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
        self.layer = _Follow()
        self._prices = PriceTable(prices)
        self._request, self._usage, self._count_tokens = request, usage, count_tokens
        self._unseen_tokens = unseen_tokens

    async def quote(self, call: ToolCall) -> Quote:
        request, arguments = await self._describe(call)
        tariff = self._tariff_for(call, request)
        try:
            survey = Survey(request.prompt)
        except RecursionError:
            raise ConfigurationError(
                f"the prompt of '{call.tool_name}' holds itself, or is nested too deeply to send"
            ) from None
        sent = await self._count(call, survey.text) + survey.tokens_beside_text(request.model)
        earlier = _size_of_earlier(arguments.get("previous_response_id"))
        sent += earlier or 0
        if earlier is None or survey.has_unseen or requests.refers_to_unseen(arguments):
            if self._unseen_tokens is None:
                sent = max(sent, tariff.context_window or _ASSUMED_CONTEXT_WINDOW)
            else:
                sent += self._unseen_tokens
        cap = request.max_output_tokens
        tokens = TokenUsage(sent, _ASSUMED_OUTPUT_TOKENS if cap is None else cap)
        service = service_of(arguments)
        cost = max(map(tariff.charge, _dearest_ways(tokens, survey, arguments)))
        advice = "" if cap is not None else _ask_for_a_cap(call, arguments)
        return Quote(_amounts(cost, tokens), advice, _Terms(tariff, service, Meter()))

    async def actual_use(
        self, call: ToolCall, quote: Quote, value: Any, error: BaseException | None
    ) -> Amounts | None:
        tariff, service, meter = quote.terms
        is_unanswered = error is not None and not meter.has_begun and value is NO_VALUE
        if is_unanswered and error and verdict_on(call, error).effect <= Effect.TURNED_AWAY:
            return Amounts(requests=1)
        if self._usage is not None:
            used = None if value is NO_VALUE else await self._ask_usage(call, value, error)
        else:
            if meter.has_begun:
                value = meter.response if meter.is_final or value is not NO_VALUE else None
            elif value is NO_VALUE:
                value = read(error, "completion")  # A reply that `parse` found cut off.
            if used := consumption_of(value):
                _remember_size(value, used.tokens)
        if used is None:
            return None
        if used.model:
            tariff = tariff.of_model(used.model)
        # What the response says of the service wins over what was asked for.
        return _amounts(tariff.charge(used._replace(service=service + used.service)), used.tokens)

    def covers(self, fallback: Callable[..., Any]) -> bool:
        return requests.is_of_an_sdk(fallback)

    def _tariff_for(self, call: ToolCall, request: ModelRequest) -> Tariff:
        """Raises `ConfigurationError` if the model's price is unknown, and only then."""
        return self._prices.find(call.tool_name, request.model, request.provider)

    async def _describe(self, call: ToolCall) -> tuple[ModelRequest, dict[str, Any]]:
        """Return the request, and the SDK's arguments as far as they are known."""
        target = requests.target_of(call.tool)
        describe = self._request or getattr(target, "model_request", None)
        if describe is None:
            arguments = requests.arguments_of(call)
            if "model" not in arguments:
                raise ConfigurationError(
                    f"LLMCost cannot price '{call.tool_name}', which was called without model=; "
                    "pass it, or describe the call with LLMCost(request=...)"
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

    async def _ask_usage(
        self, call: ToolCall, value: Any, error: BaseException | None
    ) -> Consumption | None:
        assert self._usage is not None
        try:
            tokens = await consult(call, "LLMCost(usage=)", self._usage, value)
            if not isinstance(tokens, TokenUsage | None):
                raise settings.invalid("what LLMCost(usage=) returns", "a TokenUsage", tokens)
        except ConfigurationError:
            if error is None:
                raise
            return None  # A rejected result may well be unreadable, and has its own error.
        return None if tokens is None else Consumption.of(tokens)


class _Follow:
    """Shows a stream's events to the attempt's meter."""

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
            return streams.follow(call, value, _meter_of(call), hides_usage=bool(asking))

        return run_item if tool.is_stream else run


def _meter_of(call: ToolCall) -> Meter:
    terms: _Terms = attempt_of(call).bill.quote.terms
    return terms.meter


def _dearest_ways(
    tokens: TokenUsage, survey: Survey, arguments: dict[str, Any]
) -> list[Consumption]:
    """Return the ways in which these tokens could be billed, of which one is the dearest."""
    sent, written = tokens.input_tokens, tokens.output_tokens
    extras = tuple(survey.searches.items())
    if "audio" in arguments:
        extras += (("output_audio_tokens", written),)
    for_an_hour = (("cache_write_1h_tokens", sent),) if survey.caches_for_an_hour else ()
    ways = [
        Consumption(tokens, extras),
        Consumption(TokenUsage(sent, written, cache_write_tokens=sent), extras + for_an_hour),
    ]
    if survey.has_audio:
        ways.append(Consumption(tokens, (*extras, ("input_audio_tokens", sent))))
    if service := service_of(arguments):  # The provider may or may not grant it.
        ways += [way._replace(service=service) for way in ways]
    return ways


def _amounts(cost: int, tokens: TokenUsage) -> Amounts:
    sent, written = tokens.input_tokens, tokens.output_tokens
    return Amounts(cost, 0, 1, sent, written, sent + written)


def _ask_for_a_cap(call: ToolCall, arguments: dict[str, Any]) -> str:
    return (
        f"'{call.tool_name}' is under a cost or token limit, but nothing caps its output, so it "
        f"could pass that limit; set {requests.cap_parameter(call, arguments)}"
    )


_sizes: cachetools.LRUCache[str, int] = cachetools.LRUCache(_REMEMBERED_RESPONSES)


def _remember_size(response: Any, tokens: TokenUsage) -> None:
    """Note how much a request that continues this response will read."""
    if read(response, "object") == "response" and isinstance(key := read(response, "id"), str):
        with LOCK:
            _sizes[key] = tokens.input_tokens + tokens.output_tokens


def _size_of_earlier(response_id: Any) -> int | None:
    with LOCK:
        return _sizes.get(str(response_id)) if response_id else 0
