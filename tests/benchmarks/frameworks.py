"""The cases of `interfaces` that run an agent, guarded and not, in each framework."""

import contextlib
import itertools
import os
import time
from unittest import mock

import agents
from langchain.agents.middleware import AgentMiddleware
from pydantic import BaseModel
from pydantic_ai.capabilities import AbstractCapability

import agentguard as ag
from tests.benchmarks.scaling import ENOUGH, rows, stack
from tests.benchmarks.timing import best_of
from tests.integrations import drivers

FRAMEWORKS = [
    drivers.Framework(getattr(drivers, name), is_async=True)
    for name in ("PydanticAI", "LangChain", "OpenAIAgents", "MCP", "Anthropic")
]
NO_ADAPTERS = {
    "GuardCapability": lambda policy: AbstractCapability(),
    "GuardMiddleware": lambda policy: AgentMiddleware(),
    "guard_agent": lambda agent, policy: agent,
    "guard_server": lambda server, policy: server,
    "GuardedClient": lambda client, policy: mock.Mock(
        tool_runner=lambda on_approval_required, **rest: client.beta.messages.tool_runner(**rest)
    ),
}


class Row(BaseModel):
    id: int
    price: float
    note: str


def tool_named(name, hint, result):
    async def tool(number: int, value: hint, limit: int = 10):
        """Do the work."""
        return result

    tool.__name__ = tool.__qualname__ = name
    return tool


def timer(agent, value, turns, is_refused):
    """Return a function that times one run, in milliseconds for each turn with its one call."""
    numbers = itertools.count()

    def one_round():
        script = [("tool_0", {"number": next(numbers), "value": value}) for _ in range(turns)]
        with ag.session(budget=ag.Budget(max_tool_calls=ENOUGH)):
            began = time.perf_counter()
            read = agent.run(script)
            elapsed = time.perf_counter() - began
        assert len(read) == turns
        assert ("rate limited" if is_refused else "done") in str(read[-1])[:200], read[-1]
        return elapsed / turns * 1000

    return one_round


@contextlib.contextmanager
def timers(framework, hint=str, value="tea", result="done", tools=1, turns=1, is_refused=False):
    """Give the timers of an unguarded agent and a guarded one."""
    agents.set_tracing_disabled(True)
    os.environ.update(PYDANTIC_AI_NO_VERSION_CHECK="1", LANGSMITH_TRACING="false")
    functions = [tool_named(f"tool_{n}", hint, result) for n in range(tools)]
    spent = {"rate_limit": ag.RateLimiter(calls_per_hour=1)} if is_refused else {}
    policy = ag.Policy(**stack() | spent)
    with framework.closing:
        with mock.patch.multiple(drivers, **NO_ADAPTERS):
            bare = framework.agent(functions)
        guarded = framework.agent(functions, policy)
        yield timer(bare, value, turns, False), timer(guarded, value, turns, is_refused)


CASES = {
    "small": lambda: {"turns": 4},
    "small, refused": lambda: {"turns": 4, "is_refused": True},
    "small, 40 tools": lambda: {"turns": 4, "tools": 40},
    "1 MB of text in": lambda: {"value": "x" * 990_000},
    "0.1 MB of rows in": lambda: {"hint": list[Row], "value": rows(940)},
    "1 MB of rows in": lambda: {"hint": list[Row], "value": rows(9400)},
    "10 MB of text out": lambda: {"result": "done " * 2_000_000},
    "1 MB of rows out": lambda: {"result": {"done": rows(10_000)}},
    "10 MB of rows out": lambda: {"result": {"done": rows(100_000)}},
}


def compare(word):
    print("| Framework | Case | Unguarded, ms | Added, ms | Ratio |")
    for framework, (case, options) in itertools.product(FRAMEWORKS, CASES.items()):
        if word in f"frameworks {framework.driver.__name__} {case}":
            with timers(framework, **options()) as pair:
                bare, guarded = best_of(30 if "small" in case else 5, *pair)
            figures = f"{bare:.2f} | {guarded - bare:.2f} | {guarded / bare:.2f}"
            print(f"| {framework.driver.__name__} | {case} | {figures} |", flush=True)
