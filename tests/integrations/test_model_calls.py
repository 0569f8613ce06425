"""Model calls are charged to the session: real clients against a server on loopback."""

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_model_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentguard import Budget, BudgetExceededError, ConfigurationError, LLMCost, session
from agentguard.integrations.anthropic import GuardedClient
from agentguard.integrations.langchain import GuardMiddleware
from agentguard.integrations.openai_agents import guard_agent, guard_run_config
from agentguard.integrations.pydantic_ai import GuardCapability
from tests.integrations.drivers import FakeChat
from tests.support.llm_server import Failure, Reply

COST = LLMCost({"priced": {"input": 1, "output": 10, "cache_read": 0.5}})
REPLY = Reply("Done", input_tokens=100, cache_read_tokens=40, output_tokens=20)
PRICE = (60 * 1 + 40 * 0.5 + 20 * 10) / 1e6


def openai_chat(llm, name):
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=llm.openai(is_async=True)))


def pydantic_ai_agent(model, cap=None):
    settings = cap and {"max_tokens": cap}
    capabilities = [GuardCapability(model_cost=COST)]
    return pydantic_ai.Agent(model, model_settings=settings, capabilities=capabilities)


async def pydantic_ai_run(llm, name, cap):
    await pydantic_ai_agent(openai_chat(llm, name), cap).run("Go")


async def pydantic_ai_stream(llm, name, cap):
    async with pydantic_ai_agent(openai_chat(llm, name), cap).run_stream("Go") as stream:
        await stream.get_output()


class Chat(BaseChatModel):
    """What a provider's package does, since LangChain itself has no client."""

    client: object
    model: str
    max_tokens: int | None
    _llm_type = "chat"

    def _generate(self, messages, stop=None, run_manager=None, **settings):
        used = self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": message.text} for message in messages],
            **{"max_tokens": self.max_tokens, **settings},
        ).usage
        usage = {
            "input_tokens": used.prompt_tokens,
            "output_tokens": used.completion_tokens,
            "total_tokens": used.total_tokens,
            "input_token_details": {"cache_read": used.prompt_tokens_details.cached_tokens},
        }
        reply = AIMessage("Done", usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])


def langchain_agent(llm, name, cap):
    model = Chat(client=llm.openai(), model=name, max_tokens=cap)
    return create_agent(model, middleware=[GuardMiddleware(model_cost=COST)])


async def langchain_invoke(llm, name, cap):
    langchain_agent(llm, name, cap).invoke({"messages": "Go"})


async def langchain_ainvoke(llm, name, cap):
    await langchain_agent(llm, name, cap).ainvoke({"messages": "Go"})


def sdk_agent(model, cap=None):
    settings = agents.ModelSettings(max_tokens=cap)
    return guard_agent(agents.Agent("a", model=model, model_settings=settings), model_cost=COST)


def provider_config(llm):
    provider = agents.OpenAIProvider(openai_client=llm.openai(is_async=True))
    return agents.RunConfig(model_provider=provider)


async def agents_run(llm, name, cap):
    model = agents.OpenAIChatCompletionsModel(name, llm.openai(is_async=True))
    await agents.Runner.run(sdk_agent(model, cap), "Go")


async def agents_stream_by_name(llm, name, cap):
    config = guard_run_config(provider_config(llm), model_cost=COST)
    result = agents.Runner.run_streamed(sdk_agent(name, cap), "Go", run_config=config)
    async for _ in result.stream_events():
        pass


def runner(client, name, cap, **params):
    return GuardedClient(client, model_cost=COST).tool_runner(
        model=name,
        max_tokens=cap or 4096,
        messages=[{"role": "user", "content": "Go"}],
        tools=[],
        **params,
    )


async def anthropic_run(llm, name, cap):
    runner(llm.anthropic(), name, cap).until_done()


async def anthropic_stream(llm, name, cap):
    runner(llm.anthropic(), name, cap, stream=True).until_done()


async def anthropic_async_stream(llm, name, cap):
    await runner(llm.anthropic(is_async=True), name, cap, stream=True).until_done()


@pytest.fixture(
    params=[
        pydantic_ai_run,
        pydantic_ai_stream,
        langchain_invoke,
        langchain_ainvoke,
        agents_run,
        agents_stream_by_name,
        anthropic_run,
        anthropic_stream,
        anthropic_async_stream,
    ]
)
def ask(request, llm):
    llm.script(REPLY)
    return lambda name="priced", cap=None: request.param(llm, name, cap)


