"""Finds a model's rates, in the user's table or else in genai-prices."""

import fnmatch
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, Protocol, TypeAlias

from agentguard.core import settings
from agentguard.core.runtime import RUNTIME
from agentguard.core.usage import to_picos
from agentguard.errors import ConfigurationError
from agentguard.spend.figures import Consumption

_Rate: TypeAlias = float | Decimal
Prices: TypeAlias = Mapping[str, Mapping[str, _Rate] | Sequence[_Rate] | int]

_MILLION = 1_000_000
# genai-prices takes far longer to infer a missing count than to read a zero.
_NO_EXTRAS = {"cache_write_1h_tokens": 0, "web_searches": 0, "storage_searches": 0}
_CACHED_BY_KIND = {f"cache_{kind}_read_tokens" for kind in ("text", "audio", "image", "video")}
_PREFIXES = {"bedrock": "aws", "cohere_chat": "cohere", "vertex_ai": "google", "xai": "x-ai"}
_DATE_SUFFIX = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")


class Tariff(Protocol):
    """One model's rates."""

    @property
    def context_window(self) -> int | None: ...

    @property
    def charges_for_caching(self) -> bool: ...

    def charge(self, used: Consumption) -> int:
        """Return the price in trillionths of a dollar."""
        ...

    def of_model(self, model: str) -> "Tariff":
        """Return the rates that apply if `model` answers in place of the one asked for."""
        ...


class PriceTable:
    def __init__(self, prices: Prices | None) -> None:
        if not isinstance(prices, Mapping | None):
            raise settings.invalid("prices", "a dict of models' names to their rates", prices)
        self._own = {
            settings.text("a model's name in prices", name).lower(): _own_rates(name, rates)
            for name, rates in (prices or {}).items()
        }
        self._patterns = sorted((name for name in self._own if "*" in name), key=len, reverse=True)

    def find(self, tool_name: str, model: str, provider: str | None) -> Tariff:
        """Return the model's rates, or raise `ConfigurationError`."""
        name = model.lower()
        matches = (pattern for pattern in self._patterns if fnmatch.fnmatchcase(name, pattern))
        for key in (name, _DATE_SUFFIX.sub("", name), *matches):
            if key in self._own:
                return self._own[key]
        other_way = ""
        try:
            # A model that runs locally has nothing to do with a hosted one of the same name.
            if provider != "ollama" and (listed := _look_up(name, provider)):
                return listed
        except ImportError:
            other_way = "install genai-prices, or "
        raise ConfigurationError(
            f"'{tool_name}' has no price for the model {model!r}; {other_way}give its dollars per "
            f"million tokens as LLMCost(prices={{{model!r}: {{'input': ..., 'output': ...}}}}), "
            f"or prices={{{model!r}: 0}} if it is free"
        )


