"""A gate that is written with the public kit works as the built-in ones do, in every store."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

import agentguard.layers
from agentguard import AgentGuardError, Budget, BudgetExceededError, guard, kit, session
from tests.stores.conftest import store, use  # noqa: F401
from tests.support.kinds import Script, attempt, together

in_every_store = pytest.mark.usefixtures("store")


class SoldOut(AgentGuardError):
    code = "sold_out"


@dataclass
class Count(kit.Machine):
    kind: ClassVar[str] = "tickets"
    used: int = 0

    def take(self, now, limit, _):
        if self.used >= limit:
            return False
        self.used += 1
        return None

    def give_back(self, now, limit, _):
        self.used -= 1

    def read(self, now, limit, _):
        return self.used

    @staticmethod
    def undoing(argument, reply, at):
        return Count.give_back, None


class Ticket(kit.Request):
    def refusal(self, permit):
        return SoldOut("no tickets are left", tool_name=permit.call.tool_name)


class Tickets(kit.Gate):
    machine = Count

    @property
    def used(self):
        return sum(cell.apply(Count.read) for cell in self.visible_cells())

    def request(self, cell, tool):
        return Ticket(cell, Count.take, None, tool)


@in_every_store
def test_it_admits_up_to_its_limit_until_it_is_reset(kind):
    tickets = Tickets(2)
    tool = kind.guard(Script("ran"), layers=[tickets])
    assert ([type(attempt(tool)) for _ in range(3)], tickets.used) == ([str, str, SoldOut], 2)
    tickets.reset()
    assert tool() == "ran"


@in_every_store
def test_a_crowd_does_not_pass_its_limit(single):
    tool = single.guard(Script("ran"), layers=[Tickets(5, name="show")])
    assert together(12, tool).count("ran") == 5


@in_every_store
def test_its_state_can_be_each_tenants():
    tool = guard(lambda: "ran", layers=[Tickets(1, per="tenant")])

    def call_as(tenant):
        with session(tenant=tenant):
            return type(attempt(tool))

    assert list(map(call_as, "aba")) == [str, str, SoldOut]


@in_every_store
@pytest.mark.parametrize(
    ("limit", "dollars", "refusal"), [(1, 9, SoldOut), (9, 1, BudgetExceededError)]
)
def test_it_and_the_built_in_gates_admit_together_or_not_at_all(limit, dollars, refusal):
    tickets, budget = Tickets(limit), Budget(max_cost=dollars)
    tool = guard(lambda: "ran", layers=[tickets], cost=1, budget=budget)
    assert [type(attempt(tool)) for _ in range(3)] == [str, refusal, refusal]
    assert (tickets.used, budget.usage.cost) == (1, 1)


def test_it_only_reports_in_a_guard_that_observes(events):
    tool = guard(lambda: "ran", layers=[Tickets(0)], mode="observe")
    assert (tool(), events[0].name) == ("ran", "would_refuse")


def test_the_built_in_layers_take_only_public_names_from_the_kit():
    used = set()
    for path in Path(agentguard.layers.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("agentguard.kit"):
                assert node.module == "agentguard.kit", path
                used.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "kit":
                used.add(node.attr)
    assert "Gate" in used and used <= set(kit.__all__)
