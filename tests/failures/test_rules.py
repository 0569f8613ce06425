"""The rules that hold whichever client made the error."""

import contextlib
import json
from datetime import UTC, datetime

import httpx
import openai
import pydantic
import pydantic_ai
import pytest
import requests

from agentguard import (
    CircuitBreaker,
    ConfigurationError,
    Failure,
    ModelRetry,
    OutcomeUnknownError,
    Policy,
    Retry,
    feedback_for,
    guard,
    register_client,
    tool_of,
)
from tests.failures import scenes
from tests.failures.clients import HTTP_CLIENTS, aws_client
from tests.failures.observing import (
    CONFLICT,
    MAY_HAVE_ACTED,
    MISTAKE,
    NOT_SERVED,
    REJECTED,
    TRY_AGAIN,
    observe,
    raising,
)
from tests.support.http import HANG, HANG_UP, StatusError
from tests.support.kinds import Script, attempt
from tests.support.optional import module

NOW = 1_893_456_000


@pytest.mark.parametrize(
    "bug",
    [
        lambda: {}["id"],
        lambda: [][0],
        lambda: None + 1,
        lambda: None.id,
        lambda: json.loads("<html>"),
        lambda: int("ten"),
        lambda: b"\xff".decode(),
        lambda: pydantic.TypeAdapter(int).validate_python("ten"),
    ],
)
def test_a_bug_in_the_tool_may_have_followed_its_side_effect(bug):
    assert observe(bug) == MAY_HAVE_ACTED


@pytest.mark.parametrize("make", [ConnectionError, OSError, RuntimeError, ValueError])
def test_an_error_that_tells_nothing_is_retried_and_frees_no_key(make):
    assert observe(raising(lambda: make("not yet"))) == TRY_AGAIN


@pytest.mark.parametrize("name", ["absent", "", "file/below", "x" * 5000, "a\0b"], ids=len)
def test_a_path_that_the_caller_got_wrong_is_an_answer(tmp_path, name):
    (tmp_path / "file").touch()
    assert observe(lambda: (tmp_path / name).read_text()) == MISTAKE


def test_a_redirect_that_is_not_followed_is_not_sent_again(service):
    service.replies = [(303, {"Location": "/receipt"})]
    seen = observe(lambda: httpx.post(service.url).raise_for_status())
    assert (seen.retried, seen.frees_key, seen.opens_breaker) == ("never", False, False)


def test_a_get_that_is_redirected_is_still_retried(service):
    def read():
        service.requests, service.replies = 0, [(302, {"Location": "/moved"}), 502]
        requests.get(service.url).raise_for_status()

    assert observe(read) == TRY_AGAIN


@pytest.mark.parametrize("reply", [500, 504, HANG_UP])
def test_a_model_call_is_safe_to_repeat_after_a_5xx_or_a_reset(service, reply):
    service.replies = [reply]
    with openai.OpenAI(base_url=service.url, api_key="k", max_retries=0) as client:
        assert observe(lambda: client.chat.completions.create(model="m", messages=[])) == TRY_AGAIN


def test_a_key_stays_taken_if_the_client_has_tried_before(service):
    def create():
        service.requests, service.replies = 0, [(500, {"retry-after-ms": 1}), 400]
        with openai.OpenAI(base_url=service.url, api_key="k", max_retries=1) as client:
            client.post("/batches", cast_to=object)

    assert observe(create) == CONFLICT


def handling(first, then, *, chained=False):
    """Return a tool that raises `then()` while it handles the error of `first()`."""

    def tool():
        try:
            first()
        except Exception as error:
            if chained:
                raise then() from error
            raise then() from None

    return tool


@pytest.mark.parametrize("advice", [ModelRetry, pydantic_ai.ModelRetry])
@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize(
    ("reply", "frees_key"),
    [(HANG, False), (HANG_UP, False), (502, False), (404, True), (scenes.REFUSED, True)],
)
def test_advice_frees_a_key_only_after_a_clear_answer(request, advice, chained, reply, frees_key):
    post = scenes.http("httpx", "POST", reply, request)
    assert observe(handling(post, lambda: advice("again"), chained=chained)).frees_key == frees_key


