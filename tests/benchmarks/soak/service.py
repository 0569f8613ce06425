"""A support agent for many tenants, written with documented names alone."""

import os
from collections.abc import AsyncIterator

import httpx
import openai

import agentguard as ag
from agentguard.agent import openai_model
from tests.benchmarks.soak import terms


class Service:
    def __init__(self, shop_url, model_url, without):
        def unless(guard, setting, otherwise=None):
            return otherwise if guard == without else setting

        def request(path, **query):
            # The extra second lets a late answer settle an at-most-once key.
            patience = unless("time-left", ag.current_call().time_left + 1)
            query.update(tenant=ag.current_session().tenant, worker=os.getpid())
            return {"url": path, "params": query, "timeout": patience}

        limits = httpx.Limits(max_connections=None)
        http = httpx.Client(base_url=shop_url, limits=limits)
        async_http = httpx.AsyncClient(base_url=shop_url, limits=limits)
        scope = unless("tenant-scope", "tenant", "all")

        @ag.guard(idempotent=True, cache=ag.Cache(ttl=30, per=scope))
        def find_order(order: int) -> str:
            """Return an order's status."""
            return http.get(**request("/orders", order=order)).raise_for_status().text

        articles = ag.Cache(ttl=600, max_size=unless("cache-size", 8, 10**6), per=scope)

        @ag.guard(idempotent=True, cost=terms.SEARCH_FEE, cache=articles)
        async def search(query: str) -> str:
            """Search the help centre."""
            response = await async_http.get(**request("/search", query=query))
            return response.raise_for_status().text

        @ag.guard(idempotent=True)
        async def track(order: int) -> AsyncIterator[str]:
            """Follow a parcel."""
            async with async_http.stream("GET", **request("/track", order=order)) as response:
                async for line in response.raise_for_status().aiter_lines():
                    yield line

        once = ag.AtMostOnce(key=lambda call: call.arguments["order"])
        large = ag.Approval(when=lambda call: call.arguments["amount"] > terms.APPROVAL_ABOVE)

        @ag.guard(at_most_once=unless("at-most-once", once), approval=unless("approval", large))
        def refund(order: int, amount: float) -> str:
            """Pay an order back."""
            response = http.post(**request("/refunds", order=order, amount=amount))
            return response.raise_for_status().text

        rate = ag.RateLimiter(
            calls_per_second=terms.CALLS_PER_SECOND, burst=terms.BURST, max_wait=0.3, name="shop"
        )
        shop = ag.Policy(
            timeout=0.5,
            deadline=4,
            retry=ag.Retry(2, initial_delay=0.05),
            circuit_breaker=ag.CircuitBreaker(recovery_timeout=1),
            rate_limit=unless("rate-limit", rate),
            concurrency_limit=ag.ConcurrencyLimiter(200, name="shop"),
            verify_response=unless("verifier", True),
        )
        self.tools = ag.Toolbox(
            [find_order, search, track, refund], policy=shop, max_result_length=400
        )
        self.budget = unless("budget", ag.Budget(terms.TENANT_BUDGET, per="tenant", name="tenant"))
        self.model, self.async_model = (
            openai_model(
                client(base_url=f"{model_url}/v1", api_key="none"),
                terms.MODEL,
                max_output_tokens=200,
                max_retries=2,
                timeout=5,
            )
            for client in (openai.OpenAI, openai.AsyncOpenAI)
        )

    def session(self, ticket):
        approved = ticket.get("approved", ())
        return ag.session(
            ticket["id"], tenant=ticket["tenant"], budget=self.budget, approved=approved
        )

    def answer(self, ticket):
        with self.session(ticket):
            return ag.run_agent(self.model, self.tools, messages=ticket["messages"])

    async def async_answer(self, ticket):
        async with self.session(ticket):
            return await ag.arun_agent(self.async_model, self.tools, messages=ticket["messages"])
