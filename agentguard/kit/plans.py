"""Sorts the requests that admit a tool's attempts into the batches that their stores take."""

from collections.abc import Sequence
from typing import Any

from agentguard.core.runtime import Tally
from agentguard.kit.gates import Failures, Request
from agentguard.stores.base import Batch, Step

_NO_FAILURES = Failures()


class Plan:
    """It is kept for as long as the requests stay the same.

    Attributes:
        groups: The places of each store's requests, memory first, with their batch if it is fixed.
        is_plain: Whether all is in memory, and a yes with no reply leaves nothing to give back.
        batch: The one batch, if it is in memory and fixed.
    """

    __slots__ = ("batch", "epoch", "failures", "groups", "is_plain", "queues", "requests", "tally")

    def __init__(
        self, requests: Sequence[Request], epoch: object, tally: Tally, has_bill: bool
    ) -> None:
        self.tally = tally
        self.requests = requests
        self.epoch = epoch
        self.failures = _NO_FAILURES
        self.queues = varies = settles = is_shared = False
        steps = []
        for request in requests:
            steps.append(
                Step(request.cell, request.operation, request.argument, request.is_binding)
            )
            self.failures = request.failures or self.failures
            self.queues = self.queues or request.queues
            varies, settles = varies or request.varies, settles or request.always_settles
            is_shared = is_shared or request.cell.store.is_shared
        self.is_plain = not (varies or settles or has_bill or is_shared)
        self.groups: list[tuple[Sequence[int], Batch | None]] = []
        self.batch = None
        if is_shared:
            for places in _places_by_store(steps):
                own = [steps[place] for place in places]
                self.groups.append((places, None if varies else own[0].cell.store.batch(own)))
        elif steps:
            self.batch = None if varies else steps[0].cell.store.batch(steps)
            self.groups.append((range(len(steps)), self.batch))

    def has_news(self, replies: dict[int, Any]) -> bool:
        """Whether the replies, by place, say more than a plain yes."""
        for place in replies:  # noqa: SIM110 - all() over a generator is three times as slow.
            if not self.requests[place].is_plain_yes(replies[place]):
                return True
        return False


def _places_by_store(steps: list[Step]) -> list[Sequence[int]]:
    places: dict[str, list[int]] = {}
    for place, step in enumerate(steps):
        places.setdefault(step.cell.store.batch_key(step.cell), []).append(place)
    return [places[key] for key in sorted(places)]
