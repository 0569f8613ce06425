import asyncio

import pytest

from agentguard import arun_agent, run_agent


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
def call(is_async):
    """`box.call`, and in a second test `box.acall`."""
    if is_async:
        return lambda box, *args, **kwargs: asyncio.run(box.acall(*args, **kwargs))
    return lambda box, *args, **kwargs: box.call(*args, **kwargs)


@pytest.fixture
def call_all(is_async):
    if is_async:
        return lambda box, *args, **kwargs: asyncio.run(box.acall_all(*args, **kwargs))
    return lambda box, *args, **kwargs: box.call_all(*args, **kwargs)


@pytest.fixture
def run(is_async):
    if is_async:
        return lambda *args, **kwargs: asyncio.run(arun_agent(*args, **kwargs))
    return run_agent
