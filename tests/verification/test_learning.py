import random

import pytest

from agentguard import ResponseVerifier
from tests.support.kinds import together
from tests.verification import traffic
from tests.verification.traffic import BAD_GATEWAY, an_order, flags, responses, trained

OUTAGES = [
    BAD_GATEWAY,
    "<html><title>Acme</title><body>Back soon</body></html>",
    "",
    "Error: no",
    "The backend is temporarily unavailable",
    {"error": "down"},
    {"message": "Wir sind gleich wieder da"},
    {"message": "You must sign in", "documentation_url": "https://example.com"},
    {"Note": "Your daily rate limit is 25 requests"},
    {"status": "maintenance"},
]


@pytest.mark.parametrize("api", traffic.APIS)
def test_healthy_traffic_raises_few_false_alarms(api):
    alarms = [
        flag
        for seed in range(5)
        for flag in flags(ResponseVerifier(), responses(api, 230, seed))[30:]
    ]
    assert sum(alarms) / len(alarms) <= 0.005


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (an_order(without="total"), "`total` was present in 30 responses, now missing"),
        (an_order(without="coupon"), "`coupon` was present in 30 responses, now missing"),
        (an_order(without="total", sum=5.0), "`total` was present in 30 responses, now missing"),
        (an_order(total=None), "`total` was a number in 30 responses, now null"),
        (an_order(total=True), "`total` was a number in 30 responses, now a boolean"),
        (
            an_order(total=float("nan")),
            "`total` was a number in 30 responses, now a non-finite number",
        ),
        (an_order(total=2e8), "`total` is about 10^6 times larger than in any of 30 responses"),
        (
            an_order(customer={"vip": True}),
            "`customer.name` was present in 30 responses, now missing",
        ),
        (
            an_order(items=[{"sku": "a", "price": 9}] * 20 + [{"sku": "a", "price": "secret"}] * 2),
            "`items[].price` was a number in 30 responses, now a string",
        ),
        ([], "the response was an object in 30 responses, now a list"),
        ("", "the response was an object in 30 responses, now an empty body"),
        (None, "the response was an object in 30 responses, now null"),
    ],
)
def test_the_reason_names_the_path_and_the_fault(broken, reason):
    result = trained(reject_suspect=True).verify(broken)
    assert result.is_anomalous
    assert (result.reason, result.signals) == (reason, (reason,))


@pytest.mark.parametrize(
    "fine",
    [
        an_order(items=[]),
        an_order(extra={"a": 1}),
        an_order(total=50),
        an_order(total=0),
        an_order(id=10**30),
    ],
)
def test_empty_lists_new_fields_and_far_ids_are_normal(fine):
    assert not trained().verify(fine).is_anomalous


@pytest.mark.parametrize(
    ("api", "broken", "path"),
    [
        (traffic.quotes, {"ZZZ": {"bid": "1", "venue": "X"}}, "`*.bid`"),
        (traffic.wallet, {"owner": "a", "cards": {"card_55555": {}}}, "`cards.*.brand`"),
    ],
)
def test_the_records_of_a_map_are_checked_and_its_keys_are_not_named(api, broken, path):
    result = trained(api, 40, reject_suspect=True).verify(broken)
    assert result.is_anomalous
    assert result.reason.startswith(path)


def test_a_new_sort_of_record_need_not_look_like_the_others():
    verifier = trained(
        lambda rng: {"type": "push", "commits": 2, "branch": "main"}, reject_suspect=True
    )
    assert flags(verifier, [{"type": "push", "commits": 2}, {"type": "star"}]) == [True, False]


def test_confidence_rises_with_the_evidence():
    results = [trained(count=n).verify(an_order(total="1")) for n in (5, 20, 100, 400)]
    assert [result.is_anomalous for result in results] == [False, True, True, True]
    assert (
        0
        < results[0].confidence
        < results[1].confidence
        < results[2].confidence
        < results[3].confidence
        < 1
    )


def test_the_threshold_decides_what_is_rejected():
    assert not trained(threshold=0.9).verify(an_order(total="1")).is_anomalous


def test_each_tool_has_its_own_baseline():
    verifier = trained(tool_name="orders")
    assert verifier.verify([1], tool_name="orders").is_anomalous
    assert not verifier.verify([1], tool_name="numbers").is_anomalous


