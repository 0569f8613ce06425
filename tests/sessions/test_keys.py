"""Two different arguments never get one key, and what is kept is copied once."""

import array
import collections
import dataclasses
import datetime
import uuid

import pytest
from pydantic import BaseModel, Field

from agentguard import AtMostOnce, Cache, ConfigurationError, guard
from tests.support.kinds import Script, attempt

LAYERS = {"cache": lambda: Cache(60), "at_most_once": AtMostOnce}
each_layer = pytest.mark.parametrize("layer", LAYERS)


class Slotted:
    __slots__ = ("account",)


class Mixed(Slotted):
    def __init__(self, account):
        self.account, self.currency = account, "EUR"

    def __eq__(self, other):
        return (self.account, self.currency) == (other.account, other.currency)


class Samples(array.array):
    def __init__(self, *args):
        self.rate = 8000


class Queue(collections.deque):
    def __init__(self, items):
        super().__init__(items)
        self.name = "jobs"


@dataclasses.dataclass
class Order:
    item: str


def tagged(base, value):
    cls = type("Tagged", (base,), {})

    def make(tag):
        made = cls(*value)
        made.tag = tag
        return made

    return make


DIFFERENT = {
    "slots beside attributes": Mixed,
    "an array with attributes": lambda n: Samples("i", [n]),
    "a deque with attributes": lambda n: Queue([n]),
    "a list's attribute": tagged(list, ["ab"]),
    "a dict's attribute": tagged(dict, [{"a": 1}]),
    "a string's attribute": tagged(str, ["ab"]),
    "a date's attribute": tagged(datetime.date, [2026, 1, 1]),
    "a dataclass's other attribute": tagged(Order, ["tea"]),
}


@each_layer
@pytest.mark.parametrize("case", DIFFERENT)
def test_different_values_get_their_own_results_or_a_request_for_a_key(layer, case):
    tool = guard(Script("first", "second").body, **{layer: LAYERS[layer]()})
    outcomes = [attempt(tool, DIFFERENT[case](number)) for number in (1, 2, 1)]
    if isinstance(outcomes[0], ConfigurationError):
        assert case.startswith(("an array", "a deque")) and "key=" in str(outcomes[0])
    else:
        assert outcomes == ["first", "second", "first"]


STAMPS = [
    uuid.uuid4,
    datetime.datetime.now,
    lambda: str(uuid.uuid4()),
    lambda: datetime.datetime.now(datetime.UTC).isoformat(),
]


@each_layer
@pytest.mark.parametrize("factory", STAMPS)
def test_an_id_or_a_time_that_a_factory_makes_is_no_part_of_a_key(layer, factory):
    class Refund(BaseModel):
        stamp: object = Field(default_factory=factory)
        notes: list[str] = Field(default_factory=list)

    tool = guard(Script("first", "second").body, **{layer: LAYERS[layer]()})
    assert [tool(Refund()), tool(Refund()), tool(Refund(stamp=1))] == ["first", "first", "second"]


def query_by(users):
    class Query(BaseModel):
        user: str = Field(default_factory=lambda: next(users))

    return Query


def test_a_cache_includes_what_any_other_factory_makes():
    query, tool = query_by(iter("aba")), guard(lambda query: [query.user], cache=Cache(60))
    assert [tool(query()) for _ in range(3)] == [["a"], ["b"], ["a"]]


def test_at_most_once_asks_for_a_key_unless_such_a_field_was_given():
    query, script = query_by(iter("a")), Script("paid")
    tool = guard(script.body, at_most_once=True)
    with pytest.raises(ConfigurationError, match=r"'Query\.user'.*key="):
        tool(query())
    assert (tool(query(user="a")), script.calls) == ("paid", 1)


@each_layer
def test_a_result_with_shared_and_cyclic_parts_is_copied_with_the_same_shape(layer):
    result = leaf = {}
    for _ in range(60):  # As a tree, it would have 2**60 leaves.
        result = [result, result]
    leaf["root"] = result
    tool = guard(lambda: result, **{layer: LAYERS[layer]()})
    tool()
    copy = part = tool()
    for _ in range(60):
        assert part[0] is part[1]
        part = part[0]
    assert (part["root"] is copy, copy is result, part is leaf) == (True, False, False)
