"""The commands that inspect and repair a shared store."""

import dataclasses
import enum
import json
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from agentguard.algorithms import claim
from agentguard.algorithms.circuit import CLOSED, Circuit, CircuitRules
from agentguard.algorithms.claim import Claim, Ending
from agentguard.algorithms.ledger import RESOURCES, Allowance, Ledger
from agentguard.algorithms.machine import DAY
from agentguard.cli.formats import counted, money, to_second
from agentguard.cli.terminal import AsJson, CommandError, say, write_json, write_table
from agentguard.core import settings
from agentguard.core.usage import Amounts, Remaining, Usage, to_dollars, to_picos
from agentguard.observability.trace import moment
from agentguard.stores.opening import ENVIRONMENT_VARIABLE, MEMORY, open_store
from agentguard.stores.shared import SharedStore
from agentguard.stores.urls import address_of

Url = Annotated[
    str,
    typer.Option(
        "--store",
        envvar=ENVIRONMENT_VARIABLE,
        metavar="URL",
        help="The store, as given to configure(), or the path of its SQLite file.",
        show_default=False,
    ),
]
Key = Annotated[str, typer.Argument(help="As `store list` shows it.")]
Dollars = Annotated[float, typer.Argument(help="In US dollars.")]

# A store keeps states and not their settings, and a reset does not depend on them.
_ANY_CIRCUIT = CircuitRules(1, DAY, 1, None, 1, 1)
_LAST_DATE = 2.5e11


class Kind(enum.StrEnum):
    BREAKER = "breaker"
    BUDGET = "budget"
    UNKNOWN = "unknown"


def list_states(
    url: Url = "",
    kind: Annotated[Kind | None, typer.Option(help="Only states of this kind.")] = None,
    match: Annotated[str, typer.Option(metavar="TEXT", help="Only keys that contain this.")] = "",
    as_json: AsJson = False,
) -> None:
    """List breakers, what budgets have spent, and calls whose outcome is unknown."""
    store = _opened(url)
    states = [
        {"kind": wanted.value, "key": key, **state}
        for wanted, (machine, read) in _READERS.items()
        if kind in (None, wanted)
        for key in sorted(store.keys(f"{machine.kind}:"))
        if match in key and (state := read(store, key))
    ]
    if as_json:
        write_json(states)
    elif states:
        write_table(("kind", "key", "state"), [(s["kind"], s["key"], _told(s)) for s in states])
    else:
        say("The store holds no such state.")


def reset(key: Key, url: Url = "", as_json: AsJson = False) -> None:
    """Close a breaker, or set a budget's spend back to nothing."""
    store = _opened(url)
    if key.startswith(f"{Claim.kind}:"):
        raise CommandError(
            "a reset could repeat a side effect; use `store resolve` if the call took effect, "
            "and `store release` if it did not"
        )
    machine = next((m for m in (Circuit, Ledger) if key.startswith(f"{m.kind}:")), None)
    if machine is None or key not in store.keys(key):
        raise CommandError(f"no breaker or budget has the key '{key}'; `store list` shows them")
    was = (_breaker if machine is Circuit else _budget)(store, key)
    rules = _ANY_CIRCUIT if machine is Circuit else Allowance()
    store.cell(machine, key, rules).apply(machine.reset)
    _confirm(as_json, {"key": key, "action": "reset", "was": was}, f"Reset {key} ({_told(was)}).")


def credit(key: Key, dollars: Dollars, url: Url = "", as_json: AsJson = False) -> None:
    """Raise what a budget has left, until its period ends."""
    _amend(_opened(url), key, "credit", (0, to_picos("the credit", dollars)), as_json)


def charge(key: Key, dollars: Dollars, url: Url = "", as_json: AsJson = False) -> None:
    """Add spend that was made elsewhere to a budget."""
    _amend(_opened(url), key, "charge", (to_picos("the charge", dollars), 0), as_json)


def resolve(
    key: Key,
    result: Annotated[str, typer.Option(metavar="JSON", help="What duplicates get.")] = "null",
    ttl: Annotated[float, typer.Option(metavar="SECONDS", help="How long they do.")] = 30 * DAY,
    url: Url = "",
    as_json: AsJson = False,
) -> None:
    """Settle an unknown outcome as done, so that duplicates get a result and do not run."""
    try:
        value = json.loads(result)
    except ValueError:
        raise CommandError("""--result takes JSON, such as '{"id": 7}' or '"sent"'""") from None
    store = _opened(url)
    ending = Ending(None, claim.DONE, store.pack(None, value))
    _settle(store, key, ending, settings.seconds("--ttl", ttl))
    _confirm(as_json, {"key": key, "action": "resolve"}, f"Settled {key} as done.")


