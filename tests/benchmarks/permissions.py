"""What each rule adds to a call: `python -m tests.benchmarks.permissions`."""

import os
import tempfile
import time
from pathlib import Path

from agentguard import Hosts, OneOf, Trusted, Within, guard, session
from tests.benchmarks.timing import best_of, time_sync


def tool(value: str) -> str:
    return value


def added_by(rule, value):
    guarded, bare = guard(tool, allow={"value": rule}), guard(tool)
    with_rule, without = best_of(60, *(time_sync(f, 300, (value,)) for f in (guarded, bare)))
    return with_rule - without


def main():
    text = " ".join(f"Write to user{n}@example.com about order {n}." for n in range(22_000))
    address = "user500@example.com"
    with tempfile.TemporaryDirectory() as folder, session() as run:
        path = Path(folder, "2026", "march.txt").resolve()
        path.parent.mkdir()
        path.touch()
        steps = [str(step) for step in (path, *path.parents[:-1])]
        in_the_system = best_of(60, time_sync(lambda: list(map(os.lstat, steps)), 300, ()))[0]
        run.trust(text)
        began = time.process_time()
        guard(tool, allow={"value": Trusted()})(address)
        print(
            f"first look at {len(text) / 1e6:.1f} MB: {(time.process_time() - began) * 1e3:.0f} ms"
        )
        print(f"OneOf: {added_by(OneOf(*text.split()), address):.2f} µs")
        print(f"Trusted: {added_by(Trusted(), address):.2f} µs")
        url = "https://docs.example.com/guide/start?page=2"
        print(f"Hosts: {added_by(Hosts('example.org', '*.example.com'), url):.2f} µs")
        within = added_by(Within(folder), str(path))
        print(f"Within: {within:.2f} µs, of which {in_the_system:.2f} in {len(steps)} system calls")


if __name__ == "__main__":
    main()
