"""Figures as people read them, in the terminal and in the report."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any


def money(dollars: float) -> str:
    """Cents from a dollar up, and three significant digits below, so that no spend looks free."""
    if dollars >= 1 or not dollars:
        return f"${dollars:,.2f}"
    whole, _, fraction = f"{float(f'{dollars:.3g}'):.12f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def span(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size, below in (
        ("µs", 1e-6, 999.5),
        ("ms", 1e-3, 999.5),
        ("s", 1, 120),
        ("min", 60, 120),
    ):
        if seconds / size < below:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole if whole else 0
    if 0 < share < 0.1:
        return "<0.1%"
    return f"{share:.0f}%" if share in (0, 100) or 10 <= share < 99 else f"{min(share, 99.9):.1f}%"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def to_second(moment: str) -> str:
    return moment[:19].replace("T", " ")


def seconds_between(earlier: str, later: str) -> float:
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def ending(call: Mapping[str, Any]) -> str:
    return f"{call['outcome']} ({call['code']})" if call["code"] else str(call["outcome"])


def event_line(event: Mapping[str, Any]) -> str:
    figures = [
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in event["data"].items()
        if value is not None
    ]
    return " ".join([event["name"], *figures])


def losses(dropped: int, pruned: int) -> list[str]:
    """Return what a reader must know about records that the file does not have."""
    notes = {
        f"Incomplete: {counted(dropped, 'record')} could not be written.": dropped,
        f"To keep the file under its size cap, {counted(pruned, 'older call')} went.": pruned,
    }
    return [note for note, count in notes.items() if count]
