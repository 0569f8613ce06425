"""An Agents SDK agent survives an outage, corrects a call, and pauses for an approval."""

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call
from shop import CALLS, OVERRIDES, POLICY, find_order, refund

from agentguard.integrations.openai_agents import guard_agent

set_tracing_disabled(True)
replies = [[function_call(*call, call_id=str(number))] for number, call in enumerate(CALLS)]

agent = Agent(
    "support",
    model=ScriptedModel([*replies, [assistant_message("Done")]]),
    tools=[function_tool(find_order), function_tool(refund)],
)
guard_agent(agent, POLICY, overrides=OVERRIDES)

paused = Runner.run_sync(agent, "Refund order A-1")
[call] = paused.interruptions
print("Approving", call.name, call.arguments)
state = paused.to_state()
state.approve(call)
result = Runner.run_sync(agent, state)

for item in result.to_input_list():
    if item.get("type") == "function_call_output":
        print("The model read:", item["output"])
