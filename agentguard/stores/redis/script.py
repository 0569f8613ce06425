"""Puts the Lua files together as the one script that Redis runs."""

import functools
import re
from importlib import resources

from agentguard.algorithms import paced
from agentguard.algorithms.buckets import CLOCK_ERROR, SLACK, SLICES_IN_A_PERIOD, Buckets
from agentguard.algorithms.circuit import ON_TIME, Circuit
from agentguard.algorithms.claim import KEEP_UNKNOWN, Claim
from agentguard.algorithms.document import Document
from agentguard.algorithms.grants import Grants
from agentguard.algorithms.ledger import Ledger
from agentguard.algorithms.machine import DAY, FOREVER
from agentguard.algorithms.slots import Slots
from agentguard.stores.history import EXACT
from agentguard.stores.redis.ledger_wire import LIMB
from agentguard.stores.transport import BATCH_BYTES, FORMAT, RECALL_LIMIT

MACHINES = (Buckets, Circuit, Ledger, Slots, Claim, Grants, Document, paced.Paced)

_CONSTANTS = {
    **{name: value for name, value in vars(paced).items() if name.isupper()},
    "BATCH_BYTES": BATCH_BYTES,
    "CLOCK_ERROR": CLOCK_ERROR,
    "DAY": DAY,
    "IS_EXACT": " or ".join(f'kind == "{machine.kind}"' for machine in EXACT),
    "FOREVER": FOREVER,
    "FORMAT": FORMAT,
    "KEEP_UNKNOWN": KEEP_UNKNOWN,
    "LIMB": LIMB,
    "NEVER": 2**53 // 1000,  # Later than this, a time in milliseconds is no longer exact.
    "NULL": "cjson.null",
    "ON_TIME": ON_TIME,
    "RECALL_LIMIT": RECALL_LIMIT,
    "SLACK": SLACK,
    "SLICES_IN_A_PERIOD": SLICES_IN_A_PERIOD,
}


@functools.cache
def source() -> str:
    # Each in a branch, so that a batch pays only for the machines that it uses.
    files = {machine.kind: machine.__name__.lower() for machine in MACHINES} | {"slices": "slices"}
    branches = "".join(
        f'if kind == "{kind}" then\n{_read(name)}end\n' for kind, name in files.items()
    )
    text = f"local function machine_of(kind)\n{branches}end\n{_read('batch')}"
    # Written out, because Redis would set up a variable anew in every run.
    return re.sub(rf"\b(?:{'|'.join(_CONSTANTS)})\b", lambda name: str(_CONSTANTS[name[0]]), text)


def _read(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.lua").read_text("utf-8")
