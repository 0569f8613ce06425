"""The commands for an incident: stopping a tool, and going on after a loss of data."""

from typing import Annotated

import typer

from agentguard.algorithms.circuit import Circuit
from agentguard.cli.store import _ANY_CIRCUIT, Url, _confirm, _opened
from agentguard.cli.terminal import AsJson, CommandError
from agentguard.core.session import key_part


def open_breaker(
    key: Annotated[str, typer.Argument(help="Its name=, or its key as `store list` shows it.")],
    url: Url = "",
    as_json: AsJson = False,
) -> None:
    """Hold a breaker open in every worker, until `store reset`."""
    store, kind = _opened(url), f"{Circuit.kind}:"
    if not key or (key.startswith(kind) and key.count(":") < 2):
        raise CommandError("give a breaker's name, or a key such as 'circuit:/search:'")
    if not key.startswith(kind):
        key = f"{kind}{key_part(key)}:"
    was_known = key in store.keys(key)
    store.cell(Circuit, key, _ANY_CIRCUIT).apply(Circuit.hold)
    # A breaker that has never failed has no state, so a misspelt name cannot be told from it.
    caution = "" if was_known else " It had no state before, so check the spelling."
    _confirm(as_json, {"key": key, "action": "open"}, f"Opened {key} until it is reset.{caution}")


def accept_loss(url: Url = "", as_json: AsJson = False) -> None:
    """Let workers go on with a store that was emptied, rolled back or replaced."""
    _opened(url).accept_loss()
    _confirm(as_json, {"action": "accept-loss"}, "Workers will go on with what the store holds.")
