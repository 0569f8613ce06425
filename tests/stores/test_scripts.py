"""Checks the Lua, and SQLite's storage, against the Python state machines on random histories."""

import copy
import math
import random

import pytest

from agentguard.algorithms import claim, ledger
from agentguard.algorithms.buckets import Buckets, demand_of
from agentguard.algorithms.circuit import Circuit, CircuitRules, ProbeTerms, Result
from agentguard.algorithms.claim import Bid, Claim, Ending
from agentguard.algorithms.grants import Grants
from agentguard.algorithms.ledger import UNLIMITED, Allowance, Ledger, entries_of
from agentguard.algorithms.machine import DAY, FOREVER, Holder
from agentguard.algorithms.slots import Slots
from agentguard.core import clock
from agentguard.stores.redis import script
from agentguard.stores.transport import Target

STEPS = 300
FAR_AHEAD = 4_000_000_000  # So that the server's own clock expires nothing.
AMOUNTS = [0, 0, 1, 7, 10**10, 2**52 - 1, 2**52, 2**53 + 1, 10**25 + 1, 2**104 - 1]


def holder(rng):
    return Holder(rng.choice("abcd"), rng.choice([0.5, 15.0]))


def buckets_step(rng, state, now):
    rates = [((0, 2.0, 2.0),), ((0, 3.0, 0.7), (2, 20.0, 20 / 3600), (3, 1000.0, 1000 / 60))]
    operation = rng.choice([Buckets.take] * 12 + [Buckets.wait_for, Buckets.give_back] * 3)
    tokens = rng.choice([0, 300, -700 if operation is Buckets.give_back else 900])
    return rng.choice(rates), operation, demand_of(rng.choice([0.0, 1.0, 1.0, 2.0]), float(tokens))


def circuit_step(rng, state, now):
    rules = CircuitRules(rng.choice([2, 9]), 1.5, rng.choice([1, 2]), rng.choice([None, 0.5]), 5, 3)
    generation, probe = (n - (rng.random() < 0.15) for n in (state.generation, state.probe))
    record = Circuit.record, Result(generation, probe, rng.choice([True, False, False, None]))
    admit = Circuit.admit, ProbeTerms(rng.choice([0.4, 3.0]), 2.0)
    others = [(Circuit.renew, (probe, 1.0)), (Circuit.read, None)]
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
    charge = ledger.charge, (entries_of(amounts), rng.random() < 0.5)
    differences = entries_of([amount * rng.choice([1, -1, -1]) for amount in amounts])
    correct = ledger.correct, (differences, now - rng.choice([0, 0.3, 100]))
    return allowance(rng), *rng.choice([charge, charge, correct, (Ledger.read, None)])


MACHINES = {
    Buckets: buckets_step,
    Circuit: circuit_step,
    Slots: slots_step,
    Claim: claim_step,
    Grants: grants_step,
    Ledger: ledger_step,
}


class World:
    """A store whose time the test sets, and beside it the same states in Python."""

    def __init__(self, url, use, monkeypatch, server):
        self.client = server and server.client
        self.prefix = url.partition("prefix=")[2] + ":"
        self.micros = self.earliest = FAR_AHEAD * 10**6
        self.states, self.expiries = {}, {}
        timed = script.source().replace('redis.call("TIME")', 'redis.call("HMGET", "t", "s", "us")')
        monkeypatch.setattr(script, "source", lambda: timed)
        monkeypatch.setattr(clock, "wall", lambda: self.now)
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

    def check(self, machine, members, operation, argument):
        before = [self.states.get(key, machine()) for key, _ in members]
        books = [
            (copy.deepcopy(old), rules) for old, (_, rules) in zip(before, members, strict=True)
        ]
        cells = [self.store.cell(machine, *member) for member in members]
        if operation in (ledger.charge, ledger.correct):
            expected, cell = operation(books, self.now, None, argument), self.store.group(cells)
        else:
            expected, cell = operation(books[0][0], self.now, books[0][1], argument), cells[0]
        reply = cell.apply(operation, argument)
        if operation is ledger.charge:
            reply, expected = (reply[0], list(reply[1])), (expected[0], list(expected[1]))
        assert reply == expected
        for (key, _), old, (state, rules) in zip(members, before, books, strict=True):
            if state != old:
                self.states[key], self.expiries[key] = state, state.keep_until(self.now, rules)
            self.check_state(machine, key)
        self.expire()

    def check_state(self, machine, key):
        expiry = self.expiries.get(key, 0)
        expected = self.states[key] if expiry > self.now else machine()
        assert self.store.peek(machine, key) == (expected, self.now)
        if self.client:
            due = (
                -2 if expiry <= self.now else -1 if expiry >= FOREVER else math.ceil(expiry * 1000)
            )
            assert self.client.pexpiretime(self.prefix + key) == due


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("machine", MACHINES, ids=lambda machine: machine.kind)
def test_the_store_agrees_with_the_machine(machine, seed, url, use, monkeypatch, request):
    server = request.getfixturevalue("redis_server") if url.startswith("redis") else None
    world, rng = World(url, use, monkeypatch, server), random.Random(seed)
    for _ in range(STEPS):
        is_leap = rng.random() < 0.01
        world.advance(
            31 * 86_400 * 10**6 if is_leap else rng.choice([0, 1, 1234, 500_000, -99_999])
        )
        key, other_key = rng.sample(["one", "two"], 2) if machine is Ledger else ("one", "")
        state = world.states.get(key, machine())
        rules, operation, argument = MACHINES[machine](rng, state, world.now)
        members = [(key, rules)]
        if rng.random() < 0.03:
            operation, argument = machine.reset, None
        elif operation in (ledger.charge, ledger.correct) and rng.random() < 0.5:
            members.append((other_key, allowance(rng)))
        world.check(machine, members, operation, argument)


def test_slots_that_one_batch_takes_and_frees_are_all_stored(shared):
    cell = shared.cell(Slots, "slots:crowd", 3)
    steps = [(Slots.acquire, name) for name in "abcd"] + [
        (Slots.release, "a"),
        (Slots.acquire, "e"),
    ]
    transport, target = shared.transport, Target(Slots, ((cell.key, cell.rules),))
    transport.connect()
    batch = [transport.prepare(target, step, Holder(name, 600.0)) for step, name in steps]
    assert transport.send(0, batch) == [True, True, True, False, None, True]
    assert set(shared.peek(Slots, cell.key)[0].leases) == {"b", "c", "e"}
