"""The `agentguard` command."""

import importlib.util
import sys
from collections.abc import Sequence

from agentguard import __version__

_NEEDED = ("typer", "rich", "jinja2")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, and exit with its status."""
    if list(sys.argv[1:] if arguments is None else arguments) == ["--version"]:
        sys.stdout.write(f"agentguard {__version__}\n")
        sys.exit(0)
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"agentguard: the command needs more packages: pip install {' '.join(missing)}")
    from agentguard.cli.app import run

    run(arguments)
