"""The README, the docs and the examples run as they are written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import agentguard

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(script, folder):
    done = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text()], ids=name_of)
def test_a_pages_python_blocks_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(PYTHON_BLOCK.findall(page.read_text())))
    run(script, tmp_path)


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+://)([^)#\s]+)", PYTHON_BLOCK.sub("", page.read_text())):
            assert (page.parent / link).exists(), f"{name_of(page)}: {link}"


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in agentguard.__all__ if not re.search(rf"\b{name}\b", manual)] == []


def test_the_quickstart_shows_each_layer_stopping_a_call(tmp_path):
    assert re.findall(r"stopped: +(\w+)", run(ROOT / "examples/quickstart.py", tmp_path)) == [
        "ValidationError",
        "AnomalousResponseError",
        "ToolTimeoutError",
        "RateLimitError",
        "BudgetExceededError",
        "CircuitOpenError",
    ]


def test_the_support_agent_pays_each_refund_once(tmp_path):
    output = run(ROOT / "examples/support_agent.py", tmp_path)
    codes = ["loop_detected", "approval_required", "timeout", "outcome_unknown"]
    assert re.findall(r"^  \[(\w+)\]", output, re.MULTILINE) == codes
    assert "Payments made: ['A-1', 'A-2', 'A-3']" in output
