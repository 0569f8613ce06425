"""The one table of scenarios, on every framework, sync and async."""

import enum
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import BaseModel

from agentguard import (
    Approval,
    Budget,
    BudgetExceededError,
    CircuitBreaker,
    ConfigurationError,
    ModelRetry,
    Policy,
    RateLimiter,
    Retry,
    current_call,
    guard,
    integrations,
    session,
)
from tests.integrations.drivers import (
    MCP,
    Anthropic,
    LangChain,
    LangGraph,
    OpenAIAgents,
    PydanticAI,
    frameworks,
)

QUICK_RETRY = Retry(2, initial_delay=0.001)
SEARCH = ("search", {"query": "tea"})
with_a_run = pytest.mark.parametrize(
    "framework",
    frameworks(PydanticAI, LangChain, LangGraph, OpenAIAgents, Anthropic),
    ids=str,
    indirect=True,
)


class Size(enum.Enum):
    SMALL = "small"


class Address(BaseModel):
    city: str


class Shop:
    """Tools that note each time that they run."""

    def __init__(self, framework):
        self.ran = []
        self.errors = []

        @framework.tool
        def search(query: str) -> str:
            self.ran.append(query)
            if self.errors:
                raise self.errors.pop(0)
            return "found"

        @framework.tool
        def refund(order: str, amount: float) -> str:
            self.ran.append(order)
            return f"refunded {order}"

        @framework.tool
        def ship(ids: list[int], size: Size, to: Address, boxes: int = 1) -> str:
            self.ran.append((ids, size, to, boxes))
            return "shipped"

        self.search, self.refund, self.ship = search, refund, ship


@pytest.fixture
def shop(framework):
    return Shop(framework)


def refund(order, amount=500):
    return "refund", {"order": order, "amount": amount}


def test_a_flaky_tool_recovers(framework, shop):
    shop.errors = [ConnectionError(), ConnectionError()]
    assert framework.agent([shop.search], Policy(retry=QUICK_RETRY)).run([SEARCH]) == ["found"]
    assert len(shop.ran) == 3


def test_arguments_with_one_reading_are_repaired(framework, shop):
    sent = {"ids": "[1, 2]", "size": "SMALL", "to": "{'city': 'Oslo'}", "boxes": None}
    assert framework.agent([shop.ship]).run([("ship", sent)]) == ["shipped"]
    assert shop.ran == [([1, 2], Size.SMALL, Address(city="Oslo"), 1)]


@pytest.mark.parametrize("amount", [True, "NaN"])
def test_the_model_is_told_how_to_correct_bad_arguments(framework, shop, amount):
    advice, result = framework.agent([shop.refund]).run([refund("A", amount), refund("A")])
    assert "'refund' did not run" in advice and "amount" in advice
    assert (result, shop.ran) == ("refunded A", ["A"])


def test_a_tools_error_reaches_the_model_without_its_secrets(framework, shop):
    shop.errors = [OSError("no access with password=hunter2\nsecond line"), ModelRetry("Say more")]
    failure, correction = framework.agent([shop.search]).run([SEARCH, SEARCH])
    assert "OSError: no access" in failure
    assert "hunter2" not in failure and "second line" not in failure
    assert correction == "Say more"


def test_an_open_circuit_reaches_the_model_as_advice_and_spares_other_tools(framework, shop):
    shop.errors = [ConnectionError()]
    policy = Policy(circuit_breaker=CircuitBreaker(failure_threshold=1))
    agent = framework.agent([shop.search, shop.refund], policy)
    agent.run([SEARCH])
    advice, result = agent.run([SEARCH, refund("A")])
    assert "'search' is unavailable after repeated failures" in advice
    assert (result, shop.ran) == ("refunded A", ["tea", "A"])


def test_a_rate_limit_reaches_the_model_as_advice(framework, shop):
    agent = framework.agent([shop.search], Policy(rate_limit=RateLimiter(calls_per_hour=1)))
    result, advice = agent.run([SEARCH, SEARCH])
    assert result == "found" and "'search' is rate limited. Wait" in advice


def test_a_loop_is_broken(framework, shop):
    with session():
        *results, advice = framework.agent([shop.search]).run([SEARCH] * 4)
    assert results == ["found"] * 3 and "Do not repeat it" in advice


@with_a_run
def test_outside_a_session_each_run_has_its_own_loop_history(framework, shop):
    agent = framework.agent([shop.search])
    assert "Do not repeat it" in agent.run([SEARCH] * 4)[-1]
    assert agent.run([SEARCH]) == ["found"]


def test_outside_a_session_at_most_once_holds_across_runs(framework, shop):
    agent = framework.agent([shop.refund], Policy(at_most_once=True))
    assert agent.run([refund("A")]) == agent.run([refund("A")]) == ["refunded A"]
    assert shop.ran == ["A"]


