"""Real clients. Each makes one request to a URL, with its own retries off."""

import asyncio
import functools
import urllib.request

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import requests
import urllib3

from tests.support.optional import module


def with_httpx(library, method, url, seconds):
    reply = library.request(method, url, timeout=seconds, verify=False, follow_redirects=True)
    reply.raise_for_status()


def with_requests(method, url, seconds):
    requests.request(method, url, timeout=seconds).raise_for_status()


def with_urllib(method, url, seconds):
    urllib.request.urlopen(url, b"{}" if method == "POST" else None, seconds).close()


def with_urllib3(method, url, seconds):
    retries = urllib3.Retry(
        5, 0, 0, status=0, other=0, status_forcelist=range(400, 600), allowed_methods=None
    )
    with urllib3.PoolManager() as pool:
        pool.request(method, url, timeout=seconds, retries=retries)


def with_aiohttp(method, url, seconds):
    async def send():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=seconds)) as client:
            (await client.request(method, url)).raise_for_status()

    asyncio.run(send())


def with_sdk(cls, method, url, seconds):
    http = httpx2.Client(verify=False, follow_redirects=True)
    with cls(base_url=url, api_key="k", max_retries=0, timeout=seconds, http_client=http) as client:
        getattr(client, method.lower())("/batches", cast_to=object)


def with_genai(method, url, seconds):
    options = {"base_url": url, "timeout": int(seconds * 1000), "client_args": {"verify": False}}
    options["async_client_args"] = {"verify": False}
    with module("google.genai").Client(api_key="k", http_options=options) as client:
        client.models.get(model="m") if method == "GET" else client.batches.cancel(name="batches/1")


def with_api_core(method, url, seconds):
    reply = requests.request(method, url, timeout=seconds)
    if not reply.ok:
        raise module("google.api_core.exceptions").from_http_response(reply)


@functools.cache
def _aws():
    return module("botocore.session").get_session()


def aws_client(service, url, seconds=20, attempts=1):
    config = module("botocore.config").Config(
        retries={"total_max_attempts": attempts}, read_timeout=seconds
    )
    login = {"aws_access_key_id": "id", "aws_secret_access_key": "key"}
    return _aws().create_client(service, "us-east-1", endpoint_url=url, config=config, **login)


def with_botocore(method, url, seconds):
    client = aws_client("lambda", url, seconds)
    (client.get_function if method == "GET" else client.invoke)(FunctionName="f")


def with_azure(method, url, seconds):
    redirects = module("azure.core.pipeline.policies").RedirectPolicy()
    with module("azure.core").PipelineClient(url, policies=[redirects]) as client:
        request = module("azure.core.rest").HttpRequest(
            method, url, content=b"{}" * (method == "POST")
        )
        client.send_request(request, read_timeout=seconds).raise_for_status()


def with_stripe(method, url, seconds):
    stripe = module("stripe")
    stripe.enable_telemetry = False
    http = stripe.RequestsClient(timeout=seconds)
    client = stripe.StripeClient(
        "sk_test_x", base_addresses={"api": url}, max_network_retries=0, http_client=http
    )
    client.v1.refunds.list() if method == "GET" else client.v1.refunds.create({"charge": "c"})


def with_slack(method, url, seconds):
    client = module("slack_sdk").WebClient("t", f"{url}/", seconds, retry_handlers=[])
    client.chat_postMessage(channel="c", text="hello")


def with_github(method, url, seconds):
    pace = {"seconds_between_requests": 0, "seconds_between_writes": 0}
    with module("github").Github(base_url=url, retry=None, timeout=1, **pace) as client:
        client.get_rate_limit() if method == "GET" else client.get_user().create_repo("r")


HTTP_CLIENTS = {
    "httpx": functools.partial(with_httpx, httpx),
    "httpx2": functools.partial(with_httpx, httpx2),
    "requests": with_requests,
    "urllib": with_urllib,
    "urllib3": with_urllib3,
    "aiohttp": with_aiohttp,
    "openai": functools.partial(with_sdk, openai.OpenAI),
    "anthropic": functools.partial(with_sdk, anthropic.Anthropic),
    "google-genai": with_genai,
    "google-api-core": with_api_core,
    "botocore": with_botocore,
    "azure-core": with_azure,
    "stripe": with_stripe,
    "slack": with_slack,
    "github": with_github,
}
