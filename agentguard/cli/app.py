"""Puts the commands together, and turns their errors into one line."""

import sys
from collections.abc import Sequence

import typer

from agentguard._support.redaction import printable, redact_secrets
from agentguard.cli import operations, store, traces
from agentguard.cli.terminal import CommandError
from agentguard.errors import ConfigurationError, StoreUnavailableError
from agentguard.observability.trace_format import TraceError

app = typer.Typer(
    help="See what the guards did, and repair what they hold in a shared store.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (traces.sessions, traces.show, traces.stats, traces.export, traces.report):
    app.command()(command)

_store = typer.Typer(
    help="Inspect or reset breakers, budgets and unknown outcomes.", no_args_is_help=True
)
_store.command("list")(store.list_states)
for action in (
    store.reset,
    store.credit,
    store.charge,
    store.resolve,
    store.release,
    operations.accept_loss,
):
    _store.command()(action)
_store.command("open")(operations.open_breaker)
app.add_typer(_store, name="store")


def run(arguments: Sequence[str] | None) -> None:
    try:
        app(arguments, prog_name="agentguard")
    except (CommandError, TraceError, ConfigurationError, StoreUnavailableError, OSError) as error:
        sys.stderr.write(f"agentguard: {printable(redact_secrets(str(error)), 1000)}\n")
        sys.exit(1)