def test_a_spent_session_budget_ends_the_run(framework, shop):
    agent = framework.agent([shop.refund])
    script = [refund(order) for order in "ABCDE"]
    with session(budget=Budget(max_tool_calls=2)):
        if isinstance(agent, MCP):  # The run is the client's, so a server can only say so.
            assert "budget is used up" in agent.run(script)[2]
        else:
            with pytest.raises(BudgetExceededError, match="the session's budget"):
                agent.run(script)
            assert agent.model_calls == 3
    assert shop.ran == ["A", "B"]


def test_a_tools_own_spent_budget_is_only_advice(framework, shop):
    agent = framework.agent([shop.search], Policy(budget=Budget(max_tool_calls=1)))
    assert "budget is used up" in agent.run([SEARCH, SEARCH])[1]


@pytest.mark.parametrize("by", ["override", "own guard"])
def test_an_approved_refund_runs_exactly_once(framework, shop, by):
    def person(name, arguments):
        asked.append((name, arguments, list(shop.ran)))
        return True

    asked, needs = [], Policy(approval=Approval(when=lambda call: call.arguments["amount"] > 100))
    if by == "override":
        agent = framework.agent([shop.refund], overrides={"refund": needs})
    else:
        agent = framework.agent([guard(shop.refund, policy=needs)], Policy(timeout=60))
    assert agent.run([refund("A", 5), refund("B")], person) == ["refunded A", "refunded B"]
    assert asked == [(*refund("B"), ["A"])]
    assert shop.ran == ["A", "B"]


def test_a_refund_that_is_approved_and_at_most_once_is_not_paid_again(framework, shop):
    agent = framework.agent([shop.refund], Policy(approval=True, at_most_once=True))
    with session("conversation"):
        assert agent.run([refund("A")], lambda *_: True) == ["refunded A"]
        # The Agents SDK asks before the guard can tell that the call is a duplicate.
        assert agent.run([refund("A")], lambda *_: framework.driver is OpenAIAgents) == [
            "refunded A"
        ]
    assert shop.ran == ["A"]


def test_calls_made_at_once_each_get_their_own_answer_and_run_once(framework, shop):
    agent = framework.agent([shop.search, shop.refund], overrides={"refund": Policy(approval=True)})
    turn = [refund("A"), SEARCH, refund("B"), refund("C")]
    read = agent.run([turn], lambda name, arguments: arguments["order"] != "B")
    assert sorted(shop.ran) == ["A", "C", "tea"]
    assert {"refunded A", "found", "refunded C"} <= set(read)


def test_an_approval_does_not_cover_the_same_call_made_again(framework, shop):
    answers = [True, False]
    agent = framework.agent([shop.refund], Policy(approval=True))
    agent.run([refund("A"), refund("A")], lambda *_: answers.pop(0))
    assert (shop.ran, answers) == (["A"], [])


def test_an_approval_that_an_inner_tool_needs_does_not_rerun_the_outer_one(framework):
    ran, pay = [], guard(lambda: ran.append("paid"), name="pay", approval=True)

    @framework.tool
    def settle() -> str:
        ran.append("settling")
        return pay()

    agent = framework.agent([settle])
    [advice] = agent.run([("settle", {})], lambda *_: not isinstance(agent, Anthropic))
    assert "'pay' has not run" in advice and ran == ["settling"]


def test_a_guarded_tool_is_not_guarded_twice_and_its_own_settings_win(framework):
    calls = []

    @guard(retry=Retry(1, initial_delay=0.001))
    @framework.tool
    def search(query: str) -> str:
        calls.append((current_call().parent, current_call().time_left is not None))
        raise ConnectionError

    with session() as run:
        framework.agent([search], Policy(retry=QUICK_RETRY, timeout=60)).run([SEARCH])
    assert calls == [(None, True)] * 2
    assert run.usage.tool_calls == 2


@with_a_run
def test_a_fault_in_the_programs_set_up_is_raised_and_not_told_to_the_model(framework, shop):
    agent = framework.agent([shop.search], Policy(custom_validators=[lambda call: 42]))
    with pytest.raises(Exception) as caught:
        agent.run([SEARCH, SEARCH])
    assert ConfigurationError in (caught.type, type(caught.value.__cause__))
    assert agent.model_calls == 1


def test_a_misspelt_override_does_not_go_unnoticed(framework, shop):
    is_certain = framework.driver is LangGraph
    noticed = pytest.raises(ConfigurationError) if is_certain else pytest.warns(UserWarning)
    with noticed as caught:
        framework.agent([shop.search], overrides={"serach": Policy(approval=True)}).run([SEARCH])
    assert "'serach'" in str(caught.value if is_certain else caught.pop(UserWarning).message)


def test_importing_agentguard_imports_no_framework():
    program = "import sys, agentguard.integrations; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    packages = {"pydantic_ai", "langchain", "langchain_core", "langgraph", "agents", "mcp"}
    assert "agentguard" in loaded and not (packages | {"anthropic"}) & set(loaded)


def test_the_adapters_import_only_public_names():
    source = "".join(path.read_text() for path in Path(integrations.__file__).parent.glob("*.py"))
    assert set(re.findall(r"(?:from|import) agentguard\.(\w+)", source)) == {"integrations"}
