"""Runs a script of tool calls through each real framework, with its offline model.

A script is a list of turns. A turn is one `(name, arguments)`, or a list of them made at once.
"""

import asyncio
import contextlib
import functools
import itertools
import json

import agents
import agents.testing
import pydantic_ai
from anthropic import beta_async_tool, beta_tool
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool as langchain_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command
from mcp import Client
from mcp.server.mcpserver import MCPServer
from mcp_types import ElicitResult
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from agentguard import session
from agentguard.integrations.anthropic import GuardedClient
from agentguard.integrations.langchain import GuardedToolNode, GuardMiddleware
from agentguard.integrations.mcp import guard_server
from agentguard.integrations.openai_agents import guard_agent
from agentguard.integrations.pydantic_ai import GuardCapability
from tests.support.llm_server import LLMServer, Reply

_ids = (f"call_{number}" for number in itertools.count())


def as_async(function):
    @functools.wraps(function)
    async def twin(*args, **kwargs):
        return function(*args, **kwargs)

    return twin


def refuse_to_ask(name, arguments):
    raise AssertionError(f"'{name}' asked for approval")


class Driver:
    """`run` returns what the model read. `person(name, arguments)` answers each pause."""

    def __init__(self, is_async, tools, policy=None, **options):
        self.is_async = is_async
        self.turns = []
        self.model_calls = 0
        self.build(tools, policy, options)

    def run(self, script, person=refuse_to_ask):
        self.turns = [turn if isinstance(turn, list) else [turn] for turn in script]
        return self.drive(person)

    def next_calls(self):
        self.model_calls += 1
        turn = self.turns.pop(0) if self.turns else []
        return [(name, arguments, next(_ids)) for name, arguments in turn]

    def either(self, sync, asynchronous, *args, **kwargs):
        if self.is_async:
            return asyncio.run(asynchronous(*args, **kwargs))
        # On a loop of its own, since `run_sync` would leave one open.
        with asyncio.Runner():
            return sync(*args, **kwargs)


class PydanticAI(Driver):
    def build(self, tools, policy, options):
        self.agent = pydantic_ai.Agent(
            FunctionModel(self.reply),
            tools=tools,
            output_type=[str, pydantic_ai.DeferredToolRequests],
            capabilities=[GuardCapability(policy, **options)],
        )

    def reply(self, messages, info):
        calls = [ToolCallPart(name, json.dumps(sent), id) for name, sent, id in self.next_calls()]
        return ModelResponse(calls or [TextPart("Done")])

    def drive(self, person):
        run = functools.partial(self.either, self.agent.run_sync, self.agent.run)
        result = run("Go")
        while isinstance(result.output, pydantic_ai.DeferredToolRequests):
            asked = result.output.approvals
            answers = {c.tool_call_id: person(c.tool_name, c.args_as_dict()) for c in asked}
            result = run(
                message_history=result.all_messages(),
                deferred_tool_results=pydantic_ai.DeferredToolResults(approvals=answers),
            )
        parts = [part for message in result.all_messages() for part in message.parts]
        return [str(part.content) for part in parts if isinstance(part, ToolReturnPart)]


class FakeChat(GenericFakeChatModel):
    def bind_tools(self, tools, **settings):
        return self


class LangChain(Driver):
    def build(self, tools, policy, options):
        self.graph = create_agent(
            FakeChat(messages=iter(self.reply, None)),
            [self.as_tool(function) for function in tools],
            middleware=[GuardMiddleware(policy, **options)],
            checkpointer=InMemorySaver(),
        )

    def as_tool(self, function):
        is_tool = hasattr(function, "args_schema")
        return function if is_tool else langchain_tool(function, description="A tool.")

    def reply(self):
        calls = [{"name": name, "args": sent, "id": id} for name, sent, id in self.next_calls()]
        return AIMessage("" if calls else "Done", tool_calls=calls)

    def drive(self, person):
        config = {"configurable": {"thread_id": next(_ids)}}
        run = functools.partial(self.either, self.graph.invoke, self.graph.ainvoke)
        state = run({"messages": [("user", "Go")]}, config)
        while pauses := state.get("__interrupt__"):
            pause = pauses[0]  # One at a time, which makes for the most reruns.
            [asked] = pause.value["action_requests"]
            decision = "approve" if person(asked["name"], asked["args"]) else "reject"
            state = run(Command(resume={pause.id: {"decisions": [{"type": decision}]}}), config)
        return [message.text for message in state["messages"] if message.type == "tool"]


