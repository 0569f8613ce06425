"""Anthropic's tool runner survives an outage, corrects a call, and waits for an approval."""

import json

import httpx2
from anthropic import Anthropic, beta_tool
from shop import CALLS, OVERRIDES, POLICY, find_order, refund

from agentguard import Budget, session
from agentguard.integrations.anthropic import GuardedClient

script = iter([*CALLS, None, CALLS[-1], None])


def offline_api(request):
    sent = json.loads(request.content)
    if isinstance(newest := sent["messages"][-1]["content"], list):
        print("The model read:", newest[0]["content"])
    block = {"type": "text", "text": "Done"}
    if call := next(script):
        call_id = f"call_{len(sent['messages'])}"
        block = {"type": "tool_use", "id": call_id, "name": call[0], "input": call[1]}
    message = {"id": "msg", "type": "message", "role": "assistant", "model": sent["model"]}
    outcome = {"content": [block], "stop_reason": "tool_use" if call else "end_turn"}
    usage = {"input_tokens": 500, "output_tokens": 50}
    return httpx2.Response(200, json={**message, **outcome, "usage": usage})


offline = httpx2.Client(transport=httpx2.MockTransport(offline_api))
guarded = GuardedClient(Anthropic(api_key="none", http_client=offline), POLICY, overrides=OVERRIDES)
tools, waiting = [beta_tool(find_order), beta_tool(refund)], []


def ask(prompt):
    guarded.tool_runner(
        model="claude-haiku-4-5",
        max_tokens=1024,
        messages=[{"role": "user", "content": prompt}],
        tools=tools,
        on_approval_required=waiting.append,
    ).until_done()


with session(budget=Budget(max_cost=0.50)) as run:
    ask("Refund order A-1")
    [request] = waiting
    print("Approving", request.tool_name, request.arguments)
    with session(approved=[request.approval_id]):
        ask("The refund of $250 for A-1 is approved")
print(f"Spent ${run.usage.cost:.4f}")
