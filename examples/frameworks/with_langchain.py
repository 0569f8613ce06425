"""A LangChain agent survives an outage, corrects a call, and pauses for an approval."""

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from shop import CALLS, OVERRIDES, POLICY, find_order, refund

from agentguard.integrations.langchain import GuardMiddleware


class OfflineModel(GenericFakeChatModel):
    def bind_tools(self, tools, **settings):
        return self


replies = [
    AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": str(number)}])
    for number, (name, arguments) in enumerate(CALLS)
]

agent = create_agent(
    OfflineModel(messages=iter([*replies, "Done"])),
    [find_order, refund],
    middleware=[GuardMiddleware(POLICY, overrides=OVERRIDES)],
    checkpointer=InMemorySaver(),
)

config = {"configurable": {"thread_id": "42"}}
[pause] = agent.invoke({"messages": "Refund order A-1"}, config)["__interrupt__"]
[call] = pause.value["action_requests"]
print("Approving", call["name"], call["args"])
state = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), config)

for message in state["messages"]:
    if message.type == "tool":
        print("The model read:", message.text)
