"""Sees that spend and keys have reached the replicas before a tool runs, and follows Sentinel."""

import math
from time import monotonic
from typing import Any

from agentguard._support.signals import errors_ignored
from agentguard.stores.commands import Outage

_ASK_EVERY = 0.5
_DO_WITHOUT_FOR = 10.0
"""Seconds for which a replica that has not confirmed is not waited for again."""


class Replicas:
    """Its methods raise `Outage` if the server is no longer the one to write to.

    Attributes:
        connected: How many replicas the server had when it was last asked.
    """

    def __init__(self, pool: Any, timeout: float) -> None:
        self._manager: Any = getattr(pool, "sentinel_manager", None)
        self.connected = 0
        self._service = getattr(pool, "service_name", None)
        self._sentinels = list(self._manager.sentinels) if self._manager else []
        self.has_sentinel = bool(self._sentinels)
        # In milliseconds. A replica that has just joined takes up to a second to hear anything,
        # and Redis may end a wait a tenth of a second late.
        self._patience = max(1, round(1000 * max(timeout - 0.2, timeout / 4)))
        self._responsive, self._responsive_until = 0, -math.inf
        self._known = 0
        self._asked_at = -math.inf

    @property
    def may_block(self) -> bool:
        return bool(self.connected or self._sentinels)

    def follow(self, connection: Any, *, at_once: bool = False) -> None:
        """An old primary goes on taking writes for some seconds, and then throws them away."""
        if self._sentinels and (at_once or monotonic() > self._asked_at + _ASK_EVERY):
            self._ask_sentinel(connection)

    def confirm(self, connection: Any) -> None:
        """Wait for every replica, since any may be promoted. One that is down is done without."""
        confirmed = wanted = self.connected
        if monotonic() < self._responsive_until:
            confirmed = wanted = min(wanted, self._responsive)
        if wanted:
            connection.send_command("WAIT", wanted, self._patience)
            confirmed = connection.read_response()
        # A replica that has just been promoted is missing too, and only Sentinel can tell.
        is_in_doubt = self._sentinels and confirmed < max(self._known, wanted, 1)
        if is_in_doubt and not self._ask_sentinel(connection) and self._known:
            raise Outage("neither its replicas nor Sentinel confirm that it is the primary")
        if confirmed < wanted:
            self._responsive, self._responsive_until = confirmed, monotonic() + _DO_WITHOUT_FOR

    def _ask_sentinel(self, connection: Any) -> bool:
        """Return whether any Sentinel has answered."""
        primary = None
        for sentinel in tuple(self._sentinels):
            with errors_ignored():
                primary = sentinel.sentinel_masters()[self._service]
                break
            self._sentinels.append(self._sentinels.pop(0))
        self._asked_at = monotonic()
        if primary is None:
            return False
        self._known = primary["num-slaves"]
        is_moving = "failover_in_progress" in primary["flags"]
        here = connection.host, connection.port
        # The client may map Sentinel's addresses to others.
        is_elsewhere = (primary["ip"], primary["port"]) != here
        if is_moving or (is_elsewhere and self._manager.discover_master(self._service) != here):
            raise Outage("Sentinel is moving to a new primary")
        return True
