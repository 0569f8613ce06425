"""Checks the Lua, and SQLite's storage, against the Python state machines on random histories."""

import copy
import math
import random

import pytest

from agentguard.algorithms import claim, ledger
from agentguard.algorithms.buckets import Buckets, demand_of, even, window
from agentguard.algorithms.circuit import Circuit, CircuitRules, ProbeTerms, Result
from agentguard.algorithms.claim import Bid, Claim, Ending
from agentguard.algorithms.document import Document, Swap
from agentguard.algorithms.grants import Grants
from agentguard.algorithms.ledger import UNLIMITED, Allowance, Ledger, entries_of
from agentguard.algorithms.machine import DAY, FOREVER, Holder
from agentguard.algorithms.paced import Paced
from agentguard.algorithms.slots import Slots
from agentguard.algorithms.steps import ADMIT, APPLY, CHECK, apply_steps
from agentguard.core.runtime import RUNTIME, Clock
from agentguard.stores import history
from agentguard.stores.base import Step
from agentguard.stores.redis import script
from tests.stores.conftest import new_url

STEPS = 300
FAR_AHEAD = 4_000_000_000  # So that the server's own clock expires nothing.
AMOUNTS = [0, 0, 1, 7, 10**10, 2**52 - 1, 2**52, 2**53 + 1, 10**25 + 1, 2**104 - 1]


def holder(rng):
    return Holder(rng.choice("abcd"), rng.choice([0.5, 15.0]))


def buckets_step(rng, state, now):
    rates = [
        (even(0, 2, 2.0),),
        (even(0, 3, 0.7), window(2, 20, 3600), window(3, 1000, 3)),
        (window(0, 2.5, 1), window(4, 300, 20), window(3, 100_000, 60)),
    ]
    machine = type(state)
    tokens = rng.choice([0, 300, 900])
    demand = demand_of(rng.choice([0.0, 1.0, 1.0, 2.0, 7.0]), float(tokens))
    then = now - rng.choice([0, 0.5, 4])
    others = [(machine.wait_for, demand), (Buckets.give_back, (demand, then))]
    others.append((Buckets.give_back, (demand_of(0.0, -700.0), then)))
    if machine is Paced:
        others += [(Paced.slow_down, (demand_of(0, 0), then, rng.choice([0, 0.7])))]
        others += [(Paced.cancel, (demand, then))]
    return rng.choice(rates), *rng.choice([(machine.take, demand)] * 12 + others)


def circuit_step(rng, state, now):
    rules = CircuitRules(rng.choice([2, 9]), 1.5, rng.choice([1, 2]), rng.choice([None, 0.5]), 5, 3)
    generation, probe = (n - (rng.random() < 0.15) for n in (state.generation, state.probe))
    record = Circuit.record, Result(generation, probe, rng.choice([True, False, False, None]))
    admit = Circuit.admit, ProbeTerms(rng.choice([0.4, 3.0]), 2.0)
    others = [(Circuit.renew, (probe, 1.0)), (Circuit.read, None), (Circuit.check_hold, None)]
    if rng.random() < 0.01:
        return rules, Circuit.hold, None
    return rules, *rng.choice([record] * 4 + [admit] * 2 + others)


def slots_step(rng, state, now):
    operation = rng.choice([Slots.acquire] * 3 + [Slots.renew, Slots.release, Slots.read])
    return rng.choice([1, 3]), operation, holder(rng)


def claim_step(rng, state, now):
    result = rng.choice([None, 'hint:{"é":"\\u0000/😀",\n"n":0.1234567890123456789}', "plain:null"])
    status = rng.choice([claim.FREE, claim.DONE, claim.UNKNOWN])
    end = Claim.end, Ending(rng.choice([None, "a", state.holder]), status, result)
    bid = Claim.bid, Bid(holder(rng), rng.choice("xxxy"))
    others = [(Claim.renew, holder(rng)), (Claim.read, None)]
    return rng.choice([2.0, 40 * DAY]), *rng.choice([end, end, bid, bid, *others])


def grants_step(rng, state, now):
    operation = rng.choice([Grants.issue, Grants.spend, Grants.spend, Grants.restore])
    return rng.choice([0.5, 60.0]), operation, rng.choice("abc")


