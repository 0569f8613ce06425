"""The tools, the policy and the model's script that the examples in this folder share."""

from agentguard import Approval, Policy, Retry

POLICY = Policy(timeout=10)
OVERRIDES = {
    "find_order": Policy(retry=Retry(max_retries=2), idempotent=True),
    "refund": Policy(approval=Approval(when=lambda call: call.arguments["amount"] > 100)),
}

# Stands in for a model, so that the examples need no key. Its second call is a mistake.
CALLS = [
    ("find_order", {"order": "A-1"}),
    ("refund", {"order": "A-1", "amount": "all of it"}),
    ("refund", {"order": "A-1", "amount": 250}),
]

_outages = [ConnectionError("the order service is restarting")]


def find_order(order: str) -> str:
    """Look up an order."""
    if _outages:
        raise _outages.pop()
    return f"{order} cost $250"


def refund(order: str, amount: float) -> str:
    """Refund an order."""
    print(f"Paying ${amount:g}")
    return f"{order} is refunded"
