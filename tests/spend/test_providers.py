"""Each provider's real SDK, against a server on loopback."""

import binascii
import inspect
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

import openai
import pytest

from agentguard import (
    Budget,
    BudgetExceededError,
    ConfigurationError,
    LLMCost,
    Usage,
    guard,
    session,
)
from tests.spend.conftest import HELLO, done
from tests.support import optional
from tests.support.http import refusing_socket
from tests.support.llm_server import Failure


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        status, (kind, body) = 200, server.reply
        if len(server.requests) <= server.failures:
            status = server.status
            kind, body = plain({"message": "busy", "error": {"message": "busy"}})
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def http(monkeypatch):
    for download in (
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "MODEL_COST_MAP",
        "POLICY_TEMPLATES",
    ):
        monkeypatch.setenv(f"LITELLM_LOCAL_{download}", "True")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.failures, server.status = [], 0, 503
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def plain(data):
    return "application/json", json.dumps(data).encode()


def sse(*events):
    return "text/event-stream", "".join(f"data: {json.dumps(e)}\n\n" for e in events).encode()


def aws_events(**events):
    body = b""
    for name, data in events.items():
        headers = b"".join(
            bytes([len(key)]) + key + b"\x07" + struct.pack(">H", len(value)) + value
            for key, value in ((b":message-type", b"event"), (b":event-type", name.encode()))
        )
        payload = json.dumps(data).encode()
        frame = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
        frame += struct.pack(">I", binascii.crc32(frame)) + headers + payload
        body += frame + struct.pack(">I", binascii.crc32(frame))
    return "application/vnd.amazon.eventstream", body


class Call(NamedTuple):
    method: Any
    keywords: dict
    reply: tuple
    rates: tuple


USAGE = {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150}
SAID = {"role": "assistant", "content": "Hi"}


def chat_reply(model, stream, last):
    head = {"id": "1", "created": 1, "model": model, "object": "chat.completion"}
    if not stream:
        choice = {"index": 0, "finish_reason": "stop", "message": SAID}
        return plain(head | {"choices": [choice], "usage": USAGE})
    head["object"] += ".chunk"
    first = head | {"choices": [{"index": 0, "delta": SAID, "finish_reason": None}]}
    ending = head | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
    return sse(first, ending | last)


def google(url, stream, is_async):
    options = {"base_url": url, "retry_options": {"attempts": 3}}
    client = optional.module("google.genai").Client(api_key="x", http_options=options)
    models = client.aio.models if is_async else client.models
    models.keeps_open = client
    first = {"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]}
    used = {"promptTokenCount": 100, "candidatesTokenCount": 20, "thoughtsTokenCount": 30}
    last = first | {"usageMetadata": used}
    return Call(
        models.generate_content_stream if stream else models.generate_content,
        {"model": "gemini-2.5-flash", "contents": "Hello", "config": {"max_output_tokens": 99}},
        sse(first, last) if stream else plain(last),
        (0.3, 2.5),
    )


def bedrock(url, stream, is_async):
    if is_async:
        pytest.skip("botocore is sync")
    keys = {"aws_access_key_id": "x", "aws_secret_access_key": "x"}
    aws = optional.module("botocore.session").get_session()
    client = aws.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, **keys)
    used = {"usage": {"inputTokens": 100, "outputTokens": 50, "totalTokens": 150}}
    return Call(
        client.converse_stream if stream else client.converse,
        {
            "modelId": "us.amazon.nova-pro-v1:0",
            "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
            "inferenceConfig": {"maxTokens": 99},
        },
        aws_events(messageStart={"role": "assistant"}, metadata=used) if stream else plain(used),
        (0.8, 3.2),
    )


def cohere(url, stream, is_async):
    sdk = optional.module("cohere")
    client = (sdk.AsyncClientV2 if is_async else sdk.ClientV2)(api_key="x", base_url=url)
    billed = {"billed_units": {"input_tokens": 100, "output_tokens": 50}}
    ending = {"finish_reason": "COMPLETE", "usage": billed}
    events = sse({"type": "message-start"}, {"type": "message-end", "delta": ending})
    return Call(
        client.chat_stream if stream else client.chat,
        {"model": "command-a-03-2025", "messages": HELLO, "max_tokens": 99},
        events if stream else plain(ending | {"id": "1", "message": {"role": "assistant"}}),
        (2.5, 10),
    )