class _OwnRates(NamedTuple):
    """In trillionths of a dollar for a million tokens."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    cache_write_1h: int

    @property
    def context_window(self) -> None:
        return None

    @property
    def charges_for_caching(self) -> bool:
        return max(self.cache_write, self.cache_write_1h) > self.input

    def charge(self, used: Consumption) -> int:
        tokens = used.tokens
        kept_an_hour = dict(used.extras).get("cache_write_1h_tokens", 0)
        total = (
            self.input
            * (tokens.input_tokens - tokens.cache_read_tokens - tokens.cache_write_tokens)
            + self.output * tokens.output_tokens
            + self.cache_read * tokens.cache_read_tokens
            + self.cache_write * (tokens.cache_write_tokens - kept_an_hour)
            + self.cache_write_1h * kept_an_hour
        )
        return -(-total // _MILLION)

    def of_model(self, model: str) -> Tariff:
        return self


NO_CHARGE: Tariff = _OwnRates(0, 0, 0, 0, 0)


def _own_rates(model: str, given: Any) -> _OwnRates:
    owner = f"prices[{model!r}]"
    if given == 0 and given is not False:
        given = (0, 0)
    if isinstance(given, tuple | list) and len(given) == 2:
        given = {"input": given[0], "output": given[1]}
    if not isinstance(given, Mapping):
        raise settings.invalid(owner, "a dict of rates, an (input, output) pair or 0", given)
    for name in given.keys() - _OwnRates._fields:
        raise settings.unknown_option(owner, str(name), _OwnRates._fields)
    if not given.keys() >= {"input", "output"}:
        raise ConfigurationError(f"{owner} needs 'input' and 'output', in $ per million tokens")
    rates = {name: to_picos(f"{owner}[{name!r}]", rate) for name, rate in given.items()}
    rates.setdefault("cache_read", rates["input"])
    rates.setdefault("cache_write_1h", rates.setdefault("cache_write", rates["input"]))
    return _OwnRates(**rates)


class _ListedRates(NamedTuple):
    """An entry of genai-prices."""

    provider: Any
    model: Any
    charges_for_caching: bool

    @property
    def context_window(self) -> int | None:
        window: int | None = self.model.context_window
        return window

    def charge(self, used: Consumption) -> int:
        from genai_prices import Usage

        tokens = used.tokens
        counts = {
            "input_tokens": tokens.input_tokens,
            "output_tokens": tokens.output_tokens,
            "cache_read_tokens": tokens.cache_read_tokens,
            "cache_write_tokens": tokens.cache_write_tokens,
            **_NO_EXTRAS,
            **dict(used.extras),
        }
        if "input_audio_tokens" in counts and _CACHED_BY_KIND.isdisjoint(counts):
            # Nothing says how much of the audio was cached.
            counts["cache_read_tokens"] = counts["cache_write_tokens"] = 0
        try:
            return self._price(Usage(**counts), used)
        except ValueError:  # The details contradict the totals, or lack what a rate needs.
            fees = {name: counts[name] for name in ("web_searches", "storage_searches")}
            plain = Usage(
                input_tokens=tokens.input_tokens, output_tokens=tokens.output_tokens, **fees
            )
            return self._price(plain, used)

    def _price(self, usage: Any, used: Consumption) -> int:
        price = self.model.calc_price(usage, self.provider, price_context=dict(used.service))
        return to_picos("a model's price", price.total_price)

    def of_model(self, model: str) -> Tariff:
        return _look_up(model.lower(), self.provider.id) or self


def _look_up(model: str, provider: str | None) -> _ListedRates | None:
    # A program may update genai-prices' list while it runs, so an answer is kept for a minute.
    return _search(model, provider, RUNTIME.clock.now() // 60)


@functools.lru_cache(256)
def _search(model: str, provider: str | None, minute: float) -> _ListedRates | None:
    from genai_prices import Usage, calc_price

    for name, where in _places_to_look(model, provider):
        try:
            found = calc_price(Usage(input_tokens=1), name, **where)
        except LookupError:
            continue
        # An entry may have no rate for tokens because none is known.
        if found.total_price or "free" in found.model.id:
            caches = found.model_price.cache_write_mtok is not None
            return _ListedRates(found.provider, found.model, caches)
    return None


def _places_to_look(model: str, provider: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    bare = model.rpartition("/")[2]  # Out of a resource's path or an ARN.
    if provider is not None:
        provider = "aws" if provider.startswith("https://bedrock-mantle.") else provider
        where = {"provider_api_url" if "://" in provider else "provider_id": provider}
        yield model, where
        yield model.removesuffix(":online"), where
        yield bare, where
    if prefixed := re.fullmatch(r"([\w-]+)[:/](.+)", model):
        where = {"provider_id": _PREFIXES.get(prefixed[1], prefixed[1])}
        yield prefixed[2], where
        yield bare, where
    yield model, {}
    yield model, {"provider_id": "openai"}  # Not all of its models' names give their maker away.
