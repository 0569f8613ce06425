import inspect
from dataclasses import dataclass

import anthropic
import openai
import pytest

from agentguard import LLMCost, guard
from tests.support.llm_server import LLMServer

HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Api:
    """One SDK method, sync or async, behind one async interface."""

    name: str
    is_async: bool
    server: LLMServer

    def __post_init__(self):
        self.sdk = anthropic if self.name == "messages" else openai
        self.model = "claude-haiku-4-5" if self.name == "messages" else "gpt-4o"
        self.cap = "max_output_tokens" if self.name == "responses" else "max_tokens"
        self.connect()

    def connect(self, **options):
        make = getattr(self.server, self.sdk.__name__)
        self.client = make(is_async=self.is_async, **options)
        resource = getattr(self.client, self.name)
        self.create = getattr(resource, "completions", resource).create

    def keywords(self, **changes):
        prompt = "input" if self.name == "responses" else "messages"
        return {"model": self.model, prompt: HELLO, self.cap: 100, **changes}

    def guarded(self, **options):
        create = guard(self.create, **{"cost": LLMCost(), **options})
        return lambda **changes: done(create(**self.keywords(**changes)))

    def price(self, input_tokens, output_tokens):
        """By the providers' list prices."""
        per_input, per_output = (1, 5) if self.name == "messages" else (2.5, 10)
        return pytest.approx((input_tokens * per_input + output_tokens * per_output) / 1e6)

    async def next(self, stream):
        return await anext(stream) if self.is_async else next(stream)

    async def drain(self, stream):
        return [event async for event in stream] if self.is_async else list(stream)


async def done(value):
    return await value if inspect.isawaitable(value) else value


@pytest.fixture(scope="package")
def _running():
    with LLMServer() as running:
        yield running


@pytest.fixture
def server(_running):
    _running.script("Hello")
    _running.requests.clear()
    return _running


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture(params=["chat", "responses", "messages"])
async def api(request, is_async, server):
    api = Api(request.param, is_async, server)
    yield api
    await done(api.client.close())


@pytest.fixture
def chat(server):
    return Api("chat", False, server)


@pytest.fixture
def responses(server):
    return Api("responses", False, server)


@pytest.fixture
def messages(server):
    return Api("messages", False, server)
