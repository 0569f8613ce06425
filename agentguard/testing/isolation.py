"""Keeps one test's guard state from the next, and from the program's own."""

import collections
import contextlib
from collections.abc import Iterator

from agentguard.configuration import use_listeners, use_recorder
from agentguard.core.runtime import RUNTIME, Era, Tally
from agentguard.stores.opening import MEMORY, use_store


@contextlib.contextmanager
def isolated_state() -> Iterator[None]:
    """Run the block with fresh state in memory, and afterwards put back what was there.

    It covers breakers, limiters, budgets, keys, approvals, caches, loop history, what verifiers
    have learned, the totals of `stats()`, and all that `configure` sets. The program's shared
    stores are not touched, even by an existing layer with its own `store=`.
    """
    listeners, recorder = RUNTIME.configured, RUNTIME.recorder
    use_listeners(())
    use_recorder(None)
    try:
        with RUNTIME.swapped(
            era=Era(is_isolated=True),
            store=None,
            require_session=None,
            tallies=collections.defaultdict(Tally),
            listeners=RUNTIME.listeners,
            watchers=RUNTIME.watchers,
        ):
            use_store(MEMORY)
            yield
    finally:
        use_listeners(())
        use_recorder(None)
        use_listeners(listeners)
        use_recorder(recorder)
