import subprocess
import sys

USERS_TESTS = """
import sys
import pytest
from agentguard import Budget, guard

tool = guard(lambda: 1, name="once", idempotent=True, budget=Budget(max_tool_calls=1, period=60))

def test_the_plugin_has_loaded_nothing():
    loaded = [name for name in sys.modules if name.startswith("agentguard.testing.")]
    assert loaded == ["agentguard.testing.plugin"]

@pytest.mark.parametrize("again", range(2))
def test_state_is_fresh(guard_state, captured_calls, again):
    tool()
    assert captured_calls.names == ["once"]

def test_time_is_fake(fake_clock):
    tool()
    fake_clock.advance(60)
    tool()
"""


def test_a_users_tests_get_the_fixtures_with_no_set_up(tmp_path):
    (tmp_path / "test_theirs.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout
