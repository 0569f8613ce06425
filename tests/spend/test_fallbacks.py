import pytest

from agentguard import Budget, BudgetExceededError, session
from tests.support.llm_server import Failure, Reply


async def test_another_create_as_a_fallback_is_priced_and_budgeted(api):
    reply = Reply("Hi", input_tokens=10, output_tokens=100)
    api.server.script(*[Failure(429), reply] * 20)
    create = api.guarded(fallback=api.create)
    with session(budget=Budget(max_cost=0.005)) as run:
        await create()
        assert run.usage.cost == api.price(10, 100)
        with pytest.raises(BudgetExceededError):
            for _ in range(19):
                await create()
    assert run.usage.cost <= 0.005
