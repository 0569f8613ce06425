"""The commands that read a trace file."""

import contextlib
import enum
import heapq
import json
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from agentguard._support.redaction import printable
from agentguard.cli import formats
from agentguard.cli.formats import counted, money, span
from agentguard.cli.terminal import AsJson, CommandError, say, write_json, write_table
from agentguard.observability.summaries import summarise_sessions, summarise_tools, timeline
from agentguard.observability.trace import Trace, open_trace

File = Annotated[Path, typer.Argument(metavar="TRACE", help="The file given as record=.")]
Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only from then on: 90m, 2h, 7d, or an ISO time (UTC)."),
]
Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tenant's calls.")]
OnlyTool = Annotated[str | None, typer.Option(metavar="NAME", help="Only this tool's calls.")]
OnlySession = Annotated[str | None, typer.Option(metavar="ID", help="Only this session's calls.")]

_AGO = re.compile(r"(\d+(?:\.\d+)?) ?(s|sec|second|m|min|minute|h|hr|hour|d|day|w|week)s?(?: ago)?")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_STDOUT = Path("-")
_STYLES = {"failed": "red", "refused": "yellow"}


class Order(enum.StrEnum):
    RECENT = "recent"
    COST = "cost"
    CALLS = "calls"
    PROBLEMS = "problems"


def sessions(
    file: File,
    sort: Annotated[Order, typer.Option(help="What comes first.")] = Order.RECENT,
    limit: Annotated[int, typer.Option(min=0, help="How many to list; 0 for all.")] = 50,
    since: Since = None,
    tenant: Tenant = None,
    tool: OnlyTool = None,
    as_json: AsJson = False,
) -> None:
    """List the sessions."""
    with _reading(file, since, tenant=tenant, tool=tool) as trace:
        found = summarise_sessions(trace, [sort], limit and limit + 1)
    if limit and len(found) > limit:
        del found[limit:]
        say(f"These are the first {limit}; --limit 0 lists all.", aside=True)
    if as_json:
        return write_json(found)
    if not found:
        return say(
            "No session to show."
            if since or tenant or tool
            else "No call was recorded in a session."
        )
    headings = (
        "session",
        "tenant",
        "started (UTC)",
        ">lasted",
        ">calls",
        ">failed",
        ">refused",
        ">spend",
    )
    rows = [
        (
            *(
                row["session"],
                row["tenant"],
                formats.to_second(row["started"]),
                span(row["duration"]),
            ),
            *(row["calls"], row["failed"], row["refused"], money(row["cost"])),
        )
        for row in found
    ]
    return write_table(headings, rows)


def show(
    file: File,
    session: Annotated[str, typer.Argument(help="Its id, as `sessions` lists it.")],
    since: Since = None,
    tenant: Tenant = None,
    as_json: AsJson = False,
) -> None:
    """Show one session as a timeline."""
    with _reading(file, since, tenant=tenant, session=session, is_quiet=True) as trace:
        events = list(trace.events())
        calls = timeline(list(trace.calls()), events)
    if not calls:
        raise CommandError(f"no call of session '{session}' is in '{file}'; `sessions` lists them")
    if len(tenants := sorted({call["tenant"] or "" for call in calls})) > 1:
        raise CommandError(
            f"several tenants have a session '{session}'; pick a --tenant: {tenants}"
        )
    of_no_call = [event for event in events if event["call_id"] is None]
    steps = list(heapq.merge(calls, of_no_call, key=lambda step: step["time"]))
    if as_json:
        return write_json(steps)
    began, spent = steps[0]["time"], money(sum(call["cost"] for call in calls))
    say(f"{session}: {counted(len(calls), 'call')}, {spent}, from {formats.to_second(began)} UTC")
    rows, styles = [], []
    for call in steps:
        at = f"+{formats.seconds_between(began, call['time']):,.3f} s"
        if call["type"] == "event":
            rows.append((at, call["tool"], "", "", formats.event_line(call)))
            styles.append("dim")
            continue
        name = "  " * min(call["depth"], 10) + call["tool"]
        cost = money(call["cost"]) if call["cost"] else ""
        rows.append((at, name, span(call["duration"]), cost, formats.ending(call)))
        styles.append(_STYLES.get(call["outcome"], ""))
        for detail in _details(call):
            rows.append(("", "", "", "", f"  {detail}"))
            styles.append("dim")
    return write_table((">at", "tool", ">took", ">cost", "outcome"), rows, styles)


