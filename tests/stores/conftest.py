import contextlib

import pytest

from agentguard import configure
from agentguard._support.ids import unique_id
from agentguard.stores.opening import default_store
from tests.support import databases, redis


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


@pytest.fixture(scope="session")
def postgres_url():
    with databases.postgres() as port:
        yield f"postgresql://postgres@{databases.HOST}:{port}/postgres"


@pytest.fixture(scope="session")
def cluster(_redis_is_installed, tmp_path_factory):
    with redis.cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


def new_url(request, kind):
    if kind == "postgres":
        return f"{request.getfixturevalue('postgres_url')}?prefix={unique_id()}"
    if kind == "cluster":
        return f"{request.getfixturevalue('cluster')[0].url}?prefix={unique_id()}"
    if kind == "redis":
        return f"{request.getfixturevalue('redis_server').url}?prefix={unique_id()}"
    path = request.getfixturevalue("tmp_path") / "guard.db"
    return f"sqlite:///{path}" if kind == "sqlite" else "memory://"


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def url(request):
    """The URL of an empty shared store, of each kind."""
    return new_url(request, request.param)


@pytest.fixture
def shared(url, use):
    return use(url)


@pytest.fixture(params=["memory", "sqlite", "redis", "cluster", "postgres"])
def store(request, use):
    return use(new_url(request, request.param))
