"""Works out the most that a request can cost."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cachetools

from agentguard._support.locking import LOCK
from agentguard.core.usage import Amounts, to_picos
from agentguard.spend.figures import Consumption, TokenUsage, read, service_of
from agentguard.spend.prices import Tariff
from agentguard.spend.prompts import Survey

_REMEMBERED_RESPONSES = 10_000
_UNLISTED_SEARCH_FEE = to_picos("a search's fee", 0.02)
_SHORTEST_CAP = 16  # OpenAI refuses less.


class Reservation(NamedTuple):
    """A request, as far as its price depends on it.

    Attributes:
        tariffs: Those of the models of which one will answer.
        advisors: Those of the models that it may consult besides.
        sent: The most input that a model can be given.
        may_write_cache: False if the provider surely will not charge for that.
    """

    tariffs: Sequence[Tariff]
    advisors: Sequence[Tariff]
    sent: int
    survey: Survey
    arguments: Mapping[str, Any]
    may_write_cache: bool

    def amounts(self, cap: int) -> Amounts:
        ways = self._dearest_ways(cap)
        cost = max(self._charge(tariff, way) for tariff in self.tariffs for way in ways)
        cost += sum(max(map(advisor.charge, ways)) for advisor in self.advisors)
        models = 1 + len(self.advisors)
        return amounts_of(cost, self.sent * models, cap * models)

    def highest_cap(self, below: int, resource: int, room: int) -> int | None:
        """Return the highest output cap at which a resource fits `room`, if there is one."""
        thinking = read(self.arguments.get("thinking"), "budget_tokens")  # A cap must exceed it.
        fits, too_high = _SHORTEST_CAP + (thinking or 0), below
        if fits >= too_high or self.amounts(fits)[resource] > room:
            return None
        while too_high - fits > 1:
            middle = (fits + too_high) // 2
            if self.amounts(middle)[resource] <= room:
                fits = middle
            else:
                too_high = middle
        return fits

    def _charge(self, tariff: Tariff, way: Consumption) -> int:
        cost = tariff.charge(way)
        searches = self.survey.searches.get("web_searches", 0)
        # A router states the cost afterwards, with a fee that the model's price may not show.
        if searches and self.survey.searches_by_router:
            cost += searches * _UNLISTED_SEARCH_FEE
        return cost

    def _dearest_ways(self, written: int) -> list[Consumption]:
        """Return the ways in which the tokens could be billed, of which one is the dearest."""
        sent, survey = self.sent, self.survey
        tokens, extras = TokenUsage(sent, written), tuple(survey.searches.items())
        if survey.speaks or "audio" in self.arguments:
            extras += (("output_audio_tokens", written),)
        elif survey.draws:
            extras += (("output_image_tokens", written),)
        ways = [Consumption(tokens, extras)]
        if self.may_write_cache:
            for_an_hour = (("cache_write_1h_tokens", sent),) if survey.caches_for_an_hour else ()
            stored = TokenUsage(sent, written, cache_write_tokens=sent)
            ways.append(Consumption(stored, extras + for_an_hour))
        if survey.has_audio:
            ways.append(Consumption(tokens, (*extras, ("input_audio_tokens", sent))))
        if service := service_of(self.arguments):  # The provider may or may not grant it.
            ways += [way._replace(service=service) for way in ways]
        return ways


def amounts_of(cost: int, sent: int, written: int) -> Amounts:
    """Return one request's."""
    return Amounts(cost, 0, 1, sent, written, sent + written)


_sizes: cachetools.LRUCache[str, int] = cachetools.LRUCache(_REMEMBERED_RESPONSES)


def remember_size(response: Any, tokens: TokenUsage) -> None:
    """Note how much a request that continues this response will read."""
    if read(response, "object") == "response" and isinstance(key := read(response, "id"), str):
        with LOCK:
            _sizes[key] = tokens.input_tokens + tokens.output_tokens


def size_of_earlier(response_id: Any) -> int | None:
    with LOCK:
        return _sizes.get(str(response_id)) if response_id else 0
