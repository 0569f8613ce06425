import runpy
from pathlib import Path

import pytest

from tests.support.llm_server import LLMServer, Reply

EXAMPLE = Path(__file__).parents[2] / "examples" / "agent_loop.py"
TICKET = '{"summary": "Late", "order_id": "A-10002"}'


@pytest.fixture
def example(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        monkeypatch.setattr("sys.argv", ["agent_loop.py", *arguments])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_example_runs_offline(example):
    printed = example()
    for part in ("cut off", "Did you mean", "LookupError", "use null", "order_id=None"):
        assert part in printed


@pytest.mark.parametrize(
    ("flags", "replies"),
    [
        ([], [Reply(calls=[("find_order", {"order_id": "A-10002"})]), TICKET]),
        (["--text"], ["Action: find_order\nAction Input: A-10002", f"Final Answer: {TICKET}"]),
    ],
)
def test_the_example_runs_against_a_compatible_server(example, flags, replies):
    with LLMServer(*replies) as server:
        printed = example("--url", f"{server.url}/v1", *flags)
    assert "shipped on Monday" in printed
    assert "order_id='A-10002'" in printed
