"""Identifiers that are unique across processes, without a system call for each."""

import itertools
import os

from agentguard._support.locking import after_fork

_process = os.urandom(8).hex()
_counter = itertools.count(1)


def unique_id() -> str:
    return f"{_process}{next(_counter):x}"


@after_fork
def _draw_new_prefix() -> None:
    global _process
    _process = os.urandom(8).hex()