def allowance(rng):
    limits = tuple(rng.choice([UNLIMITED] * 12 + AMOUNTS[1:]) for _ in ledger.RESOURCES)
    marks = tuple(n if n == UNLIMITED else -(-n * 4 // 5) for n in limits)
    period, idle = rng.choice([0.0, 0.0, 0.7, 60.0]), rng.choice([0.0, 5.0])
    return Allowance(limits, marks, period, idle, enforced=rng.random() < 0.7)


def ledger_step(rng, state, now):
    amounts = [rng.choice(AMOUNTS) * (rng.random() < 0.5) for _ in ledger.RESOURCES]
    charge = Ledger.charge, (entries_of(amounts), rng.random() < 0.5)
    differences = entries_of([amount * rng.choice([1, -1, -1]) for amount in amounts])
    correct = Ledger.correct, (differences, now - rng.choice([0, 0.3, 100]))
    entries, alerted = entries_of(amounts), rng.choice([[], [0, 3]])
    cancel = Ledger.cancel, (entries, now - rng.choice([0, 100]), alerted)
    others = [(Ledger.read, None), (Ledger.count, charge[1]), (Ledger.open, entries)]
    return allowance(rng), *rng.choice([charge] * 4 + [correct, correct, cancel, *others])


def document_step(rng, state, now):
    swap = Swap(rng.choice([state.text, "old"]), rng.choice(['{"a":1}', '"é"']), now + 2)
    return None, Document.swap, swap


MACHINES = {
    Buckets: buckets_step,
    Paced: buckets_step,
    Circuit: circuit_step,
    Slots: slots_step,
    Claim: claim_step,
    Grants: grants_step,
    Ledger: ledger_step,
    Document: document_step,
}
ADMISSIONS = (
    Buckets.take,
    Paced.take,
    Circuit.admit,
    Slots.acquire,
    Claim.bid,
    Grants.spend,
    Ledger.charge,
)


class World:
    """A store whose time the test sets, and beside it the same states in Python."""

    def __init__(self, url, use, monkeypatch, server):
        self.client = server and server.client
        self.prefix = url.partition("prefix=")[2] + ":"
        self.micros = self.earliest = FAR_AHEAD * 10**6
        self.states, self.expiries = {}, {}
        timed = script.source().replace('redis.call("TIME")', 'redis.call("HMGET", "t", "s", "us")')
        monkeypatch.setattr(script, "source", lambda: timed)
        monkeypatch.setattr(RUNTIME, "clock", Clock(wall=lambda: self.now))
        self.store = use(url)

    def advance(self, micros):
        """The time may go back, but not to before a state expired."""
        self.micros = max(self.micros + micros, self.earliest)
        seconds, rest = divmod(self.micros, 10**6)
        self.now = seconds + rest / 1e6
        if self.client:
            self.client.hset("t", mapping={"s": seconds, "us": rest})
        self.expire()

    def expire(self):
        for key in [key for key, expiry in self.expiries.items() if expiry <= self.now]:
            del self.states[key], self.expiries[key]
            self.earliest = self.micros
            if self.client:
                self.client.delete(self.prefix + key)

    def check(self, asked, mode):
        """`asked` has a machine, key, rules, operation, argument and `is_binding` for each step."""
        before = [self.states.get(key, machine()) for machine, key, *_ in asked]
        after = copy.deepcopy(before)
        steps = [Step(self.store.cell(*one[:3]), *one[3:]) for one in asked]
        bound = [step.bound_to(after[place], place) for place, step in enumerate(steps)]
        expected = apply_steps(bound, self.now, self.now, mode)
        assert self.store.batch(steps).run(mode) == (self.now, expected, False)
        for (machine, key, rules, *_), old, state in zip(asked, before, after, strict=True):
            if state != old:
                self.states[key], self.expiries[key] = state, state.keep_until(self.now, rules)
            self.check_state(machine, key)
        self.expire()

    def draw(self, rng, machine, key):
        state = self.states.get(key, machine())
        return machine, key, *MACHINES[machine](rng, state, self.now)

    def check_state(self, machine, key):
        expiry = self.expiries.get(key, 0)
        expected = self.states[key] if expiry > self.now else machine()
        assert self.store.peek(machine, key) == (expected, self.now)
        if self.client:
            due = (
                -2 if expiry <= self.now else -1 if expiry >= FOREVER else math.ceil(expiry * 1000)
            )
            if machine in history.EXACT:
                listed = self.client.zscore(f"{self.prefix}~expiries", self.prefix + key)
                assert due == -2 or listed == (None if due == -1 else math.ceil(expiry))
                due = max(-2, min(due, -1))
            assert self.client.pexpiretime(self.prefix + key) == due


@pytest.fixture(params=["sqlite", "redis"])
def world(use, monkeypatch, request):
    url = new_url(request, request.param)
    server = request.getfixturevalue("redis_server") if url.startswith("redis") else None
    return World(url, use, monkeypatch, server)


def some_time(rng):
    is_leap = rng.random() < 0.01
    return 31 * 86_400 * 10**6 if is_leap else rng.choice([0, 1, 1234, 500_000, -99_999])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.kind)
def test_the_store_agrees_with_the_machine(machine, seed, world):
    rng = random.Random(seed)
    for _ in range(STEPS):
        world.advance(some_time(rng))
        *cell, operation, argument = world.draw(rng, machine, "one")
        if rng.random() < 0.03 and machine is not Document:
            operation, argument = machine.reset, None
        world.check([(*cell, operation, argument, True)], APPLY)


@pytest.mark.parametrize("seed", range(2))
def test_the_store_agrees_on_admissions_that_span_several_states(seed, world):
    rng = random.Random(seed)
    for _ in range(2 * STEPS):
        world.advance(some_time(rng))
        machines = [*MACHINES, Ledger]
        drawn = [world.draw(rng, machine, f"state-{n}") for n, machine in enumerate(machines)]
        admissions = [(*one, rng.random() < 0.8) for one in drawn if one[3] in ADMISSIONS]
        if admissions:
            world.check(rng.sample(admissions, len(admissions)), rng.choice([ADMIT, ADMIT, CHECK]))
        world.check([(*one, True) for one in drawn if one[3] not in ADMISSIONS], APPLY)


def test_slots_that_one_batch_takes_and_frees_are_all_stored(shared):
    cell = shared.cell(Slots, "slots:crowd", 3)
    steps = [(Slots.acquire, name) for name in "abcd"] + [
        (Slots.release, "a"),
        (Slots.acquire, "e"),
    ]
    transport = shared.transport
    transport.connect()
    batch = [transport.prepare([Step(cell, s, Holder(name, 600.0))], ADMIT) for s, name in steps]
    replies = [replies and replies[0] for _, replies, _ in transport.send(0, batch)]
    assert replies == [True, True, True, False, None, True]
    assert set(shared.peek(Slots, cell.key)[0].leases) == {"b", "c", "e"}
