"""Tools of one name must not get each other's state in a shared store."""

import functools

import pytest
from langchain_core.tools import StructuredTool

from agentguard import CircuitBreaker, ConfigurationError, Policy, RateLimiter, guard
from agentguard.integrations.langchain import GuardedToolNode


def refund_in(region):
    def refund(order):
        return f"{region}:{order}"

    return refund


class Desk:
    def __init__(self, region):
        self.region = region

    def refund(self, order):
        return f"{self.region}:{order}"


def refund(region, order):
    return f"{region}:{order}"


MAKERS = [
    refund_in,
    lambda region: Desk(region).refund,
    functools.partial(functools.partial, refund),
]


@pytest.mark.parametrize("make", MAKERS, ids=["closure", "method", "partial"])
@pytest.mark.parametrize("in_policy", [False, True])
def test_one_definition_bound_to_different_things_is_two_tools(shared, make, in_policy):
    options = {"policy": Policy(at_most_once=True)} if in_policy else {"at_most_once": True}
    europe = guard(make("eu"), **options)
    with pytest.raises(ConfigurationError, match="two tools are named 'refund'"):
        guard(make("us"), **options)
    assert europe("1") == "eu:1"


def test_a_policy_may_limit_a_tool_that_is_made_for_each_request(shared):
    policy = Policy(circuit_breaker=CircuitBreaker())
    tools = [guard(refund_in(region), policy=policy) for region in ("eu", "us")]
    assert [tool("1") for tool in tools] == ["eu:1", "us:1"]


def test_a_tool_that_does_not_suit_the_store_fails_alone(use, url):
    limiter = RateLimiter(calls_per_second=9)
    first, _second = (guard(lambda: 1, name=name, rate_limit=limiter) for name in "ab")
    use(url)
    assert guard(lambda: 2, rate_limit=RateLimiter(calls_per_second=9))() == 2
    with pytest.raises(ConfigurationError, match="needs name="):
        first()


def test_the_sync_and_async_forms_of_a_langchain_tool_are_one_tool(shared):
    async def search_async(query: str) -> str:
        return query

    tool = StructuredTool.from_function(lambda query: query, search_async, "search", "Search.")
    node = GuardedToolNode([tool], Policy(at_most_once=True))
    assert list(node.tools_by_name) == ["search"]


def test_a_method_needs_a_business_key_in_a_shared_store(shared):
    class Account:
        @guard(at_most_once=True)
        def close(self): ...

    with pytest.raises(ConfigurationError, match="needs key="):
        Account().close()
