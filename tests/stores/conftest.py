import contextlib
import tempfile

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


_SERVERS = pytest.StashKey()


def _for_the_whole_run(request, start):
    """Like a session's fixture, but also found by tests in other folders that import `store`."""
    servers = request.config.stash.setdefault(_SERVERS, {})
    if start not in servers:
        stack = contextlib.ExitStack()
        request.config.add_cleanup(stack.close)
        servers[start] = start(stack)
    return servers[start]


def _postgres(stack):
    port = stack.enter_context(databases.postgres())
    return f"postgresql://postgres@{databases.HOST}:{port}/postgres"


def _cluster(stack):
    return stack.enter_context(redis.cluster(stack.enter_context(tempfile.TemporaryDirectory())))


@pytest.fixture
def postgres_url(request):
    return _for_the_whole_run(request, _postgres)


@pytest.fixture
def cluster(request, _redis_is_installed):
    return _for_the_whole_run(request, _cluster)


def new_url(request, kind):
    if kind == "postgres":
        return f"{_for_the_whole_run(request, _postgres)}?prefix={unique_id()}"
    if kind == "cluster":
        request.getfixturevalue("_redis_is_installed")
        return f"{_for_the_whole_run(request, _cluster)[0].url}?prefix={unique_id()}"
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
