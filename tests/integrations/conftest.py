import pytest

from tests.integrations.drivers import DRIVERS, frameworks
from tests.support.llm_server import LLMServer


@pytest.fixture(params=frameworks(*DRIVERS), ids=str)
def framework(request):
    with request.param.closing:
        yield request.param


@pytest.fixture
def llm():
    with LLMServer() as server:
        yield server
