"""When a day, a week or a month ends in a time zone."""

from dataclasses import dataclass, field
from datetime import datetime, time, timedelta, tzinfo
from typing import Final

UNITS: Final = ("day", "week", "month")


@dataclass(frozen=True, slots=True)
class Calendar:
    unit: str
    zone: tzinfo = field(hash=False)  # Some libraries' zones cannot be hashed.

    def end_after(self, now: float) -> float:
        """Return the end of the period that `now` is in, both in seconds since the epoch."""
        today = datetime.fromtimestamp(now, self.zone).date()
        if self.unit == "month":
            first = (today.replace(day=1) + timedelta(31)).replace(day=1)
        else:
            first = today + timedelta(7 - today.weekday() if self.unit == "week" else 1)
        # Clocks may skip midnight or repeat it, so look for the first second of that date.
        midnight = (datetime.combine(first, time()) - datetime(1970, 1, 1)) // timedelta(seconds=1)
        before, after = int(now), midnight + 86_400
        while after - before > 1:
            middle = (before + after) // 2
            if datetime.fromtimestamp(middle, self.zone).date() < first:
                before = middle
            else:
                after = middle
        return float(after)
