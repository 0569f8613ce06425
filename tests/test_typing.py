import subprocess
import sys
from pathlib import Path


def test_mypy_sees_a_guarded_functions_own_signature():
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "tests/typing_cases.py"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
