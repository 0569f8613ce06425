"""What a request reserves, seen as the estimate that stands when its response has no usage."""

import json
from dataclasses import dataclass

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentguard import Budget, ConfigurationError, LLMCost, ModelRequest, guard, session
from tests.spend.conftest import HELLO
from tests.support.llm_server import Reply

LONG = "x" * 5000
BASE64 = "QUJD" * 100_000


def reserved(cost=None, **keywords):
    with session() as run:
        guard(lambda **keywords: None, cost=cost or LLMCost())(
            **{"model": "gpt-4o", "messages": HELLO, "max_tokens": 100, **keywords}
        )
    return run.usage


def saying(*parts):
    return [{"role": "user", "content": list(parts)}]


class Form(pydantic.BaseModel):
    title: str = pydantic.Field(description=LONG)


@dataclass
class Part:
    content: str


@settings(max_examples=50)
@given(st.text())
def test_text_in_any_script_reserves_a_token_for_each_byte_and_little_more(text):
    tokens = reserved(messages=[{"role": "user", "content": text}]).input_tokens
    assert 0 < tokens - len(text.encode()) < 150


@pytest.mark.parametrize(
    "keywords",
    [
        {"system": LONG},
        {"instructions": LONG},
        {"tools": [{"name": "search", "input_schema": {"properties": {LONG: {}}}}]},
        {"response_format": Form},
        {"extra_body": {"documents": [LONG]}},
        {"messages": [Form(title=LONG)]},
        {"messages": (Part(LONG),)},
        {"messages": saying({"type": "document", "source": {"type": "text", "data": LONG}})},
        {"messages": saying({"type": "tool_use", "input": {"type": "file", "name": LONG}})},
    ],
)
def test_everything_that_the_model_reads_is_reserved(keywords):
    assert 5000 < reserved(**keywords).input_tokens < 7000


def test_the_providers_instructions_for_tools_are_reserved():
    assert reserved(tools=[{"name": "ping"}]).input_tokens > 1000


def test_every_choice_reserves_the_output_cap():
    assert reserved(n=3).output_tokens == 300
    assert reserved(extra_body={"max_tokens": 900}).output_tokens == 900


@pytest.mark.parametrize(
    "image",
    [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}},
        {"type": "input_image", "file_id": "file-1"},
        {"type": "image", "source": {"type": "base64", "data": BASE64}},
        {"kind": "binary", "media_type": "image/png", "data": b"png"},
    ],
)
def test_an_image_reserves_a_fixed_amount_whatever_its_encoding(image):
    assert 32_000 < reserved(messages=saying(image, image)).input_tokens < 33_000
    assert reserved(model="gpt-4o-mini", messages=saying(image)).input_tokens > 48_169


@pytest.mark.parametrize(
    "keywords",
    [
        {"messages": saying({"type": "file", "file": {"file_id": "file-1"}})},
        {"messages": saying({"type": "document", "source": {"type": "base64", "data": BASE64}})},
        {"messages": [{"role": "user", "content": iter([])}]},
        {"previous_response_id": "resp_from_elsewhere"},
        {"conversation": "conv_1"},
        {"prompt": {"id": "pmpt_1"}},
        {"tools": [{"type": "mcp"}]},
    ],
)
def test_input_of_unknown_size_reserves_the_context_window_or_a_stated_amount(keywords):
    assert reserved(**keywords).input_tokens == 128_000
    assert 9000 < reserved(LLMCost(unseen_tokens=9000), **keywords).input_tokens < 13_000


@pytest.mark.parametrize("stream", [False, True])
async def test_continuing_a_response_seen_here_reserves_its_size(responses, server, stream):
    server.script(Reply("Hi", input_tokens=3000, output_tokens=500, extra={"id": f"r_{stream}"}))
    first = await responses.guarded()(stream=stream)
    list(first)
    assert 3500 < reserved(previous_response_id=f"r_{stream}").input_tokens < 3700


@pytest.mark.parametrize(
    ("keywords", "per_input", "per_output", "fees"),
    [
        ({"model": "claude-haiku-4-5"}, 1.25, 5, 0),
        ({"model": "claude-haiku-4-5", "cache_control": {"ttl": "1h"}}, 2, 5, 0),
        ({"model": "gpt-5.4", "system": "x" * 280_000}, 5, 22.5, 0),
        ({"service_tier": "priority"}, 4.25, 17, 0),
        ({"model": "gpt-5", "service_tier": "flex"}, 1.25, 10, 0),
        ({"tools": [{"type": "web_search"}], "max_tool_calls": 3}, 2.5, 10, 0.03),
        (
            {
                "model": "gpt-audio",
                "audio": {"voice": "alloy"},
                "messages": saying({"type": "input_audio", "input_audio": {"data": "QUJD"}}),
            },
            32,
            64,
            0,
        ),
    ],
)
def test_tokens_are_reserved_at_the_dearest_rate_they_can_get(
    keywords, per_input, per_output, fees
):
    usage = reserved(**keywords)
    dollars = (usage.input_tokens * per_input + 100 * per_output) / 1e6 + fees
    assert usage.cost == pytest.approx(dollars)


def test_a_tokenizer_makes_the_reservation_tighter():
    cost = LLMCost(count_tokens=lambda text: len(text) // 5)
    assert 1000 < reserved(cost, system=LONG).input_tokens < 1200


def test_a_prompt_that_holds_itself_is_refused():
    prompt = []
    prompt.append(prompt)
    with pytest.raises(ConfigurationError, match="holds itself"):
        guard(lambda: None, cost=LLMCost(request=lambda call: ModelRequest("gpt-4o", prompt, 1)))()


def test_embeddings_need_no_output_cap(chat):
    embed = guard(
        chat.client.embeddings.create, cost=LLMCost(), budget=Budget(max_cost=1, max_requests=1)
    )
    with session() as run:
        embed(model="text-embedding-3-small", input="Hello")
    assert run.usage.cost == pytest.approx(10 * 0.02 / 1e6)


def test_an_argument_without_a_value_reserves_nothing():
    prompt = {"input": "Hello", "conversation": None, "previous_response_id": None}
    cost = LLMCost(request=lambda call: ModelRequest("gpt-4o", prompt, 1))
    assert reserved(cost).input_tokens < 200


def test_arguments_are_reserved_as_the_json_that_they_are_sent_as():
    rows = {"rows": [{"type": "file", "id": "é\n" * 10} for _ in range(1000)]}
    sent = len(json.dumps(rows, ensure_ascii=False, separators=(",", ":")).encode())
    tokens = reserved(messages=saying({"type": "tool_use", "input": rows})).input_tokens
    assert sent < tokens < sent + 200
