"""What a duplicate gets back from a shared store."""

import dataclasses
import datetime
import decimal
import enum
import gc
import threading
import uuid
from typing import Any

import pydantic
import pytest

from agentguard import AtMostOnce, OutcomeUnknownError, guard
from agentguard.stores.results import MAX_BYTES
from tests.support.kinds import attempt

pytestmark = pytest.mark.usefixtures("shared")


class Status(enum.Enum):
    PAID = 1


class Receipt(pydantic.BaseModel):
    amount: decimal.Decimal
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)
    status: Status = Status.PAID


class DetailedReceipt(Receipt):
    note: str = "more"


class Aliased(pydantic.BaseModel):
    order_id: int = pydantic.Field(alias="orderId")


class Renamed(pydantic.BaseModel):
    order_id: int = pydantic.Field(serialization_alias="orderId")


@dataclasses.dataclass
class Shipment:
    due: datetime.date
    parcels: tuple[int, ...]


def returning(hint, value, name=None):
    runs = []

    def tool():
        runs.append(None)
        return value

    tool.__annotations__["return"] = hint
    return guard(tool, at_most_once=True, name=name), runs


KEPT = {
    "none": (None, None),
    "json": (Any, {"a": [1, 2.5, None, True, {}, []], "text": 'é😀\0"\\/\n'}),
    "exact numbers": (list, [2**80 + 1, 0.1 + 0.2, float("inf")]),
    "model": (Receipt, Receipt(amount=decimal.Decimal("1.10"))),
    "models": (list[Receipt] | None, [Receipt(amount=1)]),
    "alias": (Aliased, Aliased(orderId=1)),
    "one-way alias": (Renamed, Renamed(order_id=1)),
    "dataclass": (Shipment, Shipment(datetime.date(2030, 1, 2), (1, 2))),
    "bytes": (bytes, b"\xff\x00"),
    "set and int keys": (dict[int, set[str]], {1: {"a"}}),
    "wrong hint": (int, {"error": "none"}),
    "hint pydantic cannot read": (threading.Thread, "text"),
    "large": (str, "x" * 1_000_000),
}
LOST = {
    "object": (Any, object()),
    "lock": (Any, threading.Lock()),
    "model without a hint": (Any, Receipt(amount=1)),
    "subclass": (Receipt, DetailedReceipt(amount=1)),
    "date in a plain dict": (dict, {"due": datetime.date(2030, 1, 2)}),
    "secret": (pydantic.SecretStr, pydantic.SecretStr("hunter2")),
    "too large": (str, "x" * MAX_BYTES),
}


@pytest.mark.parametrize(("hint", "value"), KEPT.values(), ids=KEPT)
def test_a_result_is_rebuilt_by_the_return_hint(hint, value):
    tool, runs = returning(hint, value)
    assert tool() is value
    again = tool()
    assert (again, type(again), len(runs)) == (value, type(value), 1)


@pytest.mark.parametrize(("hint", "value"), LOST.values(), ids=LOST)
def test_a_result_that_would_come_back_changed_goes_to_the_first_caller_only(hint, value):
    tool, runs = returning(hint, value)
    assert tool() is value
    with pytest.raises(OutcomeUnknownError, match="could not be kept"):
        tool()
    assert len(runs) == 1


def test_an_iterator_in_a_result_is_not_used_up():
    tool, _ = returning(dict, {"rows": (n for n in range(3))})
    assert list(tool()["rows"]) == [0, 1, 2]


def test_a_result_that_no_longer_fits_the_hint_is_not_made_up():
    returning(str, "text")[0]()
    tool, runs = returning(Receipt, None)
    assert isinstance(attempt(tool), OutcomeUnknownError)
    assert not runs


@pytest.mark.parametrize(
    ("given", "expected"), [({"orderId": 1}, Aliased(orderId=1)), (None, None)]
)
def test_a_program_without_the_tool_can_resolve_its_key(given, expected):
    tool, _ = returning(Aliased, object(), "unlike any other")
    tool()
    key = attempt(tool).key
    del tool
    gc.collect()
    assert AtMostOnce.resolve(key, result=given)
    assert returning(Aliased, None, "unlike any other")[0]() == expected
