"""Sends recorded tool calls through `Toolbox.call`, and counts what reaches the tools.

python -m tests.benchmarks.arguments FOLDER_WITH_ARGS_JSONL_GZ
"""

import argparse
import collections
import copy
import gzip
import json
import sys
import time
from pathlib import Path

import jsonschema

from agentguard import Toolbox

GOAL = 0.88
UNEXPLAINED = "none of these"


def echo(**arguments):
    return arguments


def spelt(value):
    """Tells 1 from 1.0 and from True, which `==` does not."""
    return json.dumps(value, sort_keys=True)


def with_boxes(rows):
    boxes = {}
    for row in rows:
        key = row["tool"], spelt(row["schema"])
        if key not in boxes:
            boxes[key] = Toolbox()
            boxes[key].add(echo, name=row["tool"], schema=row["schema"])
        yield boxes[key], row


def obstacle(sent, errors):
    """Return why a refused call has no single reading, from the value that the model sent."""
    if any(error["got"] == "nothing" for error in errors):
        return "a required value is absent"
    if not errors[0]["field"]:
        return "an expression, or a string with no end"
    field, expected = errors[0]["field"], errors[0]["expected"]
    value = (json.loads(sent) if isinstance(sent, str) else sent).get(field.partition("[")[0])
    value = value[0] if isinstance(value, list) and "[" in field else value
    if expected.startswith("one of") and repr(value).casefold() not in expected.casefold():
        return "not one member of the enum"
    if expected == "list[str]" and "," in str(value):
        return "commas: one item or several"
    if expected in ("int", "float", "bool", "list[float]"):
        try:
            is_fraction = not float(value).is_integer()
        except ValueError:
            return "words or a formula for a number or a flag"
        if is_fraction and expected == "int":
            return "a fraction for an integer"
    return UNEXPLAINED


def score(calls):
    counts, by_fault = collections.Counter(), collections.defaultdict(collections.Counter)
    refused = collections.Counter()
    for box, row in calls:
        sent = row["arguments"]
        seen = box.call(row["tool"], copy.deepcopy(sent))
        if seen.ok and not jsonschema.Draft202012Validator(row["schema"]).is_valid(seen.value):
            counts["broke its schema"] += 1
        if row["valid"]:
            as_text = box.call(row["tool"], json.dumps(sent))
            counts["valid"] += 1
            counts["unchanged"] += spelt(sent) == spelt(seen.value) == spelt(as_text.value)
        elif row["origin"] == "model":
            for tally in (counts, *(by_fault[kind] for kind in row["kinds"])):
                tally["invalid"] += 1
                tally["repaired"] += seen.ok
            if not seen.ok:
                refused[obstacle(sent, seen.error.errors)] += 1
    return counts, by_fault, refused


def microseconds_each(calls):
    texts = [
        (box, row["tool"], sent if isinstance(sent := row["arguments"], str) else json.dumps(sent))
        for box, row in calls
    ]
    rounds = []
    for _ in range(5):
        began = time.process_time()
        for box, name, text in texts:
            box.call(name, text)
        rounds.append(time.process_time() - began)
    return min(rounds) / len(texts) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    with gzip.open(parser.parse_args().folder / "args.jsonl.gz", "rt", encoding="utf-8") as lines:
        calls = list(with_boxes(map(json.loads, lines)))
    counts, by_fault, refused = score(calls)
    share = counts["repaired"] / counts["invalid"]
    print(f"calls: {len(calls)}, none of which raised")
    print(f"valid calls that arrived unchanged: {counts['unchanged']} of {counts['valid']}")
    print(f"invalid calls repaired: {counts['repaired']} of {counts['invalid']} ({share:.1%})")
    print(f"calls that reached a tool and broke its schema: {counts['broke its schema']}")
    for kind, tally in sorted(by_fault.items(), key=lambda item: -item[1]["invalid"]):
        print(f"  {kind:<28}{tally['repaired']:>4} of {tally['invalid']}")
    print("refused, for want of a single reading:")
    for reason, count in refused.most_common():
        print(f"  {reason:<44}{count:>4}")
    for label, is_valid in (("valid", True), ("invalid", False)):
        took = microseconds_each([call for call in calls if call[1]["valid"] is is_valid])
        print(f"time for each {label} call: {took:.0f} µs")
    is_sound = counts["unchanged"] == counts["valid"] and not counts["broke its schema"]
    return 0 if is_sound and (share >= GOAL or not refused[UNEXPLAINED]) else 1


if __name__ == "__main__":
    sys.exit(main())
