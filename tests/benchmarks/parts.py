"""Splits recorded data by a hash, into a part to tune rules on and a part to score them on."""

import gzip
import hashlib
import json

PARTS = ("tuning", "held-out", "all")
# Rows that resemble each other stay together: a tool's responses, and the runs of one task.
GROUPS = {
    "responses": lambda row: row["tool"],
    "coding": lambda row: [row["suite"], row["task"]],
    "runs": lambda row: [[call["tool"], call["arguments"]] for call in row["calls"][:1]],
}


def read_part(folder, name, part):
    """Return the rows of `name`.jsonl.gz in that part. Two groups in five are held out."""
    with gzip.open(folder / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [row for row in map(json.loads, lines) if part in ("all", _part_of(name, row))]


def _part_of(name, row):
    group = json.dumps(GROUPS[name](row), sort_keys=True).encode()
    return "held-out" if int(hashlib.sha256(group).hexdigest(), 16) % 5 < 2 else "tuning"
