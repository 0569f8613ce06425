"""Builds the report: one page of a bounded size, with no script and nothing to fetch."""

import collections
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jinja2

from agentguard._support.redaction import printable
from agentguard.cli import formats
from agentguard.core.usage import PICOS_PER_DOLLAR
from agentguard.observability.endings import BY_FALLBACK, SUCCEEDED
from agentguard.observability.summaries import (
    ToolSummary,
    summarise_sessions,
    summarise_tools,
    timeline,
)
from agentguard.observability.trace import Trace, moment

MAX_TOOLS = 60
MAX_ROWS = 30
SESSIONS_OF_EACH_SORT = 8
CALLS_OF_A_SESSION = 40
EVENTS_OF_A_CALL = 3
_MAX_TEXT = 140
_MAX_BARS = 60
_COLOURS = 5
_STEPS = (1, 2, 5, 10, 30, *(60 * n for n in (1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440)))
_IN_LIST = "IN (SELECT value FROM json_each(?))"

_REASONS = {
    "validation_failed": "Bad arguments",
    "circuit_open": "Circuit open",
    "budget_exceeded": "Over budget",
    "rate_limited": "Rate limit",
    "concurrency_limited": "Too many at once",
    "loop_detected": "Going in circles",
    "approval_required": "Awaiting approval",
    "approval_denied": "Approval denied",
    "permission_denied": "Permission denied",
    "outcome_unknown": "Earlier outcome unknown",
    "unknown_tool": "No such tool",
    "store_unavailable": "Store unavailable",
    "timeout": "Out of time before it ran",
}
_INTERVENTIONS = {
    "duplicate_answered": "Duplicate not run again",
    "would_refuse": "Would be refused (observe mode)",
    "run_gave_up": "Agent run stopped at its bound",
    "budget_alert": "Budget alert",
    "outcome_unknown": "Left with an unknown outcome",
}
_CIRCUIT_CHANGES = {
    "circuit_opened": "opened",
    "circuit_half_opened": "probing",
    "circuit_closed": "closed",
}