def groq(url, stream, is_async):
    sdk, model = optional.module("groq"), "llama-3.3-70b-versatile"
    return Call(
        (sdk.AsyncGroq if is_async else sdk.Groq)(
            api_key="x", base_url=url
        ).chat.completions.create,
        {"model": model, "messages": HELLO, "max_tokens": 99, "stream": stream},
        chat_reply(model, stream, {"x_groq": {"usage": USAGE}}),
        (0.59, 0.79),
    )


def mistral(url, stream, is_async):
    sdk, utils = optional.module("mistralai.client"), optional.module("mistralai.client.utils")
    retries = utils.RetryConfig("backoff", utils.BackoffStrategy(1, 5, 1.1, 2000), True)
    client = sdk.Mistral(api_key="x", server_url=url, retry_config=retries)
    client.chat.keeps_open = client
    return Call(
        getattr(client.chat, ("stream" if stream else "complete") + "_async" * is_async),
        {"model": "codestral-latest", "messages": HELLO, "max_tokens": 99},
        chat_reply("codestral-latest", stream, {"usage": USAGE}),
        (0.3, 0.9),
    )


def litellm(url, stream, is_async):
    sdk = optional.module("litellm")
    sdk.telemetry = False
    keywords = {"model": "openai/gpt-4o", "messages": HELLO, "max_tokens": 99, "stream": stream}
    return Call(
        sdk.acompletion if is_async else sdk.completion,
        keywords | {"api_key": "x", "api_base": url},
        chat_reply("gpt-4o", stream, {"usage": USAGE}),
        (2.5, 10),
    )


def ollama(url, stream, is_async):
    sdk, first = optional.module("ollama"), {"model": "house", "message": SAID, "done": False}
    last = first | {"done": True, "prompt_eval_count": 100, "eval_count": 50}
    return Call(
        (sdk.AsyncClient if is_async else sdk.Client)(url).chat,
        {"model": "house", "messages": HELLO, "options": {"num_predict": 99}, "stream": stream},
        ("application/x-ndjson", "\n".join(map(json.dumps, [first] * stream + [last])).encode()),
        (1, 2),
    )


RETRYING = [google, bedrock, cohere, groq, mistral, litellm]


async def ask(call, http, **options):
    http.reply = call.reply
    method = guard(call.method, cost=LLMCost({"house": (1, 2)}), **options)
    answer = await done(method(**call.keywords))
    answer = answer.get("stream", answer) if isinstance(answer, dict) else answer
    if inspect.isasyncgen(answer) or type(answer).__name__ == "_AsyncStream":
        return [event async for event in answer]
    return list(answer) if hasattr(answer, "__next__") else answer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", [*RETRYING, ollama])
async def test_a_call_is_charged_what_it_used(provider, stream, is_async, http):
    call = provider(http.url, stream, is_async)
    with session(budget=Budget(max_cost=0.01)) as run:
        assert await ask(call, http)
    cost = (100 * call.rates[0] + 50 * call.rates[1]) / 1e6
    assert run.usage == Usage(pytest.approx(cost), 0, 1, 100, 50)


@pytest.mark.parametrize("provider", RETRYING)
async def test_an_sdks_retries_happen_where_the_budget_sees_them(provider, is_async, http, clock):
    call, http.failures = provider(http.url, False, is_async), 2
    with session(budget=Budget(max_requests=1)) as run, pytest.raises(BudgetExceededError):
        await ask(call, http)
    assert (len(http.requests), run.usage) == (1, Usage(requests=1))
    http.requests.clear()
    with session() as run:
        await ask(call, http)
    assert (len(http.requests), run.usage.requests, run.usage.output_tokens) == (3, 3, 50)


async def test_the_clients_number_of_retries_holds_unless_the_guard_has_its_own(api, server, clock):
    client = api.client.with_options(max_retries=3)
    resource = getattr(client, api.name)
    resource = getattr(resource, "completions", resource)
    for method in (resource.create, resource.with_raw_response.create):
        for options, requests in (({}, 4), ({"max_retries": 1}, 2), ({"max_retries": 0}, 1)):
            server.script(*[Failure(500)] * 9)
            server.requests.clear()
            with session() as run, pytest.raises(api.sdk.InternalServerError):
                await done(guard(method, cost=LLMCost(), **options)(**api.keywords()))
            assert len(server.requests) == run.usage.requests == requests
    assert client.max_retries == 3


