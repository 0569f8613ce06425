import json
import urllib.request
from collections import OrderedDict, namedtuple
from dataclasses import make_dataclass
from datetime import date
from decimal import Decimal
from types import MappingProxyType

import aiohttp
import httpx
import httpx2
import pydantic
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from agentguard import AnomalousResponseError, ResponseVerifier, guard
from tests.verification.traffic import BAD_GATEWAY, flags, trained


class Model(pydantic.BaseModel):
    name: str
    price: object


WRAPPERS = {
    "pydantic": lambda d: Model(**d),
    "root model": pydantic.RootModel[dict],
    "dataclass": lambda d: make_dataclass("Row", list(d), slots=True)(**d),
    "named tuple": lambda d: namedtuple("Row", list(d))(**d),
    "ordered dict": OrderedDict,
    "mapping": MappingProxyType,
    "text": json.dumps,
    "bytes": lambda d: json.dumps(d).encode(),
    "http": lambda d: httpx.Response(200, json=d),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_every_kind_of_record_is_read_alike(wrap):
    verifier = trained(lambda rng: wrap({"name": "a", "price": 3}), required_fields=["name"])
    assert not verifier.verify({"name": "a", "price": Decimal(3)}, learn=False).signals
    result = verifier.verify(wrap({"name": "a", "price": "3"}))
    assert result.reason == "`price` was a number in 30 responses, now a string"


def test_dates_and_tuples_count_as_their_json():
    verifier = trained(lambda rng: {"day": "2024-01-01", "tags": ["a"]})
    assert not verifier.verify({"day": date(2024, 1, 1), "tags": ("a",)}).is_anomalous


@pytest.mark.parametrize("client", [httpx, httpx2, requests], ids=lambda module: module.__name__)
def test_a_response_object_is_judged_by_its_status_and_body(client, service):
    service.replies = [200, (503, {"Retry-After": "7"}), 404]
    fetch = guard(lambda: client.get(service.url), verify_response=ResponseVerifier(["data"]))
    assert fetch().json() == {"data": []}
    for expected in [(503, True, 7), (404, False, None)]:
        with pytest.raises(AnomalousResponseError) as caught:
            fetch()
        error = caught.value
        assert (error.status, error.is_failure, error.retry_after) == expected


def test_an_error_page_with_status_200_is_rejected():
    assert ResponseVerifier().verify(httpx.Response(200, text=BAD_GATEWAY)).is_anomalous


async def test_an_unread_body_stays_unread(service):
    verifier = ResponseVerifier(required_fields=["absent"])
    with (
        requests.get(service.url, stream=True) as streamed,
        urllib.request.urlopen(service.url) as raw,
    ):
        assert flags(verifier, [streamed, raw]) == [False, False]
        assert streamed.raw.read() == raw.read() == b'{"data": []}'
    async with aiohttp.ClientSession() as client, client.get(service.url) as response:
        assert not verifier.verify(response).is_anomalous
        assert await response.json() == {"data": []}
        assert verifier.verify(response).is_anomalous


def test_an_iterator_is_not_consumed():
    items = iter([1, 2])
    flags(ResponseVerifier(), [items, {"rows": items}, [items]])
    flags(ResponseVerifier(["rows[].a"], ["x"]), [items, {"rows": items}])
    assert list(items) == [1, 2]


def awkward_values():
    cycle = {"name": "a"}
    cycle["self"] = cycle["again"] = [cycle, cycle]
    deep = wide = []
    for _ in range(50_000):
        deep = [deep]
    for _ in range(60):
        wide = dict.fromkeys("abcdefgh", wide)
    return [
        cycle,
        deep,
        wide,
        {"error": None, "code": wide},
        "[" * 9000 + "]" * 9000,
        10**5000,
        {1: 2, (): 3},
    ]


@pytest.mark.parametrize("position", range(7))
def test_cyclic_deep_and_odd_values_pass(position):
    value = awkward_values()[position]
    results = [verifier.verify(value) for verifier in [ResponseVerifier()] for _ in range(25)]
    assert not any(result.signals for result in results)
    assert ResponseVerifier(response_patterns=["absent"]).verify(value).is_anomalous


def test_a_value_that_cannot_be_read_passes_unless_a_contract_needs_it():
    class Unreadable(dict):
        def items(self):
            raise RuntimeError("secret")

    value = Unreadable(a=1)
    result = ResponseVerifier().verify(value)
    assert (result.is_anomalous, result.reason) == (
        False,
        "the response could not be read (RuntimeError)",
    )
    assert ResponseVerifier(response_patterns=["a"]).verify(value).is_anomalous


def test_a_huge_list_is_sampled_and_its_ends_and_the_fields_after_it_are_checked():
    reads = []

    class Row(dict):
        def items(self):
            reads.append(None)
            return super().items()

    verifier = trained(lambda rng: {"rows": [{"n": 1}], "page": {"size": 1}})
    result = verifier.verify({"rows": [Row(n=1)] * 100_000 + [{"n": "1"}], "page": {}})
    assert len(result.signals) == 2
    assert len(reads) < 250


def test_huge_json_text_is_sampled_and_checked_for_its_end():
    verifier = trained(lambda rng: [{"n": 1}])
    good, bad = (json.dumps([{"n": n}] * 50_000) for n in (1, "1"))
    assert flags(verifier, [good, good[:-1], bad]) == [False, True, True]


KEYS = st.sampled_from(["error", "errors", "status", "message", "type", "code", "a", "b", "1"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=10,
)


@given(st.lists(VALUES, max_size=12))
def test_any_json_is_readable_and_its_baseline_loads(stream):
    verifier = ResponseVerifier(threshold=0.2)
    for value in stream * 3:
        assert "could not be read" not in verifier.verify(value).reason
    ResponseVerifier(baseline=json.loads(json.dumps(verifier.export_baseline(), allow_nan=False)))


def test_no_content_is_fine_unless_fields_are_required():
    assert not trained().verify(httpx.Response(204)).is_anomalous
    assert ResponseVerifier(["id"]).verify(httpx.Response(204)).is_anomalous
