import contextlib

import pytest

from agentguard import configure
from agentguard._support.ids import unique_id
from agentguard.stores.opening import default_store


@pytest.fixture
def use():
    """Makes a store the default, and closes it after the test.

    The timeout is long unless a test sets it, so that a slow machine is not taken for an outage.
    """
    with contextlib.ExitStack() as stack:

        def use(target, **options):
            if isinstance(target, str) and target != "memory://":
                target = with_options(target, **options)
            configure(store=target)
            store = default_store()
            if store.is_shared:
                stack.callback(store.close)
            return store

        yield use


def with_options(url, **options):
    options = ({} if "timeout=" in url else {"timeout": 20}) | options
    return url + "".join(
        f"{'&' if index or '?' in url else '?'}{name}={value}"
        for index, (name, value) in enumerate(options.items())
    )


def new_url(request, kind):
    if kind == "redis":
        return f"{request.getfixturevalue('redis_server').url}?prefix={unique_id()}"
    path = request.getfixturevalue("tmp_path") / "guard.db"
    return f"sqlite:///{path}" if kind == "sqlite" else "memory://"


@pytest.fixture(params=["sqlite", "redis"])
def url(request):
    """The URL of an empty shared store, of each kind."""
    return new_url(request, request.param)


@pytest.fixture
def shared(url, use):
    return use(url)


@pytest.fixture(params=["memory", "sqlite", "redis"])
def store(request, use):
    return use(new_url(request, request.param))
