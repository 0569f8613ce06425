"""`Hosts`, held to the URL parsers of httpx, requests and urllib. Nothing is sent."""

import urllib.parse

import httpx
import pydantic
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from agentguard import ConfigurationError, Hosts, PermissionDeniedError, guard
from tests.support.kinds import attempt

PATTERNS = "example.com", "*.example.org", "http://localhost:8000", "[::1]:*", "b\u00fccher.example"
fetch = guard(lambda url: "ran", allow={"url": Hosts(*PATTERNS)})


def passes(url):
    return not isinstance(attempt(fetch, url), PermissionDeniedError)


@pytest.mark.parametrize(
    "url",
    [
        "https://example.com",
        "HTTP://Example.COM:80/a?b=c d#e",
        "https://example.com/?next=https://user@example.net\\",
        "https://a.b.example.org:443/",
        "http://localhost:8000/x",
        "http://[0:0::1]:9/",
        "https://B\u00fccher.example/",
        "https://xn--bcher-kva.example/",
        pydantic.HttpUrl("https://example.com"),
        httpx.URL("https://example.com/a"),
    ],
    ids=ascii,
)
def test_these_pass(url):
    assert passes(url)


@pytest.mark.parametrize(
    "url",
    [
        "https://www.example.com",
        "https://example.org",
        "https://badexample.org",
        "https://.example.org",
        "https://example.com.example.net",
        "https://example.com@example.net",
        "https://example.net\\@example.com",
        "https://example.net#.example.org",
        "https://example.net%2f.example.org",
        "https://example.net\uff0f.example.org",
        "https://example.com:8443",
        "https://example.com:80",
        "https://localhost:8000",
        "ftp://example.com",
        "example.com",
        "//example.com",
        "https:example.com",
        " https://example.com",
        "https://exam\tple.com",
        "https://example.com/\r\nHost: example.net",
        "https://example.com\n",
        "https://\uff45xample.com",
        "https://stra\u00dfe.example.org",
        "https://example.com/" + "a" * 70_000,
        b"https://example.com",
    ],
    ids=lambda url: ascii(url)[:50],
)
def test_these_do_not(url):
    assert not passes(url)


@pytest.mark.parametrize("host", ["127.1", "0x7f.0.0.1", "2130706433", "127.0.0.01"])
def test_an_address_has_one_spelling(host):
    tool = guard(lambda url: "ran", allow={"url": Hosts("127.0.0.1")})
    assert tool("http://127.0.0.1/") == "ran"
    assert isinstance(attempt(tool, f"http://{host}/"), PermissionDeniedError)


def by_urllib(url):
    parts = urllib.parse.urlsplit(url)
    return parts.scheme, parts.hostname.encode("idna").decode(), parts.port


def by_httpx(url):
    parts = httpx.URL(url)
    return parts.scheme, parts.raw_host.decode(), parts.port


def by_requests(url):
    return by_urllib(requests.Request("GET", url).prepare().url)


NOISE = [*"@\\/?#:;.% \t\n[]_-a0", "", "", "", "\u3002", "\uff20", "\u00e9", ":443", ":080", "%2e"]
noise = st.sampled_from(NOISE)
site = st.sampled_from(["example.com", "example.net", "a.example.org", "example.org", ""])


@settings(max_examples=2500)
@given(
    st.tuples(
        st.sampled_from(["https://", "http://", "https:/", ""]), site, noise, noise, site, noise
    )
)
def test_whatever_passes_is_an_allowed_site_to_every_parser_that_takes_it(parts):
    url = "".join(parts)
    readings = [attempt(parse, url) for parse in (by_urllib, by_httpx, by_requests)]
    for scheme, host, port in [
        each for each in readings if isinstance(each, tuple) and passes(url)
    ]:
        assert host == "example.com" or host.endswith(".example.org"), ascii(url)
        assert port in (None, {"http": 80, "https": 443}[scheme]), ascii(url)


@pytest.mark.parametrize(
    "pattern", ["*", "*example.com", "a.*.com", "example.com/docs", "*.0.0.1", "", 7]
)
def test_a_pattern_that_would_mislead_is_refused(pattern):
    with pytest.raises(ConfigurationError, match="pattern"):
        Hosts(pattern)
