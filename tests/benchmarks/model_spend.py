"""Replays recorded model calls through `LLMCost`, and compares each charge with the known cost.

python tests/benchmarks/model_spend.py model_calls.jsonl.gz [--misses]

A line has `provider`, `api`, `base_url`, `streamed`, `request`, `response` and `cost`.
"""

import base64
import collections
import gzip
import json
import logging
import statistics
import sys
from types import SimpleNamespace

import anthropic
import openai
from google.genai import types as google

from agentguard import Budget, LLMCost, guard, session


def typed(row, data):
    """Return a response or an event as the SDK would."""
    api, streamed = row["api"], row["streamed"]
    if api == "google":
        # As the SDK does, drop the fields that it does not know.
        return google.GenerateContentResponse._from_response(response=data, kwargs={})
    if api == "anthropic":
        beta = anthropic.types.beta
        kind = beta.BetaRawMessageStreamEvent if streamed else beta.BetaMessage
        return anthropic._models.construct_type(type_=kind, value=data)
    chat, responses = openai.types.chat, openai.types.responses
    kinds = {
        "openai-chat": (chat.ChatCompletion, chat.ChatCompletionChunk),
        "openai-responses": (responses.Response, responses.ResponseStreamEvent),
    }
    if api not in kinds:
        return data
    return openai._models.construct_type(type_=kinds[api][streamed], value=data)


def with_bytes(value, name=""):
    if isinstance(value, dict):
        return {key: with_bytes(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [with_bytes(item) for item in value]
    if name in ("data", "bytes") and isinstance(value, str):
        try:
            return base64.urlsafe_b64decode(value + "==")
        except ValueError:
            return value
    return value


class Resource:
    def __init__(self, row, run):
        self.row, self.run, self.reserved = row, run, None
        if row["api"].startswith(("openai", "anthropic")):
            self._client = SimpleNamespace(base_url=row["base_url"])

    def create(self, **request):
        self.reserved = self.run.usage.cost
        return typed(self.row, self.row["response"])

    def stream(self, **request):
        self.reserved = self.run.usage.cost
        for event in self.row["response"]:
            yield typed(self.row, event)


def replay(row):
    """Return what was reserved, and what was charged."""
    request = with_bytes(row["request"]) if row["api"] in ("google", "bedrock") else row["request"]
    with session(budget=Budget(max_cost=1000)) as run:
        resource = Resource(row, run)
        if row["streamed"]:
            list(guard(resource.stream, cost=LLMCost())(**request))
        else:
            guard(resource.create, cost=LLMCost())(**request)
    return resource.reserved, run.usage.cost


def main(path, *flags):
    logging.disable(logging.WARNING)
    calls, right, ratios, over = collections.Counter(), collections.Counter(), [], 0
    with gzip.open(path) as lines:
        rows = list(map(json.loads, lines))
    for number, row in enumerate(rows):
        calls[row["provider"]] += 1
        try:
            reserved, charged = replay(row)
        except Exception as error:
            problem = repr(error)
        else:
            costs = row["cost"], row.get("off_peak_cost", row["cost"])
            is_right = any(abs(charged - cost) <= cost / 100 for cost in costs)
            is_over = max(charged, min(costs)) > reserved
            right[row["provider"]] += is_right
            over += is_over
            ratios += [reserved / row["cost"]] if row["cost"] else []
            problem = (is_over or not is_right) and f"{reserved=} {charged=} {costs=}"
        if problem and "--misses" in flags:
            print(number, row["provider"], row["request"].get("model"), problem)
    for provider, count in calls.most_common():
        print(f"{provider:12} {right[provider]:4} of {count}")
    print(f"within 1%: {right.total()} of {len(rows)} ({right.total() / len(rows):.1%})")
    print(f"cost more than was reserved: {over} ({over / len(rows):.1%})")
    print(f"median reservation: {statistics.median(ratios):.0f} times the cost")


if __name__ == "__main__":
    main(*sys.argv[1:])
