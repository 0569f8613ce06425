"""Score the response verifier on recorded traffic, and time it beside awesome-agentguard.

    python -m tests.benchmarks.verifier DATA_FOLDER [--part PART] [--peer PEER_PYTHON] [--by-tool]

DATA_FOLDER holds responses.jsonl.gz and coding.jsonl.gz. PART is tuning, held-out or all; times
are of all. The peer also imports as `agentguard`, so it runs in an interpreter
of its own, which executes this same file.
"""

import argparse
import copy
import gzip
import json
import logging
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

WARM_UP = 30
ROUNDS = 5
BAD_GATEWAY = (
    "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body>\r\n"
    "<center><h1>502 Bad Gateway</h1></center>\r\n<hr><center>nginx</center>\r\n</body>\r\n</html>"
)
EACH = object()


def read_corpus(folder, names=None):
    tools = defaultdict(lambda: {"normal": [], "error": []})
    with gzip.open(folder / "responses.jsonl.gz", "rt", encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            if names is None or row["tool"] in names:
                tools[row["tool"]][row["label"]].append(row["response"])
    return tools


def fields(value, path=(), place=()):
    """Yield each object's path (list positions aside), its place, and the object."""
    if isinstance(value, dict):
        yield path, place, value
        for key, item in value.items():
            yield from fields(item, (*path, key), (*place, key))
    elif isinstance(value, list):
        for position, item in enumerate(value):
            yield from fields(item, (*path, EACH), (*place, position))


def constant_fields(responses):
    """Return the types of each field that every response has, in every record at its path."""
    having, lacking, types = Counter(), set(), defaultdict(set)
    records = defaultdict(list)
    for response in responses:
        here = set()
        for path, _, record in fields(response):
            records[path].append(record)
            for key, item in record.items():
                here.add((*path, key))
                types[(*path, key)].add(type(item))
        having.update(here)
    for field in having:
        if any(field[-1] not in record for record in records[field[:-1]]):
            lacking.add(field)
    filled = sum(response != [] for response in responses)
    return {f: types[f] for f, count in having.items() if count == filled and f not in lacking}


def faults(response, constant, rng):
    """Yield the response with one fault put in, for each fault and depth that applies."""
    spots = defaultdict(list)
    for path, place, record in fields(response):
        for key, item in record.items():
            if (types := constant.get((*path, key))) is not None:
                depth = "nested" if path else "top-level"
                spots[depth, "dropped"].append((place, key, None))
                other = "x" if not isinstance(item, str) else 7
                if item is not None and type(other) not in types:
                    spots[depth, "retyped"].append((place, key, other))
                if type(None) not in types:  # Null is no fault where normal responses have it.
                    spots[depth, "nulled"].append((place, key, None))
    for (depth, fault), choices in spots.items():
        place, key, replacement = rng.choice(choices)
        broken = record = copy.deepcopy(response)
        for step in place:
            record = record[step]
        if fault == "dropped":
            del record[key]
        else:
            record[key] = replacement
        yield f"{depth} field {fault}", broken


def score(normal, errors, seed=0):
    """Return how many responses of each sort got each verdict."""
    from agentguard import ResponseVerifier

    verifier, rng = ResponseVerifier(), random.Random(seed)
    constant = constant_fields(normal)
    verdicts = Counter()
    for position, response in enumerate(normal):
        if position < WARM_UP:
            verifier.verify(response)
            continue
        probes = [("real error", error) for error in errors]
        probes += [("502 page", BAD_GATEWAY), ("empty body", ""), *faults(response, constant, rng)]
        for sort, probe in [*probes, ("good response", response)]:
            verdicts[sort, verdict_of(verifier.verify(probe, learn=sort == "good response"))] += 1
    return verdicts


def score_coding(runs, named):
    """Show a fresh verifier each successful run's results, with or without its tools' names."""
    from agentguard import ResponseVerifier

    verdicts = Counter()
    for run in runs:
        verifier = ResponseVerifier()
        for call in run["calls"] if run["success"] else ():
            result = verifier.verify(call["result"], tool_name=call["tool"] if named else "")
            sort = (
                f"{'failed' if call['error'] else 'good'} call, {'named' if named else 'unnamed'}"
            )
            verdicts[sort, verdict_of(result)] += 1
    return verdicts


def verdict_of(result):
    if result.is_anomalous:
        return "rejected"
    return "suspect" if getattr(result, "is_suspect", False) else "passed"


def our_checker():
    from agentguard import ResponseVerifier

    verifier = ResponseVerifier()
    return lambda tool, response: verifier.verify(response, tool_name=tool, elapsed_ms=100.0)


def peer_checker():
    from agentguard.verification.engine import VerificationEngine

    engine = VerificationEngine()
    return lambda tool, response: engine.verify(tool, response, 100.0)


def time_corpus(tools, check):
    """Return the microseconds that each response after the warm-up took."""
    times = []
    for tool, rows in tools.items():
        for position, response in enumerate(rows["normal"]):
            began = time.perf_counter()
            check(tool, response)
            if position >= WARM_UP:
                times.append((time.perf_counter() - began) * 1e6)
    return times


def time_large():
    rows = [
        {"id": n, "name": f"item {n}", "price": 5 + n % 90, "tags": ["a", "b"], "note": "x" * 30}
        for n in range(90_000)
    ]
    samples = {
        "list of records": rows,
        "map keyed by id": {f"k{row['id']:06}": row for row in rows},
        "JSON in a string": json.dumps(rows),
        "JSON in bytes": json.dumps({"rows": rows}).encode(),
        "text": "All work and no play. " * 480_000,
        "HTML": "<html><body>" + "<p>All work and no play.</p>" * 380_000,
    }
    for name, response in samples.items():
        first, later = [], []
        for _ in range(ROUNDS):
            check = our_checker()
            for times in (first, later):
                began = time.perf_counter()
                check("large", response)
                times.append((time.perf_counter() - began) * 1e3)
        print(f"10 MB {name:18} first call {min(first):.2f} ms, later {min(later):.2f} ms")


def report_scores(folder, part, by_tool):
    from tests.benchmarks.parts import read_part

    names = {row["tool"] for row in read_part(folder, "responses", part)}
    verdicts = Counter()
    for tool, rows in read_corpus(folder, names).items():
        verdicts += (own := score(rows["normal"], rows["error"]))
        if by_tool:
            print(tool, dict(own))
    runs = read_part(folder, "coding", part)
    verdicts += score_coding(runs, named=True) + score_coding(runs, named=False)
    print(f"{len(names)} API tools, {sum(run['success'] for run in runs)} coding runs")
    for sort in sorted({sort for sort, _ in verdicts}):
        counts = {name: verdicts[sort, name] for name in ("rejected", "suspect", "passed")}
        total = sum(counts.values())
        shares = (f"{count} {name} ({count / total:.2%})" for name, count in counts.items())
        print(f"{sort:24} of {total}: {', '.join(shares)}")


def report_times(tools, folder, peer):
    rounds = defaultdict(list)
    for _ in range(ROUNDS):
        rounds["agentguard"].append(time_corpus(tools, our_checker()))
        if peer:
            command = [peer.absolute(), Path(__file__).resolve(), folder.resolve(), "--as-peer"]
            output = subprocess.check_output(command, cwd=tempfile.gettempdir())
            rounds["awesome-agentguard"].append(json.loads(output))
    for name, runs in rounds.items():
        best = [min(times) for times in zip(*runs, strict=True)]
        median, mean = statistics.median(best), statistics.mean(best)
        print(f"{name:26} median {median:.1f} us, mean {mean:.1f} us")


def main():
    logging.disable(logging.WARNING)  # Adopted changes would be logged in every round.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", type=Path, help="a Python that has awesome-agentguard installed")
    parser.add_argument("--part", choices=("tuning", "held-out", "all"), default="held-out")
    parser.add_argument("--by-tool", action="store_true", help="list each tool's verdicts")
    parser.add_argument("--no-times", action="store_true", help="only score")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    tools = read_corpus(options.folder)
    if options.as_peer:
        json.dump(time_corpus(tools, peer_checker()), sys.stdout)
        return
    report_scores(options.folder, options.part, options.by_tool)
    if not options.no_times:
        report_times(tools, options.folder, options.peer)
        time_large()


if __name__ == "__main__":
    main()
