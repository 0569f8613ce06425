"""Every client's row, against real failures of that client."""

from functools import partial

import pytest

from tests.failures import scenes
from tests.failures.clients import HTTP_CLIENTS
from tests.failures.observing import (
    CONFLICT,
    EXHAUSTED,
    MAY_HAVE_ACTED,
    MISTAKE,
    NOT_SERVED,
    REJECTED,
    REPORTED,
    TRY_AGAIN,
    observe,
)
from tests.failures.scenes import REFUSED
from tests.support.http import HANG, HANG_UP

OVER_HTTP = {
    ("POST", REFUSED): NOT_SERVED,
    ("POST", 429): NOT_SERVED,
    ("POST", 503): TRY_AGAIN,
    ("POST", 404): REJECTED,
    ("POST", 409): CONFLICT,
    ("POST", 500): MAY_HAVE_ACTED,
    ("POST", 504): MAY_HAVE_ACTED,
    ("POST", 522): MAY_HAVE_ACTED,
    ("POST", HANG_UP): MAY_HAVE_ACTED,
    ("GET", HANG): MAY_HAVE_ACTED,
    ("GET", 502): TRY_AGAIN,
    ("GET", HANG_UP): TRY_AGAIN,
}
OVER_GRPC = {
    REFUSED: NOT_SERVED,
    HANG: MAY_HAVE_ACTED,
    HANG_UP: MAY_HAVE_ACTED,
    "RESOURCE_EXHAUSTED": NOT_SERVED,
    "UNAVAILABLE": TRY_AGAIN,
    "ABORTED": TRY_AGAIN,
    "INTERNAL": MAY_HAVE_ACTED,
    "NOT_FOUND": REJECTED,
    "ALREADY_EXISTS": CONFLICT,
}
IN_SQL = {
    "constraint": MISTAKE,
    "syntax": MISTAKE,
    "no table": MISTAKE,
    "locked": TRY_AGAIN,
    REFUSED: TRY_AGAIN,
    HANG_UP: MAY_HAVE_ACTED,
}
DRIVERS = ["sqlite3", "psycopg", "psycopg2", "pymysql", "sqlalchemy+sqlite3", "sqlalchemy+psycopg"]
FOLLOW_REDIRECTS = ["httpx", "httpx2", "requests", "urllib", "urllib3", "aiohttp", "openai"]
FOLLOW_REDIRECTS += ["anthropic", "azure-core"]


def error(**fields):
    return {"error": {"message": "no", **fields}}


IN_THEIR_OWN_WORDS = [
    ("openai", (429, {}, error(code="insufficient_quota")), EXHAUSTED),
    ("anthropic", (529, {}, error(type="overloaded_error")), TRY_AGAIN),
    ("anthropic", (400, {}, error(message="Your credit balance is too low")), EXHAUSTED),
    ("google-genai", (429, {}, error(details=[{"quotaId": "RequestsPerDayPerModel"}])), EXHAUSTED),
    ("google-api-core", (403, {}, error(errors=[{"reason": "userRateLimitExceeded"}])), NOT_SERVED),
    ("botocore", (400, {"x-amzn-errortype": "ThrottlingException"}, {}), NOT_SERVED),
    ("botocore", (400, {}, {"__type": "ProvisionedThroughputExceededException"}), NOT_SERVED),
    ("botocore", (400, {}, {"__type": "ConditionalCheckFailedException"}), REJECTED),
    ("botocore", (400, {}, {"__type": "ServiceQuotaExceededException"}), EXHAUSTED),
    ("stripe", (402, {}, error(type="card_error", code="card_declined")), REJECTED),
    ("stripe", (402, {}, error(type="card_error", decline_code="insufficient_funds")), REJECTED),
    ("stripe", (400, {}, error(code="rate_limit")), NOT_SERVED),
    ("stripe", (400, {}, error(type="idempotency_error")), CONFLICT),
    ("stripe", (200, {}, b"<html>"), MAY_HAVE_ACTED),
    ("slack", (200, {}, {"ok": False, "error": "channel_not_found"}), REJECTED),
    ("slack", (200, {}, {"ok": False, "error": "ratelimited"}), NOT_SERVED),
    ("slack", (200, {}, {"ok": False, "error": "fatal_error"}), MAY_HAVE_ACTED),
    ("github", (403, {}, {"message": "You have exceeded a secondary rate limit"}), NOT_SERVED),
    ("github", (403, {}, {"message": "Resource not accessible by integration"}), REJECTED),
    ("requests", (403, {"x-ratelimit-remaining": 0}, {}), NOT_SERVED),
    ("requests", (200, {"Content-Length": 999}, {}), MAY_HAVE_ACTED),
    ("httpx", (200, {"Content-Encoding": "gzip"}, {}), MAY_HAVE_ACTED),
    ("httpx", (402, {}, {}), EXHAUSTED),
]


def rows():
    for client in HTTP_CLIENTS:
        for (method, reply), expected in OVER_HTTP.items():
            is_always_post = client == "slack" and reply != HANG
            expected = MAY_HAVE_ACTED if is_always_post and method == "GET" else expected
            yield partial(scenes.http, client, method, reply), expected
    for client, reply, expected in IN_THEIR_OWN_WORDS:
        yield partial(scenes.http, client, "POST", reply), expected
    for client in FOLLOW_REDIRECTS:
        yield partial(scenes.redirect, client, REFUSED), MAY_HAVE_ACTED
        yield partial(scenes.redirect, client, 503), MAY_HAVE_ACTED
        yield partial(scenes.redirect, client, 404), CONFLICT
    yield partial(scenes.redirect, "stripe", REFUSED), MAY_HAVE_ACTED
    for client in ("grpc", "grpc.aio", "google-api-core"):
        for code, expected in OVER_GRPC.items():
            yield partial(scenes.rpc, client, code), expected
    for driver in DRIVERS:
        for what, expected in IN_SQL.items():
            if "sqlite" not in driver or what not in (REFUSED, HANG_UP):
                yield partial(scenes.sql, driver, what), expected
    yield partial(scenes.redis_command, REFUSED), TRY_AGAIN
    yield partial(scenes.redis_command, "full"), TRY_AGAIN
    yield partial(scenes.redis_command, HANG), MAY_HAVE_ACTED
    yield partial(scenes.redis_command, HANG_UP), MAY_HAVE_ACTED
    yield partial(scenes.redis_command, "wrong"), MISTAKE
    yield partial(scenes.command, "import time; time.sleep(30)"), MAY_HAVE_ACTED
    yield partial(scenes.command, "import os; os.kill(os.getpid(), 9)"), MAY_HAVE_ACTED
    yield partial(scenes.command, "raise SystemExit(2)"), REPORTED
    yield partial(scenes.command, "absent"), MISTAKE
    yield partial(scenes.json_rpc, -32602), REJECTED
    yield partial(scenes.json_rpc, -32601), REJECTED
    yield partial(scenes.json_rpc, -32603), MAY_HAVE_ACTED
    yield partial(scenes.json_rpc, HANG), MAY_HAVE_ACTED


@pytest.mark.parametrize(
    ("scene", "expected"),
    [pytest.param(s, e, id=" ".join(map(str, (s.func.__name__, *s.args)))) for s, e in rows()],
)
def test_the_layers_do_what_the_failure_calls_for(scene, expected, request):
    assert observe(scene(request)) == expected
