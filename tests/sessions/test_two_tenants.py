"""The FastAPI example, under uvicorn, with a crowd of clients of which a third hang up."""

import asyncio
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.kinds import PATIENCE

EXAMPLES = Path(__file__).parents[2] / "examples"
TENANTS = ["acme", "globex"]


@pytest.fixture
def port():
    """The server gets a socket that is already listening, so early requests wait for it."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        arguments = ["two_tenants:app", "--fd", str(listener.fileno()), "--log-level", "error"]
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", *arguments],
            cwd=EXAMPLES,
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
        )
        yield listener.getsockname()[1]
        server.terminate()
        assert b"Traceback" not in server.communicate(timeout=PATIENCE)[1]


async def send(port, number):
    tenant, same_for_both = TENANTS[number % 2], number // 2
    request = ["POST /refund?order=", "GET /search?query=", "GET /stream?n="][number // 6 % 3]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"{request}{same_for_both} HTTP/1.1\r\nHost: test\r\nX-Tenant: {tenant}\r\n"
        "Connection: close\r\n\r\n".encode()
    )
    # Of those that hang up, half do so at once and half at the first byte.
    size = -1 if number % 3 else number % 4 // 2
    reply = await reader.read(size)
    writer.transport.abort()
    return tenant, reply.decode() if size < 0 else None


async def test_no_tenant_overspends_or_gets_anothers_result(port):
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE) as client:
        await client.get("/usage")
        answers = await asyncio.gather(*(send(port, number) for number in range(200)))
        replies = [(tenant, reply) for tenant, reply in answers if reply is not None]
        assert len(replies) == 133
        for tenant, reply in replies:
            served = set(re.findall(r" for (\w+)", reply))
            assert served == {tenant} or (not served and "budget_exceeded" in reply), reply
        for tenant in TENANTS:
            # Several on one connection, where a server may carry context from one to the next.
            headers = {"X-Tenant": tenant}
            assert "budget_exceeded" in (await client.get("/stream", headers=headers)).text
            usage = (await client.get("/usage", headers=headers)).json()
            assert usage == {"counted": 1, "billed": 1}
        assert "page for guest" in (await client.get("/stream")).text