@pytest.mark.parametrize(
    ("changed", "rejected"),
    [
        (lambda n: an_order(without="total", seed=n), 2),
        (lambda n: an_order(without="total"), 4),
        (lambda n: an_order(total="12.50", seed=n), 3),
        (lambda n: an_order(total=1e9 + n, seed=n), 3),
        (lambda n: {"data": an_order(seed=n)}, 3),
    ],
)
def test_a_lasting_change_is_adopted_with_one_event(changed, rejected, events):
    verifier = trained(tool_name="orders", reject_suspect=True)
    seen = flags(verifier, map(changed, range(100, 140)), tool_name="orders")
    assert seen == [True] * rejected + [False] * (40 - rejected)
    assert [(e.name, e.tool_name) for e in events] == [("response_change_adopted", "orders")]
    assert verifier.verify(an_order(customer=1), tool_name="orders").is_anomalous


def test_glitches_far_apart_are_never_adopted():
    verifier = trained(reject_suspect=True)
    for seed in range(5):
        assert verifier.verify(an_order(without="total", seed=seed)).is_anomalous
        flags(verifier, responses(count=1010))


def test_a_field_added_later_becomes_expected():
    verifier = trained()
    flags(verifier, [an_order(seed=n, currency="EUR") for n in range(110)])
    assert verifier.verify(an_order()).reason.startswith("`currency` was present in 110")


@pytest.mark.parametrize("outage", OUTAGES, ids=str)
def test_an_outage_is_never_adopted(outage):
    verifier = trained()
    assert all(flags(verifier, [outage] * 300))
    assert not any(flags(verifier, responses(seed=1)))


@pytest.mark.parametrize("outage", OUTAGES, ids=str)
@pytest.mark.parametrize("before", [0, 3])
def test_an_outage_during_warm_up_does_not_poison_the_baseline(outage, before):
    verifier = trained(count=before, reject_suspect=True)
    flags(verifier, [outage] * 25)
    assert not any(flags(verifier, responses(seed=1)))
    probes = [outage, an_order(without="total"), an_order(without="status")]
    assert all(flags(verifier, probes, learn=False))


def test_a_tool_of_messages_or_pages_is_protected_too():
    for api in (traffic.page, lambda rng: {"status": "ok", "message": "sent"}):
        assert all(flags(trained(api), [BAD_GATEWAY, "", {"error": "down"}]))


def test_a_lone_error_line_is_data_for_a_tool_that_returns_logs():
    assert flags(trained(traffic.log_tail), ["ERROR: disk full", "502 Bad Gateway"]) == [
        False,
        True,
    ]


def test_an_apology_from_a_tool_of_plain_text_is_rejected_until_it_proves_ordinary():
    verifier = trained(lambda rng: traffic.words(rng, 5), reject_suspect=True)
    apology = "We could not book that seat"
    assert all(flags(verifier, [apology] * 20))
    assert flags(verifier, ["a b c", apology] * 3)[1::2] == [True, False, False]


def test_learn_false_changes_nothing():
    verifier = trained(reject_suspect=True)
    before = verifier.export_baseline()
    assert all(flags(verifier, [an_order(without="id", seed=n) for n in range(9)], learn=False))
    flags(verifier, responses(), learn=False, elapsed_ms=3, tool_name="other")
    assert verifier.export_baseline() == before
    assert trained(learn=False).export_baseline()["tools"] == {}


@pytest.mark.parametrize(("elapsed_ms", "word"), [(0.01, "faster"), (90_000, "slower")])
def test_odd_speed_is_a_signal_and_never_a_rejection(elapsed_ms, word):
    verifier = ResponseVerifier(threshold=0.01)
    flags(verifier, [1] * 30, elapsed_ms=100)
    result = verifier.verify(1, elapsed_ms=elapsed_ms)
    assert not result.is_anomalous
    assert word in result.signals[0]


def test_threads_lose_no_response():
    verifier = ResponseVerifier()
    outcomes = together(8, lambda: any(flags(verifier, responses(count=100))))
    assert outcomes == [False] * 8
    assert verifier.export_baseline()["tools"][""]["forms"]["object"]["seen"] == 800


def test_ever_new_keys_and_tools_take_bounded_memory():
    def paths(shape):
        return 1 + sum(map(paths, shape.get("fields", {}).values()))

    rng, verifier = random.Random(0), ResponseVerifier()
    for _ in range(20):
        key = "".join(rng.choices("abcdefgh", k=12))
        record = {
            "id": 1,
            key: {f"{key}_{a}{b}": 1 for a in "abcdefghijklmnopqrs" for b in "abcdefghijklmnopqrs"},
        }
        flags(verifier, [record] * 3)
    for number in range(1100):
        verifier.verify(1, tool_name=str(number))
    tools = verifier.export_baseline()["tools"]
    assert len(tools) == 1000
    assert 400 < paths(tools[""]["forms"]["object"]) <= 3001
