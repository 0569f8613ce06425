import json

import pytest

from agentguard import AnomalousResponseError, ResponseVerifier, guard
from tests.verification.traffic import BAD_GATEWAY

FAILURES = [
    BAD_GATEWAY,
    BAD_GATEWAY.encode(),
    "\ufeff\n<!DOCTYPE html><html><title>shop.example | 522: Connection timed out</title>",
    "<html><body><h1>503 Service Unavailable</h1>No server is available.</body></html>",
    "<html><body><h1>Whitelabel Error Page</h1></body></html>",
    "<!doctype html><title>Just a moment...</title>",
    "<h1>Server Error (500)</h1>",
    "502 Bad Gateway",
    "Internal Server Error",
    "HTTP 429",
    "error code: 522",
    "Error: HTTP 503 from the backend",
    "Error: 500 Internal Server Error",
    "Error: 503",
    {"error": {"code": 503, "message": "Backend down"}},
    {"error": "slow down", "status": 429},
    {"errors": [{"status": "500", "title": "Oops"}]},
    {"statusCode": 502, "body": ""},
    {"message": "Internal server error"},
    '{"items": [{"id": 1}, {"id": 2',
    '{"name": "Ad',
    '[{"ok": tru',
    '{"a": [1, 2], "b": {"c": 1}',
    "[1, 2, 3,",
]
ANSWERS = [
    {"error": "user not found"},
    {"error": "the total is 500, but 299 was paid"},
    {"error": "no such user", "user_id": 7},
    {"error": True, "reason": "Latitude is out of range"},
    {"errors": ["name is blank"]},
    {"errors": {"name": ["is blank"]}},
    {"data": {"user": None}, "errors": [{"message": "hidden"}]},
    {"ok": False, "error": "channel_not_found"},
    {"success": False, "message": "no"},
    {"status": "error", "message": "no"},
    {"status": "REQUEST_DENIED", "error_message": "bad key", "results": []},
    {"Response": "False", "Error": "Movie not found!"},
    {"cod": "404", "message": "city not found"},
    {"object": "error", "status": 400, "code": "validation_error", "message": "no"},
    {"type": "about:blank", "title": "Out of credit", "status": 403, "detail": "no"},
    {"jsonrpc": "2.0", "id": 1, "error": {"code": -32601, "message": "no"}},
    {"isError": True, "content": [{"type": "text", "text": "no"}]},
    {"errorMessages": ["Issue does not exist"], "errors": {}},
    {"message": "Not Found"},
    {"detail": [{"loc": ["body"], "msg": "field required"}]},
    [{"errorCode": "INVALID_FIELD", "message": "no"}],
    '{"error": "user not found"}',
    "Error: user not found",
    "ERROR: relation does not exist",
    "Error: 500 seats are too many",
    "Error during execution: no rate for this currency",
    "Error fetching weather: unknown city",
    "An error occurred: no",
    "KeyError: 'id'",
    'Traceback (most recent call last):\n  File "x.py", line 1\nValueError: no',
    "Invalid API key",
    "Order not found.",
    "<?xml version='1.0'?><Error><Code>NoSuchKey</Code></Error>",
]
FINE = [
    {"error": None, "data": [1]},
    {"error": "", "errors": [], "ok": True},
    {"error": False},
    {"error": 0, "data": 1},
    {"errcode": 0, "errmsg": "ok"},
    {"error": {"code": 0, "message": "fine"}, "data": 1},
    {"estimate": 4.2, "error": 0.03},
    {"service": "api", "errors": 12},
    {"errors": [0.1, 0.2]},
    {"file": "a.py", "errors": ["E501"], "warnings": []},
    {"valid": False, "errors": ["too short"]},
    {"id": 7, "status": "failed"},
    {"id": 7, "queue": "mail", "attempts": 3, "status": "failed", "error": "out of memory"},
    {"url": "https://example.com/old", "status": 404},
    {"code": 404, "name": "Atlanta"},
    {"level": "error", "message": "disk full"},
    {"message": "No errors found"},
    {"result": 450},
    [{"level": "ERROR", "message": "Error: disk full"}],
    "The error was fixed in version 2.",
    "Error handling in Python: a guide",
    "Errors: 0, warnings: 2",
    "Error rates fell by 3% in May.",
    "Exceptional service, would stay again",
    "A 502 Bad Gateway means that a proxy got a bad answer.",
    "500 Main Street",
    "404",
    "Gone",
    "No flights found",
    "2024-05-01 12:00:01 ERROR payment failed\n2024-05-01 12:00:02 INFO retrying",
    "ERROR: disk full\nINFO: cleaning up",
    "[ERROR] disk full",
    "<html><title>How to fix 502 Bad Gateway</title><h1>Fixing it</h1></html>",
    "<html><title>Fortune 500</title><p>Error: none</p></html>",
    "<html><title>502 Bad Gateway - HTTP | Docs</title>" + "<p>Explained.</p>" * 2000,
    "[Search] results follow",
    "[1] Smith, 2020",
    "{name} is a placeholder",
    '{"a": 1}\n{"a": 2}\n',
    str({"python": "repr"}),
    json.dumps({"error": None}),
    *(None, "", b"", [], {}, 0, False, 3.5, b"\x89PNG\xff\x00", object()),
]


def label(value):
    return type(value).__name__ if type(value) is object else repr(value)[:50]


@pytest.mark.parametrize("response", FAILURES + ANSWERS, ids=label)
def test_an_error_is_rejected_and_only_an_outage_is_a_failure(response):
    with pytest.raises(AnomalousResponseError) as caught:
        guard(lambda: response, verify_response=True)()
    assert caught.value.response is response
    assert caught.value.is_failure == (response in FAILURES)


@pytest.mark.parametrize("response", FINE, ids=label)
def test_what_only_resembles_an_error_passes(response):
    result = ResponseVerifier().verify(response)
    assert not result.is_anomalous, result.reason


def test_json_cut_at_any_point_is_rejected():
    whole = json.dumps({"a": [1.5, True, None, {"b": 'x\u00e9"}'}], "c": -2e10})
    verifier = ResponseVerifier()
    assert all(verifier.verify(whole[:end]).is_anomalous for end in range(1, len(whole)))
