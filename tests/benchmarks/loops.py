"""Replays recorded agent runs through guarded tools, to score the default `LoopDetector`.

    python -m tests.benchmarks.loops FOLDER

FOLDER holds runs.jsonl.gz. Each line is a run: `success`, `stop` ("ended", or the limit that a
stuck run reached) and `calls`, each with `tool`, `arguments`, `result_sha` and `error`.
"""

import argparse
import contextlib
import functools
import gzip
import json
import logging
from pathlib import Path

from agentguard import LoopDetectedError, LoopDetector, current_call, guard, session


class RecordedError(Exception):
    pass


@functools.cache
def tool_named(name):
    def replay(arguments):
        recorded = current_call().deps[0]
        if recorded["error"]:
            raise RecordedError(recorded["result_sha"])
        return recorded["result_sha"]

    return guard(replay, name=name or "unnamed")


def is_stopped(run):
    playing = [None]
    with session(deps=playing, loop_detector=LoopDetector()):
        for playing[0] in run["calls"]:
            try:
                with contextlib.suppress(RecordedError):
                    tool_named(playing[0]["tool"])(playing[0]["arguments"])
            except LoopDetectedError:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    logging.disable()
    with gzip.open(parser.parse_args().folder / "runs.jsonl.gz") as lines:
        runs = [json.loads(line) for line in lines]
    for name, goal, chosen in (
        ("successful", "at most 0.5%", [run for run in runs if run["success"]]),
        ("stuck", "at least 88%", [run for run in runs if run["stop"] != "ended"]),
    ):
        stopped = sum(map(is_stopped, chosen))
        print(
            f"{name} runs stopped: {stopped} of {len(chosen)}, {stopped / len(chosen):.2%} ({goal})"
        )


if __name__ == "__main__":
    main()
