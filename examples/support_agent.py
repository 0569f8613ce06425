"""A support desk's tools, and the mistakes that an agent makes with them.

The script plays the agent, so that it runs offline and does the same each time.
"""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any

from agentguard import (
    AgentGuardError,
    Approval,
    ApprovalRequired,
    AtMostOnce,
    Budget,
    Cache,
    CircuitBreaker,
    ConcurrencyLimiter,
    LoopDetector,
    OutcomeUnknownError,
    current_call,
    guard,
    session,
)

ORDERS = {"A-1": {"total": 40.0}, "A-2": {"total": 250.0}, "A-3": {"total": 15.0}}
database_reads: list[str] = []
payments: dict[str, str] = {}  # The payment provider's own record, by idempotency key.


@guard(cache=Cache(ttl=60), ignore=(KeyError,), concurrency_limit=ConcurrencyLimiter(4, 16))
async def look_up_order(order_id: str) -> dict[str, float]:
    """Return an order."""
    database_reads.append(order_id)
    await asyncio.sleep(0.01)
    return ORDERS[order_id]


def search_saved_answers(query: str) -> list[str]:
    return ["Refunds take up to five working days."]


@guard(
    max_retries=1,
    circuit_breaker=CircuitBreaker(failure_threshold=2),
    fallback=search_saved_answers,
    cost=0.002,
)
async def search_help_centre(query: str) -> list[str]:
    """Search the help centre, which is down today."""
    raise ConnectionError("search is not answering")


once_per_order = AtMostOnce(key=lambda call: call.arguments["order_id"])


@guard(
    at_most_once=once_per_order,
    approval=Approval(when=lambda call: call.arguments["amount"] > 100),
    timeout=1,
    max_retries=2,
)
async def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    call = current_call()
    assert call is not None
    payments[call.idempotency_key] = order_id
    await asyncio.sleep(60 if order_id == "A-3" else 0.01)  # A-3 is paid, but the answer is lost.
    return f"refunded ${amount:.2f} for {order_id}"


async def observe(call: Awaitable[Any]) -> AgentGuardError | None:
    """Print what the model would read."""
    try:
        print(f"  {await call}")
    except AgentGuardError as error:
        print(f"  [{error.code}] {error.feedback}")
        return error
    return None


async def conversation() -> None:
    print("Three look-ups of one order at once share one read, and a fourth is a loop:")
    await asyncio.gather(*(observe(look_up_order("A-1")) for _ in range(3)))
    await observe(look_up_order("A-1"))
    print(f"  database reads: {database_reads}")

    print("\nSearch is down, so the fallback answers:")
    await observe(search_help_centre("how long do refunds take?"))

    print("\nThe agent asks for one refund twice:")
    await asyncio.gather(observe(refund("A-1", 40)), observe(refund("A-1", "40.00")))

    print("\nA large refund waits for a person, and then runs:")
    request = await observe(refund("A-2", 250))
    assert isinstance(request, ApprovalRequired)
    with session(approved=[request.approval_id]):
        await observe(refund("A-2", 250))

    print("\nA refund times out. It is not repeated, and the provider's record settles it:")
    await observe(refund("A-3", 15))
    unknown = await observe(refund("A-3", 15))
    assert isinstance(unknown, OutcomeUnknownError)
    if "A-3" in payments.values():
        once_per_order.resolve(unknown.key, result="refunded $15.00 for A-3")
    await observe(refund("A-3", 15))


async def main() -> None:
    logging.getLogger("agentguard").setLevel(logging.ERROR)  # The script prints its errors.
    limits = Budget(max_cost=0.10, max_tool_calls=20)
    with session("ticket-7", tenant="acme", budget=limits, loop_detector=LoopDetector()) as run:
        await conversation()
    print(f"\nPayments made: {list(payments.values())}. Spent ${run.usage.cost} on tools.")


if __name__ == "__main__":
    asyncio.run(main())