def release(key: Key, url: Url = "", as_json: AsJson = False) -> None:
    """Settle an unknown outcome as not done, so that the next call with its key runs."""
    store = _opened(url)
    _settle(store, key, Ending(None, claim.FREE), DAY)
    _confirm(as_json, {"key": key, "action": "release"}, f"Released {key}; its next call will run.")


def _opened(url: str) -> SharedStore:
    url = url.strip()
    if url.lower() in ("", MEMORY, "memory"):
        raise CommandError(f"name a SQLite or Redis store, with --store or {ENVIRONMENT_VARIABLE}")
    if "://" not in url:
        url = f"sqlite:///{url}"
    address = address_of(url)
    if address.kind == "sqlite":  # Opening it would make one.
        path = Path(address.place)
        if not (path.is_file() and path.stat().st_size):
            raise CommandError(f"there is no store at '{path}'")
    return cast(SharedStore, open_store(url))


def _amend(
    store: SharedStore, key: str, action: str, amounts: tuple[int, int], as_json: bool
) -> None:
    is_budget = key.startswith(f"{Ledger.kind}:")
    if not (is_budget and store.cell(Ledger, key, Allowance()).apply(Ledger.amend, amounts)):
        raise CommandError(
            f"no budget with the key '{key}' has been used in this period; `store list` shows "
            f"those that have, and budget.of(...).{action}() reaches any"
        )
    now = _budget(store, key)
    sentence = f"Added a {action} of {money(to_dollars(sum(amounts)))} to {key} ({_told(now)})."
    _confirm(as_json, {"key": key, "action": action, "now": now}, sentence)


def _settle(store: SharedStore, key: str, ending: Ending, ttl: float) -> None:
    is_claim = key.startswith(f"{Claim.kind}:")
    if not (is_claim and store.cell(Claim, key, ttl).apply(Claim.end, ending)):
        raise CommandError(f"'{key}' is no unknown outcome; `store list` shows those that are")


def _confirm(as_json: bool, data: dict[str, Any], sentence: str) -> None:
    if as_json:
        write_json(data)
    else:
        say(sentence)


def _breaker(store: SharedStore, key: str) -> dict[str, Any]:
    circuit, _ = store.peek(Circuit, key)
    opened = (
        None if circuit.phase == CLOSED or circuit.is_held else moment(int(circuit.opened_at * 1e6))
    )
    return {"state": circuit.phase, "failures": circuit.failures, "opened": opened}


def _budget(store: SharedStore, key: str) -> dict[str, Any]:
    ledger, now = store.peek(Ledger, key)
    ends = moment(int(ledger.ends * 1e6)) if now < ledger.ends < _LAST_DATE else None
    if now >= ledger.ends:
        ledger = Ledger()
    used, net = ledger.read(now, Allowance()), ledger.net(now, Allowance())
    return {
        "used": dataclasses.asdict(Usage.of(used)),
        "reserved": to_dollars(ledger.reserved(now, RESOURCES.index("cost"))),
        "credit": to_dollars(ledger.credit),
        "limits": _left(ledger, Amounts()),
        "remaining": _left(ledger, net),
        "ends": ends,
    }


def _left(ledger: Ledger, used: Amounts) -> dict[str, Any]:
    left = dataclasses.asdict(Remaining.of(ledger.bounds, used))
    return {name: amount for name, amount in left.items() if amount is not None}


def _unknown(store: SharedStore, key: str) -> dict[str, Any]:
    status, holder, result = store.cell(Claim, key, DAY).apply(Claim.read)
    call_id = holder.partition(".")[0]
    if status == claim.DONE and result is None:
        return {"state": "ran, but its result was not kept", "call_id": call_id}
    return {"state": "may have acted", "call_id": call_id} if status == claim.UNKNOWN else {}


_READERS: dict[Kind, tuple[Any, Any]] = {
    Kind.BREAKER: (Circuit, _breaker),
    Kind.BUDGET: (Ledger, _budget),
    Kind.UNKNOWN: (Claim, _unknown),
}


def _told(state: dict[str, Any]) -> str:
    if "used" in state:
        used = dict(state["used"])
        parts = [money(used.pop("cost"))]
        parts += [
            counted(count, name[:-1].replace("_", " ")) for name, count in used.items() if count
        ]
        parts += [f"{money(state[name])} {name}" for name in ("reserved", "credit") if state[name]]
        for name, limit in state["limits"].items():
            left = state["remaining"][name]
            if name == "cost":
                parts.append(f"{money(left)} left of {money(limit)}")
            else:
                parts.append(f"{left} left of {counted(limit, name[:-1].replace('_', ' '))}")
    else:
        parts = [state["state"]]
    if state.get("failures"):
        parts.append(f"{counted(state['failures'], 'failure')} in a row")
    parts += [
        f"{name} {to_second(state[name])} UTC" for name in ("opened", "ends") if state.get(name)
    ]
    if "call_id" in state:
        parts.append(f"call {state['call_id']}")
    return ", ".join(parts)