@pytest.mark.parametrize("look_up", [lambda: {}["order"], lambda: open("absent")])  # noqa: SIM115
def test_a_failed_local_look_up_does_not_count(look_up):
    assert observe(handling(look_up, lambda: ModelRetry("no such order"))) == REJECTED
    assert observe(handling(look_up, lambda: ConnectionError("not yet"))) == TRY_AGAIN


@pytest.mark.parametrize("client", ["httpx", "requests", "urllib", "openai"])
def test_a_refusal_after_a_lost_answer_frees_no_key(request, client):
    lost, refused = (scenes.http(client, "POST", r, request) for r in (HANG_UP, scenes.REFUSED))

    def tries_the_other_region():
        try:
            lost()
        except Exception:
            refused()

    assert observe(tries_the_other_region) == MAY_HAVE_ACTED


def test_what_the_caller_is_handling_does_not_count(request):
    refused = scenes.http("requests", "POST", scenes.REFUSED, request)
    try:
        raise TimeoutError
    except TimeoutError:
        assert observe(refused) == NOT_SERVED


@pytest.mark.parametrize(("reply", "expected"), [(404, CONFLICT), (502, MAY_HAVE_ACTED)])
def test_the_tools_own_wrapper_is_seen_through_but_frees_no_key(request, reply, expected):
    post = scenes.http("requests", "POST", reply, request)
    assert observe(handling(post, RuntimeError, chained=True)) == expected


def test_a_chain_that_is_circular_or_long_is_judged():
    first = error = RuntimeError()
    for _ in range(500):
        error.__cause__ = error = RuntimeError()
    error.__cause__ = first
    assert observe(raising(lambda: first)) == TRY_AGAIN


def waits_of(fail, clock):
    attempt(guard(fail, name="tool", retry=Retry(1, initial_delay=0, max_delay=1000)))
    return clock.sleeps


def in_words(message, **fields):
    return {"error": {"message": message, **fields}}


