"""What a shared store needs from a database: to run a batch of operations, at most once."""

import copy
import dataclasses
import json
from collections.abc import Sequence
from typing import Any, Final

from agentguard._support.redaction import REDACTED, printable
from agentguard.algorithms.buckets import BUCKETS, Buckets
from agentguard.algorithms.ledger import RESOURCES, Ledger
from agentguard.algorithms.machine import DAY, Machine
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Step

_NEW_IN_LEDGER = ("credit", "held", "bounds")

FORMAT: Final = 1
"""The version of what is stored. Raise it with any change that an older reader would misread."""

RECALL_LIMIT: Final = DAY
"""For how many seconds a transport can tell whether a batch ran."""

BATCH_BYTES: Final = 2**20
"""A batch ends with the request that takes it past this size, in either direction."""

_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def peek(state: Machine, now: float, rules: Any, _: None = None) -> Machine:
    """The operation, of every machine, that returns a copy of its state."""
    return copy.deepcopy(state)


def text_of(state: Any) -> str:
    fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
    # The first release refuses a field that it does not know, but keeps the end of these lists.
    if type(state) is Ledger:
        fields["alerted"] = [*state.alerted, {name: fields.pop(name) for name in _NEW_IN_LEDGER}]
    elif type(state) is Buckets:
        used, updated = fields.pop("used"), fields.pop("updated")
        fields = {"used": [*used, fields], "updated": updated}
    return _to_json(fields)


def state_from(machine: type[Machine], text: str) -> Machine:
    """Raises `TypeError` or `ValueError` for text that is no state of this machine."""
    fields = dict(json.loads(text)) if text else {}
    if machine is Buckets and (used := fields.get("used")):
        fields |= used.pop() if len(used) > BUCKETS else {"used": [*used, 0.0][:BUCKETS]}
    elif machine is Ledger and len(fields.get("alerted", ())) > len(RESOURCES):
        fields |= fields["alerted"].pop()
    return machine(**fields)


class Transport:
    """One connection to a database. Only `keys` is called by several threads at once.

    A `ConfigurationError` says that the database is not ours to use. Any other error is an outage.

    Attributes:
        label: Names the database in messages, without any password.
        password: What a message must not show.
        timeout: Seconds after which a wait for the database fails.
        is_connected: Whether `connect` has nothing to do.
    """

    label: str
    timeout: float
    password: str | None = None
    is_connected = False

    def can_run(self, machine: type[Machine]) -> bool:
        """Whether the machine's operations can run inside the database's own atomic step."""
        return True

    def prepare(self, steps: Sequence[Step], mode: str) -> Any:
        """Return the request for these steps, in the form that `send` takes. It does no I/O."""
        raise NotImplementedError

    def connect(self) -> None:
        raise NotImplementedError

    def send(self, number: int, requests: Sequence[Any]) -> list[Any]:
        """Run the requests in order, atomically. Return each one's receipt, or its own error.

        It may stop early, at `BATCH_BYTES`. The requests that get no receipt have not run.
        """
        raise NotImplementedError

    def start(self, number: int, request: Any) -> bool:
        """Like `send`, but leave the receipt to `recall`. Return False if that would block."""
        return False

    def has_reply(self) -> bool:
        """Say whether `recall` of the batch that was started would return without blocking."""
        raise NotImplementedError

    def recall(self, number: int, requests: Sequence[Any]) -> list[Any] | None:
        """Return the last batch's receipts, or None if it changed nothing and now never will."""
        raise NotImplementedError

    def keys(self, prefix: str) -> list[str]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def start_afresh(self) -> None:
        """Let go of what belongs to the parent, in a forked child."""
        raise NotImplementedError

    def explain(self, error: Exception) -> str:
        """Return why the database did not answer, fit for a message."""
        text = str(error).replace(str(self.password), REDACTED) if self.password else str(error)
        return printable(" ".join(text.split()).rstrip(".") or type(error).__name__)

    def too_new(self, version: int) -> ConfigurationError:
        return ConfigurationError(
            f"the store at {self.label} is in format {version}, and this agentguard reads only "
            f"format {FORMAT}; upgrade agentguard, or use another store"
        )

    def unreadable(self, key: str) -> ConfigurationError:
        return ConfigurationError(
            f"the store at {self.label} holds something other than agentguard's state under "
            f"'{printable(key)}'; remove it, or use another store"
        )