def cap_of(request):
    return next((value for name, value in request.items() if name.startswith("max_")), None)


async def test_a_call_is_charged_what_it_used(ask):
    with session(budget=Budget(max_cost=0.1)) as run:
        await ask()
    used = run.usage
    assert (used.requests, used.input_tokens, used.output_tokens) == (1, 100, 20)
    assert used.cost == pytest.approx(PRICE)


async def test_a_call_that_may_not_fit_ends_the_run_before_it_is_sent(ask, llm):
    with session(budget=Budget(max_cost=0.01)):
        with pytest.raises(BudgetExceededError):
            await ask(cap=4096)
        assert llm.requests == []
        await ask(cap=500)
    assert cap_of(llm.requests[0]) == 500


@pytest.mark.parametrize(
    "run",
    [pydantic_ai_run, pydantic_ai_stream, langchain_invoke, agents_run, agents_stream_by_name],
)
async def test_the_default_cap_is_lowered_to_what_the_budget_can_pay(run, llm):
    with session(budget=Budget(max_output_tokens=700)):
        await run(llm, "priced", None)
    assert cap_of(llm.requests[0]) == 700


async def test_the_default_cap_is_sent_under_a_limit(ask, llm):
    with session(budget=Budget(max_cost=1)):
        await ask()
    assert cap_of(llm.requests[0]) == 4096


@pytest.mark.parametrize("run", [pydantic_ai_run, langchain_invoke, agents_run])
async def test_no_cap_is_sent_without_a_limit(run, llm):
    with session():
        await run(llm, "priced", None)
    assert cap_of(llm.requests[0]) is None


async def test_an_unknown_price_is_an_error_only_under_a_limit(ask, llm):
    with session(budget=Budget(max_cost=1)), pytest.raises(ConfigurationError, match="homemade"):
        await ask("homemade")
    with session() as run:
        await ask("homemade")
    assert (len(llm.requests), run.usage.requests, run.usage.total_tokens) == (1, 1, 120)


@pytest.mark.parametrize(("status", "is_free"), [(400, True), (500, False)])
async def test_a_failed_call_keeps_its_reservation_unless_it_was_rejected(
    ask, llm, status, is_free
):
    llm.script(Failure(status))
    with session(budget=Budget(max_cost=1)) as run, pytest.raises(Exception) as caught:
        await ask()
    assert caught.value.status_code == status
    assert (run.usage.cost == 0) is is_free


async def test_each_member_of_a_fallback_model_is_charged_at_its_own_price(llm):
    llm.script(Failure(429), REPLY)
    model = FallbackModel(openai_chat(llm, "gpt-4o"), openai_chat(llm, "priced"))
    with session(budget=Budget(max_cost=1)) as run:
        await pydantic_ai_agent(model).run("Go")
    assert (run.usage.requests, run.usage.cost) == (2, pytest.approx(PRICE))


async def test_a_named_model_that_would_escape_the_budget_is_an_error(llm):
    with session(budget=Budget(max_cost=1)), pytest.raises(ConfigurationError, match="run_config"):
        await agents.Runner.run(sdk_agent("priced"), "Go", run_config=provider_config(llm))


def test_a_set_up_error_from_inside_a_call_does_not_send_it_again(llm):
    @wrap_model_call
    def faulty(request, handler):
        handler(request)
        raise ConfigurationError("wrong")

    model = Chat(client=llm.openai(), model="priced", max_tokens=5)
    agent = create_agent(model, middleware=[GuardMiddleware(model_cost=COST), faulty])
    with session(), pytest.raises(ConfigurationError, match="wrong"):
        agent.invoke({"messages": "Go"})
    assert len(llm.requests) == 1


def test_a_langchain_tool_that_is_reworded_between_requests_is_reserved_anew():
    search = StructuredTool.from_function(lambda query: "", name="search", description="Search.")
    model = FakeChat(messages=iter(["Done", "Done"]))  # No usage, so the reservation stands.
    agent = create_agent(model, [search], middleware=[GuardMiddleware()])

    def reserved():
        with session() as run:
            agent.invoke({"messages": "Go"})
        return run.usage.input_tokens

    before = reserved()
    search.description += "x" * 5000
    assert reserved() == before + 5000
