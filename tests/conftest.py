import os

import pytest
from hypothesis import HealthCheck, settings

from agentguard import configure
from tests.support import optional, redis
from tests.support.http import Service
from tests.support.kinds import KINDS, SINGLE_VALUE_KINDS

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"
os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1,localhost"
os.environ.pop("AGENTGUARD_STORE", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolated(guard_state):
    """Every test gets fresh state from the package's own pytest plugin."""


@pytest.fixture
def clock(fake_clock):
    return fake_clock


@pytest.fixture
def events():
    """Every event of the test."""
    seen = []
    configure(on_event=seen.append)
    yield seen
    configure(on_event=None)


@pytest.fixture(params=KINDS, ids=str)
def kind(request):
    """Runs the test for a function, a coroutine, a generator and an async generator."""
    return request.param


@pytest.fixture(params=SINGLE_VALUE_KINDS, ids=str)
def single(request):
    """Runs the test for a function and a coroutine."""
    return request.param


@pytest.fixture
def service():
    with Service() as running:
        yield running


@pytest.fixture(scope="session")
def _redis_is_installed():
    if not redis.is_installed():
        optional.lacking("redis-server is not installed; on Debian, apt-get install redis-server")


@pytest.fixture(scope="session")
def redis_server(_redis_is_installed, tmp_path_factory):
    """One server for all the tests that do it no harm."""
    with redis.RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def own_redis(_redis_is_installed, tmp_path):
    """A server with the durable settings, to pause and to kill."""
    with redis.RedisServer(tmp_path, *redis.DURABLE) as server:
        yield server
