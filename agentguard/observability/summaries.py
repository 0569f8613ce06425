"""Sums up a trace by tool and by session, for the terminal and the report alike."""

import collections
import json
import math
from dataclasses import dataclass, field
from typing import Any

from agentguard.core.usage import to_dollars
from agentguard.observability.endings import BY_FALLBACK, OUTCOMES, REUSED, SUCCEEDED
from agentguard.observability.trace import Trace, moment

_ALL_TIME = 1 << 62
_SUSPECT_BY_TOOL = "AND name = 'response_suspect' GROUP BY tool"
SESSION_ORDERS = {
    "recent": "ended",
    "cost": "spent",
    "calls": "number",
    "problems": "failed + refused",
}


@dataclass
class Ending:
    """The calls of one tool that ended in one way."""

    calls: int = 0
    last_row: int = 0


@dataclass
class ToolSummary:
    name: str
    retries: int = 0
    suspect: int = 0
    """Calls whose result the verifier let through as unusual."""
    picos: float = 0.0
    endings: collections.defaultdict[tuple[str, str], Ending] = field(
        default_factory=lambda: collections.defaultdict(Ending)
    )
    """By outcome and code."""
    durations: list[int] = field(default_factory=list)
    """Sorted. Only of calls in which the tool ran: refusals and cache hits would flatter it."""
    picos_by_step: collections.defaultdict[int, float] = field(
        default_factory=lambda: collections.defaultdict(float)
    )

    def count(self, outcome: str | None = None, code: str | None = None) -> int:
        return sum(
            ending.calls
            for key, ending in self.endings.items()
            if outcome in (None, key[0]) and code in (None, key[1])
        )

    def percentile(self, share: float) -> float | None:
        """Return the duration in seconds, by nearest rank."""
        if not self.durations:
            return None
        return self.durations[math.ceil(share * len(self.durations)) - 1] / 1e6

    def to_dict(self) -> dict[str, Any]:
        def by_code(wanted: str) -> dict[str, int]:
            found = sorted(self.endings.items(), key=lambda item: -item[1].calls)
            return {code: ending.calls for (outcome, code), ending in found if outcome == wanted}

        return {
            "tool": self.name,
            "calls": self.count(),
            **{outcome: self.count(outcome) for outcome in OUTCOMES},
            "fallbacks": self.count(SUCCEEDED, BY_FALLBACK),
            "reused": self.count(SUCCEEDED, REUSED),
            "retries": self.retries,
            "suspect": self.suspect,
            "p50": self.percentile(0.5),
            "p95": self.percentile(0.95),
            "max": self.percentile(1),
            "cost": to_dollars(round(self.picos)),
            "errors": by_code("failed"),
            "refusals": by_code("refused"),
        }


def summarise_tools(trace: Trace, step: int = _ALL_TIME) -> list[ToolSummary]:
    """Return each tool's figures, dearest first, with its spend in steps of `step` microseconds."""
    tools: dict[str, ToolSummary] = {}
    groups = trace.select(
        f"time / {int(step)}, tool, outcome, code, count(*), total(max(attempts - 1, 0)),"
        " total(cost), max(rowid), group_concat(CASE WHEN attempts THEN duration END)",
        rest="GROUP BY 1, 2, 3, 4",
    )
    for index, name, outcome, code, calls, retries, picos, last_row, durations in groups:
        tool = tools.get(name) or tools.setdefault(name, ToolSummary(name))
        ending = tool.endings[outcome, code]
        ending.calls += calls
        ending.last_row = max(ending.last_row, last_row)
        tool.retries += int(retries)
        tool.picos += picos
        tool.picos_by_step[index] += picos
        if durations:
            tool.durations += json.loads(f"[{durations}]")
    suspects = dict(trace.select("tool, count(DISTINCT call_id)", "events", _SUSPECT_BY_TOOL))
    for tool in tools.values():
        tool.durations.sort()
        tool.suspect = suspects.get(tool.name, 0)
    return sorted(tools.values(), key=lambda tool: (-tool.picos, -tool.count(), tool.name))


def summarise_sessions(trace: Trace, orders: list[str], limit: int | None) -> list[dict[str, Any]]:
    """Return the sessions that are among the first by any of these `SESSION_ORDERS`."""
    rankings = [f"ORDER BY {SESSION_ORDERS[order]} DESC, ended DESC" for order in orders]
    firsts = " UNION ".join(
        f"SELECT * FROM (SELECT * FROM sessions {ranking} LIMIT {int(limit or -1)})"
        for ranking in rankings
    )
    rows = trace.select(
        "session, tenant, min(time), max(time + duration) AS ended, count(*) AS number,"
        " sum(outcome = 'failed') AS failed, sum(outcome = 'refused') AS refused,"
        " total(cost) AS spent",
        rest="AND session != '' GROUP BY session, tenant",
        within=f"WITH sessions AS ({{}}) SELECT * FROM ({firsts}) {rankings[0]}",
    )
    return [
        {
            "session": session,
            "tenant": tenant or None,
            "started": moment(started),
            "duration": (ended - started) / 1e6,
            "calls": calls,
            "failed": failed,
            "refused": refused,
            "cost": to_dollars(round(picos)),
        }
        for session, tenant, started, ended, calls, failed, refused, picos in rows
    ]


def timeline(calls: list[dict[str, Any]], events: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the calls in the order they began, each with its `events` and its `depth`."""
    by_id: dict[str, Any] = {call["call_id"]: call | {"events": []} for call in calls}
    for event in events:
        if call := by_id.get(event["call_id"]):
            call["events"].append({name: event[name] for name in ("time", "name", "data")})
    for call in by_id.values():
        depth, outer = 0, call
        while depth < len(by_id) and (parent := by_id.get(outer["parent_id"])):
            depth, outer = depth + 1, parent
        call["depth"] = depth
    return sorted(by_id.values(), key=lambda call: (call["time"], call["depth"]))
