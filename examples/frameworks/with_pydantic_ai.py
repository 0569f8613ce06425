"""A PydanticAI agent survives an outage, corrects a call, and pauses for an approval."""

import os

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from shop import CALLS, OVERRIDES, POLICY, find_order, refund

from agentguard.integrations.pydantic_ai import GuardCapability

os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
replies = iter([*(ToolCallPart(*call) for call in CALLS), TextPart("Done")])

agent = Agent(
    FunctionModel(lambda messages, info: ModelResponse([next(replies)])),
    tools=[find_order, refund],
    output_type=[str, DeferredToolRequests],
    capabilities=[GuardCapability(POLICY, overrides=OVERRIDES)],
)

paused = agent.run_sync("Refund order A-1")
[call] = paused.output.approvals
print("Approving", call.tool_name, call.args)
result = agent.run_sync(
    message_history=paused.all_messages(),
    deferred_tool_results=DeferredToolResults(approvals={call.tool_call_id: True}),
)

for message in result.all_messages():
    for part in message.parts:
        if isinstance(part, ToolReturnPart):
            print("The model read:", part.content)
