import pytest

from agentguard import configure
from agentguard.observability.trace import open_trace


class Recording:
    def __init__(self, path):
        self.path = path

    def calls(self):
        """Stop recording, and return the calls in the file."""
        configure(record=None)
        with open_trace(self.path) as trace:
            self.dropped, self.pruned = trace.dropped, trace.pruned
            self.events = list(trace.events())
            return list(trace.calls())


@pytest.fixture
def recording(tmp_path):
    return Recording(tmp_path / "traces.db")
