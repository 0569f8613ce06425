"""One worker process. It answers the desk's tickets on two threads and in four tasks."""

import asyncio
import contextlib
import logging
import sys
import time

import httpx

import agentguard as ag
from agentguard.agent import PendingApprovals
from tests.benchmarks.soak.service import Service
from tests.support.redis import client_of_sentinel

PAUSE = 0.3


@contextlib.contextmanager
def outcome_noted_on(ticket):
    try:
        yield
        ticket["outcome"] = "answered"
    except PendingApprovals as pause:
        held = [waiting.arguments["order"] for waiting in pause.pending]
        ticket.update(outcome=pause.code, messages=pause.messages, held=held)
        ticket["approved"] = list(pause.approval_ids)
    except ag.AgentGuardError as error:
        ticket["outcome"] = error.code
    except Exception as error:
        ticket["outcome"] = f"raised {type(error).__name__}"


def serve_on_thread(service, desk):
    ticket = {}
    with httpx.Client() as http:
        while True:
            ticket = http.post(desk, json=ticket).json()
            with outcome_noted_on(ticket):
                service.answer(ticket)
            time.sleep(PAUSE)


async def serve_in_task(service, desk):
    ticket = {}
    async with httpx.AsyncClient() as http:
        while True:
            ticket = (await http.post(desk, json=ticket)).json()
            with outcome_noted_on(ticket):
                await service.async_answer(ticket)
            await asyncio.sleep(PAUSE)


async def main(store_url, shop_url, model_url, without):
    logging.getLogger("agentguard").setLevel(logging.ERROR)
    kind, _, port = store_url.partition(":")
    ag.configure(
        store=client_of_sentinel(int(port)) if kind == "sentinel" else f"{store_url}?lease=3"
    )
    job = Service(shop_url, model_url, without), f"{shop_url}/desk"
    await asyncio.gather(
        *(asyncio.to_thread(serve_on_thread, *job) for _ in range(2)),
        *(serve_in_task(*job) for _ in range(4)),
    )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