def stats(
    file: File,
    since: Since = None,
    tenant: Tenant = None,
    session: OnlySession = None,
    tool: OnlyTool = None,
    as_json: AsJson = False,
) -> None:
    """Give each tool's calls, errors, latency and spend."""
    with _reading(file, since, tenant=tenant, session=session, tool=tool) as trace:
        tools = [summary.to_dict() for summary in summarise_tools(trace)]
    if as_json:
        return write_json(tools)
    if not tools:
        return say(
            "No call to show." if since or tenant or session or tool else "No call was recorded."
        )
    counts = ["calls", "failed", "fallbacks", "refused", "retries"]
    if any(row["suspect"] for row in tools):
        counts.append("suspect")
    rows = [
        (
            *(row["tool"], *(row[name] for name in counts)),
            *(span(row["p50"]), span(row["p95"]), money(row["cost"])),
        )
        for row in tools
    ]
    return write_table(("tool", *(f">{name}" for name in (*counts, "p50", "p95", "spend"))), rows)


def export(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="A file, or -.")] = _STDOUT,
    since: Since = None,
    tenant: Tenant = None,
    session: OnlySession = None,
    tool: OnlyTool = None,
    as_json: Annotated[bool, typer.Option("--json", help="Write one JSON array instead.")] = False,
) -> None:
    """Write the calls and events as JSON Lines, in the order of time."""
    with (
        _reading(file, since, tenant=tenant, session=session, tool=tool) as trace,
        contextlib.ExitStack() as stack,
    ):
        out = stack.enter_context(_checked(output).open("w")) if output != _STDOUT else sys.stdout
        in_order = "ORDER BY time, rowid"
        records = heapq.merge(
            trace.calls(in_order), trace.events(in_order), key=lambda r: r["time"]
        )
        lines = map(json.dumps, records)
        if as_json:
            out.write(f"[{next(lines, '')}")
            out.writelines(f",\n{line}" for line in lines)
            out.write("]\n")
        else:
            out.writelines(f"{line}\n" for line in lines)


def report(
    file: File,
    output: Annotated[Path, typer.Option("--output", "-o", help="A file, or -.")] = Path(
        "report.html"
    ),
    since: Since = None,
    tenant: Tenant = None,
    session: OnlySession = None,
    tool: OnlyTool = None,
    as_json: Annotated[bool, typer.Option("--json", help="Say where it went, in JSON.")] = False,
) -> None:
    """Write an HTML page on spend, failures and refusals."""
    from agentguard.cli.report import render

    filters = {"since": since, "tenant": tenant, "session": session, "tool": tool}
    with _reading(file, since, tenant=tenant, session=session, tool=tool) as trace:
        page = render(trace, {name: value for name, value in filters.items() if value is not None})
    if output == _STDOUT:
        sys.stdout.buffer.write(page.encode())
        return
    size = _checked(output).write_bytes(page.encode())
    if as_json:
        write_json({"path": str(output.absolute()), "bytes": size})
    else:
        say(f"Wrote {output}")


@contextlib.contextmanager
def _reading(
    file: Path, since: str | None, *, is_quiet: bool = False, **equal: str | None
) -> Iterator[Trace]:
    start = None if since is None else _moment(since)
    with open_trace(file) as trace:
        for note in formats.losses(trace.dropped, trace.pruned):
            say(note, aside=True)
        chosen = trace.only(since=start, **equal)
        if not is_quiet and _is_empty(chosen) and not _is_empty(trace):
            given = [
                f"--{name} {value}" for name, value in ({"since": since} | equal).items() if value
            ]
            say(f"Calls were recorded, but none matches {' '.join(given)}.", aside=True)
        yield chosen


def _is_empty(trace: Trace) -> bool:
    return trace.select("1", rest="LIMIT 1").fetchone() is None


def _moment(text: str) -> datetime:
    try:
        if ago := _AGO.fullmatch(text.strip().lower()):
            if ago[2] == "m" and "M" in text:
                raise ValueError("minutes or months")
            return datetime.now(UTC) - timedelta(seconds=float(ago[1]) * _UNITS[ago[2][0]])
        moment = datetime.fromisoformat(text.strip().upper().removesuffix(" UTC"))
    except (ValueError, OverflowError):
        raise CommandError(
            f"--since takes a span such as 90m, 2h or 7d, or a time such as 2030-01-31T09:00; "
            f"got '{text}'"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _checked(output: Path) -> Path:
    """Refuse to write over a database, as a slip in the order of the arguments would."""
    if output.is_file():
        with output.open("rb") as existing:
            if existing.read(15) == b"SQLite format 3":
                raise CommandError(f"'{output}' is a database; choose another --output")
    return output


def _details(call: dict[str, Any]) -> Iterator[str]:
    if "arguments" in call:
        yield printable(f"arguments {json.dumps(call['arguments'], ensure_ascii=False)}", 200)
    yield from map(formats.event_line, call["events"])
    if call["error"]:
        yield call["error"]
    if "result" in call:
        yield printable(f"result {json.dumps(call['result'], ensure_ascii=False)}", 200)
