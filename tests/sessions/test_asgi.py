"""`GuardSessionMiddleware`, in FastAPI and Starlette."""

import asyncio

import httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

from agentguard import Budget, ConfigurationError, current_session, guard, session
from agentguard.integrations.asgi import GuardSessionMiddleware

PATHS = ["/sync", "/async", "/sync-stream", "/async-stream", "/background"]


def session_for(scope):
    tenant = dict(scope["headers"]).get(b"tenant")
    return tenant and session(tenant=tenant.decode(), budget=Budget(max_cost=100, per="tenant"))


async def awaited_session_for(scope):
    await asyncio.sleep(0)
    return session_for(scope)


def application(ran_as, **options):
    app = FastAPI(**options)

    @guard(cost=1)
    def paid():
        ran_as.append(getattr(current_session(), "tenant", None))
        return "."

    @app.get("/sync")
    def in_a_thread():
        return paid() + paid()

    @app.get("/async")
    async def on_the_loop():
        return paid() + paid()

    @app.get("/sync-stream")
    def streamed_from_threads():
        return StreamingResponse(paid() for _ in range(2))

    @app.get("/async-stream")
    async def streamed():
        async def body():
            yield paid()
            yield paid()

        return StreamingResponse(body())

    @app.get("/background")
    async def afterwards(tasks: BackgroundTasks):
        async def later():
            paid()

        tasks.add_task(paid)
        tasks.add_task(later)

    @app.get("/own-session")
    def stream_with_its_own_session():
        def body():
            with session(budget=Budget(max_cost=5)):
                yield paid()
                yield paid()

        return StreamingResponse(body())

    @app.websocket("/socket")
    async def over_a_socket(socket: WebSocket):
        await socket.accept()
        await socket.send_text(paid())

    return app


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


@pytest.mark.parametrize("opener", [session_for, awaited_session_for])
@pytest.mark.parametrize("path", PATHS)
async def test_all_of_a_request_runs_in_its_own_session(path, opener):
    ran_as = []
    async with client_of(GuardSessionMiddleware(application(ran_as), session=opener)) as client:
        await asyncio.gather(*(client.get(path, headers={"tenant": each}) for each in "abab"))
    assert sorted(ran_as) == [*"aaaabbbb"]
    assert current_session() is None


def test_a_websocket_has_a_session_and_the_lifespan_has_none():
    ran_as = []
    app = application(ran_as)
    app.add_middleware(GuardSessionMiddleware, session=session_for)
    with (
        TestClient(app) as client,
        client.websocket_connect("/socket", headers={"tenant": "a"}) as socket,
    ):
        assert (socket.receive_text(), ran_as) == (".", ["a"])


async def test_a_request_may_have_no_session():
    ran_as = []
    async with client_of(GuardSessionMiddleware(application(ran_as), session_for)) as client:
        await client.get("/async")
    assert ran_as == [None, None]


@pytest.mark.parametrize("path", PATHS)
async def test_a_session_opened_in_a_sync_dependency_is_found_to_be_lost(path):
    def dependency():
        with session(tenant="a", budget=Budget(max_cost=5)):
            yield

    ran_as = []
    async with client_of(application(ran_as, dependencies=[Depends(dependency)])) as client:
        with pytest.raises(ConfigurationError, match="GuardSessionMiddleware"):
            await client.get(path)
    assert ran_as == []


@pytest.mark.parametrize("has_middleware", [False, True])
async def test_a_session_opened_in_a_sync_stream_is_found_to_be_lost(has_middleware):
    ran_as = []
    app = application(ran_as)
    if has_middleware:
        app.add_middleware(GuardSessionMiddleware, session=session_for)
    async with client_of(app) as client:
        with pytest.raises(ConfigurationError, match="lost its session"):
            await client.get("/own-session", headers={"tenant": "a"})
    assert len(ran_as) == 1


async def test_what_is_not_a_session_is_refused():
    with pytest.raises(ConfigurationError, match="must be a function"):
        GuardSessionMiddleware(FastAPI(), session=session())
    async with client_of(GuardSessionMiddleware(FastAPI(), lambda _: "acme")) as client:
        with pytest.raises(ConfigurationError, match="not a str"):
            await client.get("/")
