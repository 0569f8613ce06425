"""Applies operations to several states as one decision. Redis runs the same in `batch.lua`."""

from collections.abc import Sequence
from typing import Any, Final, TypeAlias

from agentguard.algorithms.machine import Operation

APPLY: Final = "apply"
"""Every step runs."""
ADMIT: Final = "admit"
"""The steps run until one refuses, and then those before it are taken back."""
CHECK: Final = "check"
"""Like `ADMIT`, but they are taken back in any case."""

BoundStep: TypeAlias = tuple[int, Operation[Any], Any, Any, Any, bool, bool]
"""Its place, operation, state, rules and argument; if it goes by UTC; and if it can refuse."""

Replies: TypeAlias = dict[int, Any] | None
"""The replies other than None, by place. Most admissions have none."""


def apply_steps(steps: Sequence[BoundStep], now: float, utc: float, mode: str) -> Replies:
    replies: Replies = None
    for place, operation, state, rules, argument, on_calendar, is_binding in steps:
        reply = operation(state, utc if on_calendar else now, rules, argument)
        if reply is not None:
            if replies is None:
                replies = {}
            replies[place] = reply
            if is_binding and mode != APPLY and state.refuses(reply):
                _take_back(steps[:place], now, utc, replies)
                return replies
    if mode == CHECK:
        _take_back(steps, now, utc, replies or {})
    return replies


def _take_back(steps: Sequence[BoundStep], now: float, utc: float, replies: dict[int, Any]) -> None:
    for place, _, state, rules, argument, on_calendar, _ in steps:
        reply = replies.get(place)
        if (reply is None or not state.refuses(reply)) and (
            undoing := state.undoing(argument, reply, utc)
        ):
            undoing[0](state, utc if on_calendar else now, rules, undoing[1])