async def test_an_overload_that_litellm_calls_a_500_is_free(http):
    call, http.failures, http.status = litellm(http.url, False, False), 1, 529
    call.keywords["model"] = "anthropic/claude-haiku-4-5"
    with session() as run, pytest.raises(openai.InternalServerError):
        await ask(call, http, max_retries=0)
    assert run.usage == Usage(requests=1)


def test_openais_global_client_keeps_its_setting(http, monkeypatch):
    monkeypatch.setattr(openai, "api_key", "x")
    monkeypatch.setattr(openai, "base_url", f"{http.url}/")
    http.failures, http.reply = 9, plain({})
    create = guard(openai.chat.completions.create, cost=LLMCost(), max_retries=0)
    with pytest.raises(openai.InternalServerError):
        create(model="gpt-4o", messages=HELLO)
    assert (len(http.requests), openai.max_retries) == (1, 2)


async def test_litellms_global_retries_are_seen_too(http, monkeypatch, clock):
    call, http.failures = litellm(http.url, False, False), 9
    monkeypatch.setattr(optional.module("litellm"), "num_retries", 1)
    with session() as run, pytest.raises(openai.APIError):
        await ask(call, http)
    assert len(http.requests) == run.usage.requests == 2


@pytest.mark.parametrize("provider", [*RETRYING, ollama])
async def test_a_request_that_was_never_sent_is_free(provider, http):
    with refusing_socket() as holder, session() as run:
        call = provider(f"http://127.0.0.1:{holder.getsockname()[1]}", False, False)
        with pytest.raises(Exception, match=r"(?i)connect"):
            await ask(call, http, max_retries=0)
    assert run.usage == Usage(requests=1)


@pytest.mark.parametrize("provider", [google, bedrock, ollama])
async def test_a_missing_cap_is_named_as_the_sdk_names_it(provider, http):
    call = provider(http.url, False, False)
    (holder,) = {"config", "inferenceConfig", "options"} & call.keywords.keys()
    (name,) = call.keywords.pop(holder)
    with pytest.raises(ConfigurationError, match=f"{holder}={{'{name}'"):
        await ask(call, http, budget=Budget(max_cost=1))
    assert not http.requests


async def test_googles_own_tool_loop_is_refused_under_a_limit(http):
    call = google(http.url, False, False)
    call.keywords["config"]["tools"] = [lambda: None]
    with pytest.raises(ConfigurationError, match="automatic_function_calling"):
        await ask(call, http, budget=Budget(max_cost=1))


@pytest.mark.parametrize("name", ["anthropic", "groq", "ollama"])
def test_a_langchain_model_is_priced_and_gets_a_cap_that_the_budget_can_pay(name, http):
    from langchain.agents import create_agent

    from agentguard.integrations.langchain import GuardMiddleware

    make = getattr(optional.module(f"langchain_{name}"), f"Chat{name.title()}")
    if name == "anthropic":
        written = {"ephemeral_5m_input_tokens": 40, "ephemeral_1h_input_tokens": 60}
        used = {"input_tokens": 0, "output_tokens": 50, "cache_creation_input_tokens": 100}
        reply = {"id": "1", "type": "message", "role": "assistant", "model": "claude-haiku-4-5"}
        http.reply = plain(reply | {"content": [], "usage": used | {"cache_creation": written}})
        model = make(model="claude-haiku-4-5", api_key="x", base_url=http.url, max_tokens=300)
        cost = 40 * 1.25 + 60 * 2 + 50 * 5
    else:
        call = {"groq": groq, "ollama": ollama}[name](http.url, False, False)
        http.reply, cost = call.reply, 100 * call.rates[0] + 50 * call.rates[1]
        model = make(model=call.keywords["model"], api_key="x", base_url=http.url)
    middleware = GuardMiddleware(model_cost=LLMCost({"house": (1, 2)}))
    with session(budget=Budget(max_cost=1, max_output_tokens=300)) as run:
        create_agent(model, [], middleware=[middleware]).invoke({"messages": HELLO})
    (sent,) = http.requests
    assert (sent.get("max_tokens") or sent["options"]["num_predict"]) == 300
    assert run.usage.cost == pytest.approx(cost / 1e6)
