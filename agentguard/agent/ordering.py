"""Runs the calls of one reply in the order that the model wrote them."""

import functools
from collections.abc import Iterator

from agentguard.agent.approvals import PendingApprovals, Progress
from agentguard.agent.bridges import perform, side_by_side
from agentguard.agent.dispatch import Dispatch
from agentguard.errors import ApprovalRequired


async def finish(dispatch: Dispatch, progress: Progress, is_async: bool) -> None:
    """Run the calls that have no answer yet.

    Raises:
        PendingApprovals: A call awaits approval, and so those after it have not run.
    """
    waiting: dict[int, ApprovalRequired] = {}

    async def answer(position: int, is_async: bool) -> None:
        asked = progress.requests[position]
        try:
            progress.answers[position] = await dispatch.observe(
                asked.name, asked.arguments, asked.id, is_async, asked.cut_off
            )
        except ApprovalRequired as error:
            waiting[position] = error

    # These are refused first: resumed from its messages, a cut-off call would look whole.
    for position, asked in enumerate(progress.requests):
        if asked.cut_off and position not in progress.answers:
            await answer(position, is_async)
    for group in list(_groups(dispatch, progress)):
        if waiting:
            for position in group:
                if request := await _approval_for(dispatch, progress, position, is_async):
                    waiting[position] = request
        elif len(group) == 1:
            await answer(group[0], is_async)
        else:
            works = [functools.partial(answer, position, True) for position in group]
            together = functools.partial(side_by_side, works)
            for ending in await perform(together, is_async=True, caller_is_async=is_async):
                ending.result()
    if waiting:
        raise PendingApprovals(progress, dict(sorted(waiting.items())))


def _groups(dispatch: Dispatch, progress: Progress) -> Iterator[list[int]]:
    """Yield the positions that may run together: adjacent read-only calls, or one other."""
    readers: list[int] = []
    for position, asked in enumerate(progress.requests):
        if position in progress.answers:
            continue
        entry = dispatch.find(asked.name)
        is_reader = entry is not None and entry.tool.read_only
        if is_reader:
            readers.append(position)
        if entry is None or not is_reader or entry.may_pause:
            yield from filter(None, (readers, [] if is_reader else [position]))
            readers = []
    if readers:
        yield readers


async def _approval_for(
    dispatch: Dispatch, progress: Progress, position: int, is_async: bool
) -> ApprovalRequired | None:
    asked = progress.requests[position]
    entry = dispatch.find(asked.name)
    if entry is None or not entry.may_pause:
        return None
    ask = functools.partial(entry.ask_for_approval, asked.arguments, asked.id)
    return await perform(ask, is_async=entry.tool.is_async, caller_is_async=is_async)
