"""The pytest plugin: three fixtures, which do nothing until a test asks for one."""

from collections.abc import Iterator

import pytest

from agentguard import testing


@pytest.fixture
def guard_state() -> Iterator[None]:
    """Fresh guard state for this test. `usefixtures = guard_state` gives it to every test."""
    with testing.isolated_state():
        yield


@pytest.fixture
def fake_clock(guard_state: None) -> Iterator["testing.FakeClock"]:
    """A FakeClock, with fresh guard state, so that no fake time outlives the test."""
    with testing.FakeClock() as clock:
        yield clock


@pytest.fixture
def captured_calls() -> Iterator["testing.CapturedCalls"]:
    """The guarded calls that this test makes."""
    with testing.capture_calls() as calls:
        yield calls
