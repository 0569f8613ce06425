"""Serves several tenants from FastAPI. Each has its own budget, cache and receipts.

Run it with `uvicorn two_tenants:app` from this folder, and then try
`curl -H "X-Tenant: acme" localhost:8000/stream`.
"""

import asyncio
from collections.abc import Iterator

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from agentguard import Budget, BudgetExceededError, Cache, Session, current_session, guard, session
from agentguard.integrations.asgi import GuardSessionMiddleware

ALLOWANCE = Budget(max_cost=1, per="tenant")
billed: list[str] = []
"""The provider's side: one entry for each cent that it has charged."""


def provider(service: str) -> str:
    tenant = current_session().tenant
    billed.append(tenant)
    return f"{service} for {tenant}"


@guard(cost=0.01, at_most_once=True)
def refund(order: str) -> str:
    return provider("refund")


@guard(cost=0.01, cache=Cache(ttl=60, per="tenant"))
async def search(query: str) -> str:
    results = provider("results")
    await asyncio.sleep(0.01)
    return results


@guard(cost=0.01)
def translate(page: int) -> str:
    return provider("page")


def session_for(scope: dict) -> Session:
    # A real service takes the tenant from a credential that it has verified.
    tenant = Request(scope).headers.get("x-tenant") or "guest"
    return session(tenant=tenant, budget=ALLOWANCE)


app = FastAPI()
app.add_middleware(GuardSessionMiddleware, session=session_for)


@app.post("/refund")
def refund_order(order: str) -> str:
    return refund(order)


@app.get("/search")
async def search_for(query: str) -> str:
    return await search(query)


@app.get("/stream")
def stream_pages() -> StreamingResponse:
    def pages() -> Iterator[str]:
        try:
            for page in range(3):
                yield translate(page) + "\n"
        except BudgetExceededError as error:
            yield error.code + "\n"

    return StreamingResponse(pages(), media_type="text/plain")


@app.get("/usage")
def usage() -> dict[str, float]:
    cents = billed.count(current_session().tenant)
    return {"counted": ALLOWANCE.usage.cost, "billed": cents / 100}


@app.exception_handler(BudgetExceededError)
def over_budget(request: Request, error: BudgetExceededError) -> JSONResponse:
    return JSONResponse(error.code, status_code=402)
