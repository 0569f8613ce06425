import asyncio
import runpy
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "frameworks"


@pytest.mark.parametrize("name", ["anthropic", "langchain", "mcp", "openai_agents", "pydantic_ai"])
def test_the_example_recovers_corrects_and_pays_once_after_approval(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    with asyncio.Runner():  # Closes the loop that `run_sync` leaves open.
        runpy.run_path(str(FOLDER / f"with_{name}.py"))
    del sys.modules["shop"]
    output = capsys.readouterr().out
    assert "A-1 cost $250" in output and "'refund' did not run" in output
    assert output.count("Paying $250") == 1
    assert output.index("Approving") < output.index("Paying $250")
