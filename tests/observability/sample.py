"""Records a made-up support agent's morning, for the tests and the picture in the docs.

python -m tests.observability.sample traces.db [SESSIONS]
"""

import contextlib
import logging
import random
import sys

from agentguard import Budget, Cache, CircuitBreaker, Cost, Recorder, configure, guard, session
from agentguard.testing import FakeClock, HTTPFault, isolated_state


def record_sample(path, sessions):
    draw = random.Random(1)
    gap = 3 * 3600 / sessions

    def take(seconds):
        clock.advance(seconds * draw.lognormvariate(0, 0.45))

    @guard(cost=Cost(0.02, actual=lambda reply: reply["tokens"] * 4e-6))
    def ask_model(prompt: str) -> dict:
        take(1.1)
        return {"text": "Let me check.", "tokens": draw.randint(500, 4000)}

    @guard(cost=0.005, max_retries=2, idempotent=True, circuit_breaker=CircuitBreaker(5, 300))
    def search(query: str) -> list[dict]:
        take(0.35)
        if 5400 < clock.elapsed < 7200 or draw.random() < 0.04:
            raise HTTPFault(503)
        return [{"title": "Refund policy", "score": 0.9}]

    @guard(cache=Cache(600), idempotent=True, ignore=KeyError)
    def get_order(order_id: int) -> dict:
        take(0.04)
        if order_id % 17 == 0:
            raise KeyError("no such order")
        return {"id": order_id, "status": "shipped", "items": [{"sku": "A-1", "quantity": 2}]}

    @guard(cost=0.03, at_most_once=True)
    def refund(order_id: int) -> str:
        get_order(order_id)
        take(0.8)
        return "refunded"

    with isolated_state(), FakeClock() as clock:
        configure(record=Recorder(path, arguments=True, results=True))
        for number in range(sessions):
            order = 1000 + number
            steps = [(search, "refund policy"), (get_order, order)] * draw.randint(1, 3)
            steps += [(get_order, "my last one")] * (number % 9 == 2)
            steps += [(refund, order)] * draw.choice((0, 0, 1, 2))
            tenant = ("acme", "globex")[number % 2]
            with session(f"ticket-{order}", tenant=tenant, budget=Budget(max_cost=0.12)):
                for tool, argument in steps:
                    with contextlib.suppress(Exception):
                        ask_model("What next?")
                        tool(argument)
            clock.advance(gap * draw.expovariate(1))


if __name__ == "__main__":
    logging.disable()
    record_sample(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 400)