class LangGraph(LangChain):
    def build(self, tools, policy, options):
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [self.reply()]})
        graph.add_node("tools", GuardedToolNode(list(map(self.as_tool, tools)), policy, **options))
        graph.add_edge(START, "model").add_edge("tools", "model")
        graph.add_conditional_edges("model", tools_condition)
        self.graph = graph.compile(checkpointer=InMemorySaver())


class OpenAIAgents(Driver):
    def build(self, tools, policy, options):
        step = agents.testing.ModelStep.respond(self.reply)
        tools = [
            t if isinstance(t, agents.FunctionTool) else agents.function_tool(t) for t in tools
        ]
        agent = agents.Agent("agent", tools=tools, model=agents.testing.ScriptedModel([step] * 500))
        self.agent = guard_agent(agent, policy, **options)

    def reply(self, call):
        return [
            agents.testing.function_call(name, sent, call_id=id)
            for name, sent, id in self.next_calls()
        ] or [agents.testing.assistant_message("Done")]

    def drive(self, person):
        run = functools.partial(self.either, agents.Runner.run_sync, agents.Runner.run, self.agent)
        result = run("Go")
        while result.interruptions:
            saved = result.to_state().to_string()
            state = asyncio.run(agents.RunState.from_string(self.agent, saved))
            for asked in state.get_interruptions():
                approves = person(asked.name, json.loads(asked.arguments))
                (state.approve if approves else state.reject)(asked)
            result = run(state)
        return [item["output"] for item in result.to_input_list() if "output" in item]


class MCP(Driver):
    """The script stands for the client's model, and each run has a connection of its own."""

    mode = "auto"

    def build(self, tools, policy, options):
        self.server = guard_server(MCPServer("server"), policy, **options)
        for function in tools:
            self.server.add_tool(function)

    def drive(self, person):
        return asyncio.run(self.converse(person))

    async def converse(self, person):
        async def elicit(context, params):
            _, name, rest = params.message.split("'", 2)
            approves = person(name, json.loads(rest.removeprefix(" to run with ")[:-1]))
            return ElicitResult(action="accept", content={"approve": approves})

        read = []
        async with Client(self.server, mode=self.mode, elicitation_callback=elicit) as client:
            while calls := self.next_calls():
                results = await asyncio.gather(*(client.call_tool(*call[:2]) for call in calls))
                read += [result.content[0].text for result in results]
        return read


class OlderMCP(MCP):
    mode = "legacy"


class Anthropic(Driver):
    def build(self, tools, policy, options):
        decorate = beta_async_tool if self.is_async else beta_tool
        self.tools = [tool if hasattr(tool, "to_dict") else decorate(tool) for tool in tools]
        self.server = LLMServer(self.reply).__enter__()
        self.guarded = GuardedClient(
            self.server.anthropic(is_async=self.is_async), policy, **options
        )

    def reply(self, request):
        calls = self.next_calls()
        return Reply(calls=calls) if calls else "Done"

    def drive(self, person):
        """The runner cannot pause, so the model makes the approved calls again."""
        waiting = []
        read = self.converse(waiting.append)
        answers = [(asked, person(asked.tool_name, asked.arguments)) for asked in waiting]
        if approved := [asked for asked, approves in answers if approves]:
            self.turns = [[(asked.tool_name, asked.arguments) for asked in approved]]
            with session(approved=[asked.approval_id for asked in approved]):
                read = [text for text in read if "awaits approval" not in text]
                read += self.converse(waiting.append)
        return read

    def converse(self, on_approval_required):
        runner = self.guarded.tool_runner(
            model="claude-sonnet-4-5",
            max_tokens=100,
            messages=[{"role": "user", "content": "Go"}],
            tools=self.tools,
            on_approval_required=on_approval_required,
        )
        self.server.requests.clear()
        self.either(runner.until_done, runner.until_done)
        newest = [request["messages"][-1] for request in self.server.requests[1:]]
        return [block["content"] for message in newest for block in message["content"]]


DRIVERS = [PydanticAI, LangChain, LangGraph, OpenAIAgents, MCP, OlderMCP, Anthropic]


class Framework:
    """One framework, sync or async."""

    def __init__(self, driver, is_async):
        self.driver = driver
        self.is_async = is_async
        self.closing = contextlib.ExitStack()

    def __str__(self):
        return f"{self.driver.__name__}-{'async' if self.is_async else 'sync'}"

    def tool(self, function):
        """Makes a plain function one of this kind."""
        return as_async(function) if self.is_async else function

    def agent(self, tools, policy=None, **options):
        made = self.driver(self.is_async, tools, policy, **options)
        if isinstance(made, Anthropic):
            self.closing.push(made.server)
        return made


def frameworks(*drivers):
    return [Framework(driver, is_async) for driver in drivers for is_async in (False, True)]