@pytest.mark.parametrize(
    ("client", "reply"),
    [
        ("github", (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": NOW + 90}, {})),
        ("github", (403, {"retry-after": 90}, {"message": "secondary rate limit"})),
        ("slack", (429, {"Retry-After": 90}, {"ok": False, "error": "ratelimited"})),
        ("azure-core", (503, {"x-ms-retry-after-ms": 90_000})),
        ("botocore", (429, {"Retry-After": 90}, {})),
        ("requests", (429, {"X-RateLimit-Reset": (NOW + 90) * 1000})),
        ("requests", (429, {"RateLimit": '"default";r=0;t=90'})),
        ("urllib", (429, {"RateLimit-Reset": 90})),
        ("httpx", (429, {}, {"parameters": {"retry_after": 90}})),
        ("openai", (429, {}, in_words("Limit reached. Please try again in 1m30s. Visit us."))),
        ("google-genai", (429, {}, in_words("Quota", details=[{"retryDelay": "90s"}]))),
        (
            "openai",
            (
                429,
                {
                    "x-ratelimit-remaining-tokens": 0,
                    "x-ratelimit-reset-tokens": "1m30s",
                    "x-ratelimit-remaining-requests": 7,
                    "x-ratelimit-reset-requests": "6m0s",
                },
            ),
        ),
        (
            "anthropic",
            (
                429,
                {
                    "anthropic-ratelimit-tokens-remaining": 0,
                    "anthropic-ratelimit-tokens-reset": datetime.fromtimestamp(
                        NOW + 90, UTC
                    ).isoformat(),
                },
            ),
        ),
    ],
)
def test_the_wait_is_read_wherever_the_service_puts_it(request, clock, client, reply):
    assert waits_of(scenes.http(client, "POST", reply, request), clock) == [90]


def test_a_reset_time_is_no_wait_while_nothing_is_throttled(request, clock):
    reply = 503, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": NOW + 900}
    assert waits_of(scenes.http("httpx", "GET", reply, request), clock) == []


@pytest.mark.parametrize("client", ["grpc", "google-api-core"])
def test_grpcs_retry_info_is_obeyed(request, clock, client):
    status = module("google.rpc.status_pb2").Status(code=8, message="slow down")
    info = module("google.rpc.error_details_pb2").RetryInfo()
    info.retry_delay.FromMilliseconds(300_500)
    status.details.add().Pack(info)
    assert waits_of(scenes.rpc(client, "", request, status), clock) == [300.5]


def test_missing_keys_in_s3_leave_the_breaker_closed(service):
    service.replies = [(404, {}, b"<Error><Code>NoSuchKey</Code></Error>")]
    s3 = aws_client("s3", service.url)
    assert observe(lambda: s3.get_object(Bucket="bucket", Key="guess")) == REJECTED


def test_judging_reads_nothing_from_a_streamed_reply(service):
    service.replies = [(400, {}, {"error": "wrong"})]
    error = attempt(guard(lambda: requests.get(service.url, stream=True).raise_for_status()))
    with contextlib.closing(error.response):
        assert error.response.raw.read() == b'{"error": "wrong"}'


def test_the_model_is_warned_of_a_lost_answer(service):
    service.replies = [HANG_UP]
    error = attempt(HTTP_CLIENTS["requests"], "POST", service.url, 20)
    assert "may have taken effect" in feedback_for(error)


def test_ignore_takes_a_predicate():
    options = {"ignore": [KeyError, lambda error: "declined" in str(error)]}
    assert observe(raising(lambda: RuntimeError("declined")), **options) == REJECTED
    assert observe(raising(lambda: RuntimeError("down")), **options) == TRY_AGAIN


def test_a_predicate_that_breaks_loses_no_error():
    breaker, error = CircuitBreaker(failure_threshold=1), OSError()
    tool = guard(Script(error).body, ignore=lambda e: e.status == 404, circuit_breaker=breaker)
    assert (attempt(tool), breaker.state) == (error, "open")
    assert "ignore= failed with AttributeError" in error.__notes__[0]


@pytest.mark.parametrize("wrong", [dict, "KeyError", lambda: True])
def test_ignore_refuses_what_is_neither_an_error_nor_a_predicate(wrong):
    with pytest.raises(ConfigurationError, match="ignore"):
        guard(ignore=wrong)


def test_a_read_only_tool_is_idempotent():
    script = Script(TimeoutError(), "found")
    tool = guard(script.body, read_only=True, policy=Policy(idempotent=False, max_retries=1))
    assert (tool(), tool_of(tool).idempotent) == ("found", True)
    with pytest.raises(ConfigurationError, match="read_only"):
        guard(read_only=True, idempotent=False)


def test_retry_on_cannot_make_a_side_effect_repeat():
    script = Script(KeyError("id"))
    attempt(guard(script.body, retry=Retry(2, on=KeyError)))
    assert script.calls == 1


class TestTheUsersOwnClient:
    @pytest.fixture
    def error_type(self):
        class AcmeError(Exception):
            pass

        register_client(AcmeError, lambda error: error.args[0])
        return type("Specific", (AcmeError,), {})

    @pytest.mark.parametrize(
        ("said", "expected"),
        [(404, REJECTED), (502, MAY_HAVE_ACTED), (Failure.NOT_SENT, NOT_SERVED), (None, TRY_AGAIN)],
    )
    def test_gives_a_status_or_a_failure(self, error_type, said, expected):
        assert observe(raising(lambda: error_type(said))) == expected

    def test_gives_the_wait(self, error_type, clock):
        assert waits_of(raising(lambda: error_type((Failure.THROTTLED, 7))), clock) == [7]

    def test_a_reader_that_breaks_repeats_nothing(self, error_type):
        tool = guard(raising(error_type), at_most_once=True, max_retries=2)
        assert "register_client failed" in attempt(tool).__notes__[0]
        assert isinstance(attempt(tool), OutcomeUnknownError)

    def test_with_a_status_code_needs_no_teaching(self):
        assert observe(raising(lambda: StatusError(403, {"Retry-After": "1"}))) == NOT_SERVED

    def test_must_be_an_error_class(self):
        with pytest.raises(ConfigurationError, match="Exception class"):
            register_client("AcmeError", print)
