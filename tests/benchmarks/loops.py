"""Replays recorded agent runs through guarded tools, to score the default `LoopDetector`.

    python -m tests.benchmarks.loops FOLDER [--part tuning|held-out|all]

FOLDER holds runs.jsonl.gz and coding.jsonl.gz. Each line is a run with `success` and `calls`, each
with `tool`, `arguments`, `result` (cut), `result_sha` and `error`. A run of the first file has
`stop` ("ended", or the limit that it reached), and one of the second has `stuck` and `recovered`.
"""

import argparse
import contextlib
import functools
import logging
from pathlib import Path

from agentguard import LoopDetectedError, LoopDetector, current_call, guard, session
from tests.benchmarks.parts import PARTS, read_part


class RecordedError(Exception):
    pass


@functools.cache
def tool_named(name):
    def replay(arguments):
        result, has_failed = current_call().deps[0]
        if has_failed:
            raise RecordedError(result)
        return result

    return guard(replay, name=name or "unnamed")


def is_stopped(run, result_field):
    playing = [None]
    with session(deps=playing, loop_detector=LoopDetector()):
        for call in run["calls"]:
            playing[0] = call[result_field], call["error"]
            try:
                with contextlib.suppress(RecordedError):
                    tool_named(call["tool"])(call["arguments"])
            except LoopDetectedError:
                return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--part", choices=PARTS, default="held-out")
    options = parser.parse_args()
    logging.disable()
    # Results of the first file are cut to their start, so only their hashes tell them apart.
    for name, result_field in (("runs", "result_sha"), ("coding", "result")):
        runs = read_part(options.folder, name, options.part)
        stuck = [run for run in runs if run.get("stuck") or run.get("stop", "ended") != "ended"]
        successful = [run for run in runs if run["success"] and not run.get("recovered")]
        for sort, chosen in (("stuck", stuck), ("successful", successful)):
            stopped = sum(is_stopped(run, result_field) for run in chosen)
            print(
                f"{name}, {sort}: {stopped} of {len(chosen)} stopped, {stopped / len(chosen):.2%}"
            )


if __name__ == "__main__":
    main()
