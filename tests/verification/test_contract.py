import json
import re

import pytest

from agentguard import ConfigurationError, ResponseVerifier

BODY = {
    "user": {"id": 0, "nick": None},
    "items": [{"price": 1}, {"price": 2, "tax": 0}],
    "a.b": "é",
}


@pytest.mark.parametrize("body", [BODY, json.dumps(BODY)], ids=["dict", "text"])
@pytest.mark.parametrize(
    ("path", "is_there"),
    [
        *(
            (p, True)
            for p in [
                "user.id",
                "user.nick",
                "a.b",
                "items[].price",
                "items.price",
                "items[1].tax",
                "items.0",
            ]
        ),
        *((p, False) for p in ["id", "user.name", "user.id.x", "items[].tax", "items.2", "user[]"]),
    ],
)
def test_required_fields_follow_paths(body, path, is_there):
    result = ResponseVerifier(required_fields=[path]).verify(body)
    assert result.is_anomalous != is_there
    if not is_there:
        assert (result.confidence, result.reason) == (1, f"the required field `{path}` is missing")


@pytest.mark.parametrize("body", [None, "", "id", 5, ["id"], {}])
def test_a_response_without_fields_lacks_the_required_one(body):
    assert ResponseVerifier(required_fields="id").verify(body).is_anomalous


def test_a_required_field_is_found_at_the_end_of_huge_json():
    text = json.dumps({"rows": [1] * 100_000, "next": 1})
    assert not ResponseVerifier(["next"]).verify(text).is_anomalous


def test_every_pattern_must_be_found():
    verifier = ResponseVerifier(response_patterns=[r'"id": \d+', re.compile("É", re.I)])
    assert not verifier.verify(BODY).is_anomalous
    assert not verifier.verify([*range(9000), BODY]).is_anomalous
    assert verifier.verify('"id": 1').signals == ("nothing matches the pattern `É`",)


@pytest.mark.parametrize(
    ("ms", "rejected"), [(1, True), (10, False), (500, False), (501, True), (None, False)]
)
def test_latency_must_be_in_the_declared_range(ms, rejected):
    result = ResponseVerifier(expected_latency_ms=(10, 500)).verify("ok", elapsed_ms=ms)
    assert result.is_anomalous == rejected


def test_a_breach_is_never_adopted():
    verifier = ResponseVerifier(["id"])
    assert all(verifier.verify({"n": n}).is_anomalous for n in range(50))


@pytest.mark.parametrize(
    "setting",
    [
        {"required_fields": ["a..b"]},
        {"required_fields": [3]},
        {"required_field": ["a"]},
        {"response_patterns": ["("]},
        {"response_patterns": [b"a"]},
        {"expected_latency_ms": 100},
        {"expected_latency_ms": (9, 1)},
        {"expected_latency_ms": (-1, 1)},
        {"expected_latency_ms": (0, float("nan"))},
        {"threshold": 0},
        {"threshold": 1.5},
        {"learn": "no"},
        {"baseline": 3},
    ],
    ids=str,
)
def test_an_impossible_setting_is_refused_by_name(setting):
    with pytest.raises(ConfigurationError, match=next(iter(setting))):
        ResponseVerifier(**setting)


def test_an_impossible_elapsed_time_is_refused():
    with pytest.raises(ConfigurationError, match="elapsed_ms"):
        ResponseVerifier().verify(1, elapsed_ms=float("nan"))
