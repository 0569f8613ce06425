"""A support agent that meets a broken call, an unknown tool, a failing tool and a wrong answer.

Offline, with a scripted model:

    python examples/agent_loop.py

Against any OpenAI-compatible server. Its key, if it needs one, is read from OPENAI_API_KEY:

    python examples/agent_loop.py --url http://localhost:11434/v1 --model llama3.2
"""

import argparse
import os

from pydantic import BaseModel

from agentguard import Budget, ModelRetry, Policy, Toolbox, ToolCall, current_call, run_agent
from agentguard.agent import Model, ToolRequest, openai_model, text_model
from agentguard.testing.models import ScriptedModel

ORDERS = {"A-10002": "shipped on Monday"}


class Ticket(BaseModel):
    summary: str
    order_id: str | None


def find_order(order_id: str) -> str:
    """Return the status of an order.

    Args:
        order_id: Such as "A-12345".
    """
    orders = current_call().deps
    if order_id not in orders:
        raise LookupError(f"no order {order_id}")
    return orders[order_id]


def order_exists(call: ToolCall, ticket: Ticket) -> None:
    if ticket.order_id is not None and ticket.order_id not in call.deps:
        raise ModelRetry(f"There is no order {ticket.order_id}; use null")


def scripted_model() -> Model:
    return ScriptedModel(
        ToolRequest("find_order", '{"order_id": "A-100'),
        ToolRequest("find_orders", {"order_id": "A-10001"}),
        ToolRequest("find_order", "```json\n{'order_id': 'A-10001'}\n```"),
        '{"summary": "Order not found", "order_id": "A-10001"}',
        '{"summary": "Order not found", "order_id": null}',
    )


def served_model(url: str, name: str, has_tool_calling: bool) -> Model:
    from openai import OpenAI

    client = OpenAI(base_url=url, api_key=os.environ.get("OPENAI_API_KEY", "none"), max_retries=0)
    model = openai_model(client, name, max_retries=2, timeout=120)
    return model if has_tool_calling else text_model(model)


def main() -> None:
    parser = argparse.ArgumentParser(description="Turn a complaint into a ticket.")
    parser.add_argument("--url", help="an OpenAI-compatible API; without it, a scripted model")
    parser.add_argument("--model", default="llama3.2")
    parser.add_argument("--text", action="store_true", help="for a model without tool calling")
    given = parser.parse_args()
    model = served_model(given.url, given.model, not given.text) if given.url else scripted_model()

    result = run_agent(
        model,
        Toolbox([find_order], policy=Policy(timeout=10, ignore=LookupError)),
        "My order A-10001 has not arrived. Please open a ticket.",
        output_type=Ticket,
        output_validators=[order_exists],
        deps=ORDERS,
        budget=Budget(max_requests=12),
    )
    for message in result.messages[1:]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        print(f"{message['role']:>9}: {calls or message['content']!r}")
    print(repr(result.output))
    print(result.usage)


if __name__ == "__main__":
    main()