def render(trace: Trace, filters: dict[str, str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for name in ("money", "span", "percent", "counted", "to_second", "ending"):
        environment.filters[name] = getattr(formats, name)
    with ThreadPoolExecutor(1) as pool:  # Each half is a long query, and SQLite frees the GIL.
        sessions = pool.submit(_sessions, trace)
        contents = _contents(trace) | {"sessions": sessions.result()}
    return environment.get_template("report.html").render(
        name=trace.path.name,
        filters=filters,
        notes=formats.losses(trace.dropped, trace.pruned),
        **contents,
    )


def _as_text(value: Any) -> Any:
    if type(value) is str:  # What a macro returns is markup, and a subclass.
        return printable(printable(value, _MAX_TEXT), _MAX_TEXT)  # Escaping makes it longer.
    return f"{value:,}" if type(value) is int else value


def _contents(trace: Trace) -> dict[str, Any]:
    first, last = trace.select("min(time), max(time)").fetchone()
    if first is None:
        return {"calls": 0}
    seconds = (last - first) / 1e6
    days = math.ceil(seconds / 86_400 / (_MAX_BARS - 1))
    step = next((step for step in _STEPS if seconds / step < _MAX_BARS - 1), days * 86_400) * 10**6
    summaries = summarise_tools(trace, step)
    tools = [summary.to_dict() for summary in summaries]
    for tool in tools:
        tool["broken"] = tool["failed"] + tool["fallbacks"]
        # Once its circuit opens, a broken tool has few failures left to show.
        tool["unwell"] = tool["broken"] + tool["refusals"].get("circuit_open", 0)
    by_failures = sorted(tools, key=lambda tool: -tool["unwell"])
    shown = {tool["tool"] for tool in tools[: MAX_TOOLS // 2] + by_failures[: MAX_TOOLS // 2]}
    stopped = _endings(trace, summaries, {"refused"})
    reasons: collections.Counter[str] = collections.Counter()
    for row in stopped:
        row["reason"] = _REASONS.get(row["code"], row["code"])
        reasons[row["reason"]] += row["calls"]
    return {
        **{
            name: sum(tool[name] for tool in tools)
            for name in ("calls", "cost", "unwell", "refused")
        },
        "first": moment(first),
        "last": moment(last),
        "tools": tools if len(tools) <= MAX_TOOLS else [t for t in tools if t["tool"] in shown],
        "tool_count": len(tools),
        "slowest": max(tool["p95"] or 0 for tool in tools),
        "failing": [tool for tool in by_failures[:3] if tool["unwell"]],
        "reasons": reasons.most_common(3),
        "spend": _spend(summaries, range(first // step, last // step + 1), step),
        "failures": _endings(trace, summaries, {"failed", "declined"}),
        "stopped": stopped,
        "suspects": _suspects(trace, summaries),
        "max_rows": MAX_ROWS,
        **_events(trace),
    }


def _spend(tools: list[ToolSummary], steps: range, step: int) -> dict[str, Any]:
    paid = [tool for tool in tools if tool.picos]
    series = [(tool.name, [tool]) for tool in paid[:_COLOURS]]
    if rest := paid[_COLOURS:]:
        series.append((rest[0].name if len(rest) == 1 else f"{len(rest)} others", rest))
    bars = [
        [
            sum(t.picos_by_step.get(index, 0) for t in group) / PICOS_PER_DOLLAR
            for _, group in series
        ]
        for index in steps
    ]
    return {
        "names": [name for name, _ in series],
        "bars": [(moment(index * step), parts) for index, parts in zip(steps, bars, strict=True)],
        "top": _round_up(max(map(sum, bars))),
        "step": step / 1e6,
        "end": moment(steps.stop * step),
    }


def _round_up(amount: float) -> float:
    """Return a round number for the top of an axis."""
    if amount <= 0:
        return 0.0
    unit = 10.0 ** math.floor(math.log10(amount))
    return next(n * unit for n in (1, 1.5, 2, 3, 4, 6, 8, 10, 20) if n * unit >= amount)


def _endings(trace: Trace, tools: list[ToolSummary], outcomes: set[str]) -> list[dict[str, Any]]:
    """Return the ways in which calls ended so, commonest first; the first few with an example."""
    rows: list[dict[str, Any]] = [
        {"tool": tool.name, "outcome": outcome, "code": code, **vars(ending)}
        for tool in tools
        for (outcome, code), ending in tool.endings.items()
        if outcome in outcomes
        or ("failed" in outcomes and (outcome, code) == (SUCCEEDED, BY_FALLBACK))
    ]
    rows.sort(key=lambda row: -row["calls"])
    for row in rows[:MAX_ROWS]:
        row["latest"] = next(trace.calls("AND rowid = ?", [row["last_row"]]))
        if row["code"] == BY_FALLBACK:
            of_the_call = "AND name = 'falling_back' AND call_id = ? ORDER BY rowid LIMIT 1"
            for event in trace.events(of_the_call, [row["latest"]["call_id"]]):
                row["latest"]["error"] = event["data"].get("error")
    return rows


def _suspects(trace: Trace, tools: list[ToolSummary]) -> list[dict[str, Any]]:
    """Return the tools with suspect results, commonest first; the first few with the latest."""
    rows: list[dict[str, Any]] = [{"tool": t.name, "calls": t.suspect} for t in tools if t.suspect]
    rows.sort(key=lambda row: -row["calls"])
    latest = "AND name = 'response_suspect' AND tool = ? ORDER BY rowid DESC LIMIT 1"
    for row in rows[:MAX_ROWS]:
        row["latest"] = next(trace.events(latest, [row["tool"]]))
    return rows


def _events(trace: Trace) -> dict[str, Any]:
    counts = trace.select(
        "name, tool, count(*)",
        "events",
        f"AND name {_IN_LIST} GROUP BY 1, 2 ORDER BY 3 DESC",
        [json.dumps([*_INTERVENTIONS, *_CIRCUIT_CHANGES])],
    ).fetchall()
    changes = trace.events(
        f"AND name {_IN_LIST} ORDER BY time DESC, rowid DESC LIMIT {MAX_ROWS}",
        [json.dumps(list(_CIRCUIT_CHANGES))],
    )
    return {
        "interventions": [
            (_INTERVENTIONS[name], tool, count)
            for name, tool, count in counts
            if name in _INTERVENTIONS
        ][:MAX_ROWS],
        "changes": [event | {"state": _CIRCUIT_CHANGES[event["name"]]} for event in changes],
        "change_count": sum(count for name, _, count in counts if name in _CIRCUIT_CHANGES),
    }


def _sessions(shared: Trace) -> list[dict[str, Any]]:
    """Return the dearest and the most troubled sessions, each with its latest calls."""
    with shared.reopened() as trace:
        sessions = summarise_sessions(trace, ["cost", "problems"], SESSIONS_OF_EACH_SORT)
        rows = _latest_rows(trace, sessions)
        calls = [list(trace.calls(f"AND rowid {_IN_LIST}", [json.dumps(ids)])) for ids in rows]
        call_ids = json.dumps([call["call_id"] for group in calls for call in group])
        events = list(trace.events(f"AND call_id {_IN_LIST} ORDER BY rowid", [call_ids]))
    for summary, group in zip(sessions, calls, strict=True):
        steps = summary["timeline"] = timeline(group, events)
        for step in steps:
            step["offset"] = formats.seconds_between(steps[0]["time"], step["time"])
            step["more_events"] = max(0, len(step["events"]) - EVENTS_OF_A_CALL)
            del step["events"][EVENTS_OF_A_CALL:]
        summary["width"] = max((step["offset"] + step["duration"] for step in steps), default=0)
    return sessions


def _latest_rows(trace: Trace, sessions: list[dict[str, Any]]) -> list[list[int]]:
    """Find each session's latest calls in one pass backwards, which drops a session once full."""
    wanted = {
        (s["session"], s["tenant"] or ""): min(s["calls"], CALLS_OF_A_SESSION) for s in sessions
    }
    found: dict[tuple[str, str], list[int]] = {key: [] for key in wanted}
    before = 1 << 62
    while wanted:
        rows = trace.select(
            "rowid, session, tenant",
            rest=f"AND rowid < ? AND session {_IN_LIST} ORDER BY rowid DESC",
            values=[before, json.dumps([session for session, _ in wanted])],
        )
        for before, session, tenant in rows:
            if (key := (session, tenant)) in wanted:
                found[key].append(before)
                if len(found[key]) == wanted[key]:
                    del wanted[key]
                    break
        else:
            break
    return list(found.values())
