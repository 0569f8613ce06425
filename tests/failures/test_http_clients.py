"""F1-F4 against real clients and a real server: whose fault a failure is."""

import asyncio
import urllib.request
from email.utils import formatdate

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pytest
import requests

from agentguard import CircuitBreaker, CircuitState, OutcomeUnknownError, Retry, guard
from tests.support.http import HANG, HANG_UP, refusing_socket
from tests.support.kinds import attempt, call


def with_httpx(module):
    def get(url, seconds):
        module.get(url, timeout=seconds, verify=False).raise_for_status()

    return get


def with_requests(url, seconds):
    requests.get(url, timeout=seconds).raise_for_status()


def with_urllib(url, seconds):
    urllib.request.urlopen(url, timeout=seconds).close()


async def with_aiohttp(url, seconds):
    timeout = aiohttp.ClientTimeout(total=seconds)
    async with aiohttp.ClientSession(timeout=timeout) as client, client.post(url) as response:
        response.raise_for_status()


def with_sdk(cls):
    def get(url, seconds):
        options = {"base_url": url, "api_key": "k", "max_retries": 0, "timeout": seconds}
        with cls(**options, http_client=httpx2.Client(verify=False)) as client:
            client.models.list()

    return get


CLIENTS = {
    "httpx": with_httpx(httpx),
    "httpx2": with_httpx(httpx2),
    "requests": with_requests,
    "urllib": with_urllib,
    "aiohttp": with_aiohttp,
    "openai": with_sdk(openai.OpenAI),
    "anthropic": with_sdk(anthropic.Anthropic),
}


@pytest.fixture(params=CLIENTS)
def client(request, clock):
    return CLIENTS[request.param]


def run(client, url, seconds=20, **options):
    return attempt(call, guard(client, **options), url, seconds)


@pytest.mark.parametrize("reply", [408, 429, 500, 503, HANG_UP])
def test_a_failure_is_retried(client, service, reply):
    service.replies = [reply, 200]
    only_posts = client is with_aiohttp
    assert run(client, service.url, max_retries=2, idempotent=only_posts) is None
    assert service.requests == 2


def test_another_4xx_is_not_retried_counted_or_sent_to_a_fallback(client, service):
    service.replies = [404]
    breaker = CircuitBreaker(failure_threshold=1)
    options = {"max_retries": 2, "circuit_breaker": breaker, "fallback": lambda url, seconds: None}
    assert isinstance(run(client, service.url, **options), Exception)
    assert (service.requests, breaker.state) == (1, CircuitState.CLOSED)


@pytest.mark.parametrize("reply", [HANG, 504])
@pytest.mark.parametrize(("idempotent", "attempts"), [(False, 1), (True, 2)])
def test_after_a_timeout_only_an_idempotent_tool_is_retried(
    client, service, reply, idempotent, attempts, clock
):
    service.replies = [reply]
    seconds = 0.2 if reply == HANG else 20
    error = run(client, service.url, seconds, max_retries=1, idempotent=idempotent)
    assert len(clock.sleeps) == attempts - 1
    assert idempotent or "idempotent=True" in error.__notes__[0]


def test_obeys_retry_after_in_seconds_as_a_date_and_in_milliseconds(client, service, clock):
    in_twelve = formatdate(1_893_456_000 + 7 + 12, usegmt=True)
    service.replies = [
        (429, {"Retry-After": "7"}),
        (503, {"retry-after": in_twelve}),
        (429, {"retry-after-ms": "2500", "Retry-After": "3"}),
        (429, {"Retry-After": "soon"}),
        200,
    ]
    assert run(client, service.url, retry=Retry(4, initial_delay=0)) is None
    assert clock.sleeps == [7, 12, 2.5]


@pytest.mark.parametrize(
    "limit", [{"retry": Retry(max_delay=30)}, {"max_retries": 3, "deadline": 20}]
)
def test_gives_up_at_once_if_retry_after_is_too_far_off(client, service, clock, limit):
    service.replies = [(429, {"Retry-After": "25" if "deadline" in limit else "31"})]
    assert isinstance(run(client, service.url, **limit), Exception)
    assert (service.requests, clock.sleeps) == (1, [])


def test_obeys_a_server_that_says_not_to_retry(service):
    service.replies = [(500, {"x-should-retry": "false"})]
    run(CLIENTS["anthropic"], service.url, max_retries=3)
    assert service.requests == 1


def test_under_at_most_once_a_refused_connection_is_retried_and_frees_the_key(client, clock):
    with refusing_socket() as holder:
        url = f"http://127.0.0.1:{holder.getsockname()[1]}"
        tool = guard(client, at_most_once=True, max_retries=1)
        errors = [attempt(call, tool, url, 20) for _ in range(2)]
    assert len(clock.sleeps) == 2
    assert not isinstance(errors[1], OutcomeUnknownError)


def test_under_at_most_once_a_dropped_connection_is_not_retried(client, service):
    service.replies = [HANG_UP]
    tool = guard(client, at_most_once=True, max_retries=3)
    errors = [attempt(call, tool, service.url, 20) for _ in range(2)]
    assert service.requests == 1
    assert isinstance(errors[1], OutcomeUnknownError)


def test_a_timeout_is_seen_through_the_tools_own_exception(clock):
    @guard(max_retries=3)
    def pay():
        try:
            raise httpx.ReadTimeout("slow")
        except httpx.HTTPError as error:
            raise RuntimeError("payment failed") from error

    assert "may have acted" in attempt(pay).__notes__[0]
    assert clock.sleeps == []


def test_a_timeout_before_connecting_is_retried(clock):
    @guard(max_retries=2)
    def pay():
        raise httpx.ConnectTimeout("no route") from TimeoutError()

    attempt(pay)
    assert len(clock.sleeps) == 2


async def test_a_timeout_inside_an_exception_group_is_not_retried(clock):
    async def fail(error):
        raise error

    @guard(max_retries=3)
    async def fan_out():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail(ConnectionError()))
            group.create_task(fail(TimeoutError()))

    with pytest.raises(ExceptionGroup):
        await fan_out()
    assert clock.sleeps == []
