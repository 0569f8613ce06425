"""Runs each batch as one script, on the server's clock, over a connection of redis-py's."""

import json
import math
import re
import struct
from collections.abc import Sequence
from time import monotonic
from typing import Any

from agentguard._support.ids import unique_id
from agentguard.algorithms.claim import Claim
from agentguard.algorithms.machine import Machine
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Step
from agentguard.stores.history import MARK, RECEIPT, DataLost, Mark, Memory
from agentguard.stores.redis import script
from agentguard.stores.redis.connections import Connector, is_denial
from agentguard.stores.redis.replicas import Replicas
from agentguard.stores.redis.wire import Request, request_for
from agentguard.stores.transport import BATCH_BYTES, FORMAT, Transport
from agentguard.stores.urls import Address

_EXPIRIES = "~expiries"
_COMMANDS = (
    "+script|load +evalsha +get +mget +set +del +time +pttl +scan +info +wait +zadd +zrem "
    "+zrangebyscore"
)

_CHECKUP_EVERY = 1.0
"""Seconds between the script's looks at the eviction policy, the replicas and what has expired."""

_FITS_THE_BUFFER = 4096
_header = struct.Struct("<dBddd").pack
_from_json = json.JSONDecoder().raw_decode


class RedisTransport(Transport):
    """`is_connected` is false during an exchange, so one that is cut short is never continued.

    A new connection has no reply left unread, loads the script again, and finds a new primary.
    """

    _connection: Any = None

    def __init__(self, address: Address) -> None:
        self._connector = Connector(address.place, address.timeout, address.prefix)
        self._replicas = Replicas(address.place, address.timeout)
        self._memory = Memory()
        self.password = self._connector.password
        self.label = self._connector.label
        self.timeout = address.timeout
        self.start_afresh()

    def can_run(self, machine: type[Machine]) -> bool:
        return machine in script.MACHINES

    def prepare(self, steps: Sequence[Step], mode: str) -> Request:
        return request_for(steps, mode)

    def connect(self) -> None:
        self.close()
        try:
            self._connection = connection = self._connector.connect()
            self._replicas.follow(connection, at_once=True)
            connection.send_command("SCRIPT", "LOAD", script.source())
            self._script = connection.read_response()
        except Exception as error:
            self._require_rights(error)
            raise
        self._prefix = self._connector.prefix.encode()
        self._own_keys = [self._prefix + key.encode() for key in (self._receipt, MARK, _EXPIRIES)]
        self._checked_at = -math.inf
        self.is_connected = True

    def send(self, number: int, requests: Sequence[Request]) -> list[Any]:
        self._write(number, requests)
        outcomes = self._read(number, requests)
        assert outcomes is not None
        return outcomes

    def start(self, number: int, request: Request) -> bool:
        # A key's result may be large, and reading it would block until all of it had come.
        is_small = len(request.text) + sum(map(len, request.keys)) < _FITS_THE_BUFFER
        may_block = self._replicas.may_block or (request.is_exact and self._is_checkup_due())
        if is_small and not may_block and request.steps[0].operation is not Claim.bid:
            self._write(number, [request])
            self._is_reply_due = self.is_connected = True
        return self._is_reply_due

    def has_reply(self) -> bool:
        self.is_connected = False
        has_reply = self._is_reply_due and self._connection.can_read(0)
        self.is_connected = self._is_reply_due
        return bool(has_reply)

    def recall(self, number: int, requests: Sequence[Request]) -> list[Any] | None:
        if not self._is_reply_due:
            self._write(number, ())
        return self._read(number, requests)

    def keys(self, prefix: str) -> list[str]:
        connection, cursor = None, b""
        found: set[bytes] = set()
        try:
            connection, ours = self._connector.connect(), self._connector.prefix
            pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", ours + prefix).encode() + b"*"
            while cursor != b"0":
                connection.send_command("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", 1000)
                cursor, keys = connection.read_response()
                found.update(keys)
            connection.send_command("TIME")
            now = connection.read_response()[0]
            connection.send_command("ZRANGEBYSCORE", ours + _EXPIRIES, "-inf", now)
            for key in found.intersection(connection.read_response()):
                connection.send_command("PTTL", key)
                if connection.read_response() < 0:  # It has expired, and is yet to be swept.
                    found.remove(key)
        except Exception as error:
            self._require_rights(error)
            raise
        finally:
            if connection is not None:
                connection.disconnect()
        names = (key.decode().removeprefix(ours) for key in found)
        return sorted(name for name in names if not name.startswith("~"))

    def close(self) -> None:
        self.is_connected = self._is_reply_due = False
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()

    def start_afresh(self) -> None:
        self.close()  # redis-py shuts a socket down only in the process that opened it.
        self._receipt = RECEIPT + unique_id()
        self._memory.written = 0

    def _is_checkup_due(self) -> bool:
        return monotonic() > self._checked_at + _CHECKUP_EVERY

    def _write(self, number: int, requests: Sequence[Request]) -> None:
        keys, texts, prefix = self._own_keys.copy(), [], self._prefix
        size, is_exact = 0, False
        for request in requests:
            for key in request.keys:
                keys.append(prefix + key)
            texts.append(request.text)
            is_exact = is_exact or request.is_exact
            if (size := size + len(request.text)) > BATCH_BYTES:
                break
        memory = self._memory
        # Limiters alone need it only once, to clear away the receipts of processes that are gone.
        is_checkup = self._is_checkup_due() if is_exact else self._checked_at == -math.inf
        header = _header(number, is_checkup, memory.seen_at, memory.written, memory.written_at)
        header += memory.id.encode()
        connection, self.is_connected = self._connection, False
        if self._replicas.has_sentinel:
            self._replicas.follow(connection)
        command = connection.pack_command(
            b"EVALSHA", self._script, b"%d" % len(keys), *keys, header, *texts
        )
        connection.send_packed_command(command, check_health=False)

    def _read(self, number: int, requests: Sequence[Request]) -> list[Any] | None:
        self.is_connected = self._is_reply_due = False
        try:
            answers = _from_json(self._connection.read_response().decode("utf-8", "replace"))[0]
            if answers is not None:
                now = answers[0] + answers[1] / 1e6
                if answers[2] or self._memory.id:
                    self._take_news(answers[2], now, number, requests)
        except Exception as error:
            self._require_rights(error)
            raise
        self.is_connected = True
        if answers is None:
            return None
        return [
            self._problem(answer)
            if type(answer) is dict
            else (now, asked.replies_in(answer), False)
            for asked, answer in zip(requests, answers[3:], strict=False)
        ]

    def _take_news(self, news: Any, now: float, number: int, requests: Sequence[Request]) -> None:
        """The news is whether exact states were written. It says more if there is more to say."""
        memory = self._memory
        mark: Mark | None
        if type(news) is list:
            has_written, replicas, is_fit, *fields = news
            mark = Mark(*fields)
            if replicas >= 0:
                self._replicas.connected = replicas
            if replicas >= 0 or not is_fit:  # One that is unfit is checked with each exact batch.
                self._checked_at = monotonic() - (0 if is_fit else 2 * _CHECKUP_EVERY)
        else:
            has_written, mark = news, None
        if has_written and self._replicas.may_block:
            self._replicas.confirm(self._connection)
        if has_written or any(request.is_exact for request in requests):
            memory.note(mark or Mark(memory.id), now, number if has_written else 0)

    def _require_rights(self, error: Exception) -> None:
        if is_denial(error):
            raise self._denied(self.explain(error)) from None

    def _denied(self, reason: str) -> ConfigurationError:
        return ConfigurationError(
            f"{self.label} denies a command ({reason}); the store's user needs the ACL rules "
            f"`~{self._connector.prefix}* {_COMMANDS}`, and no rename-command may hide those"
        )

    def _problem(self, answer: dict[str, Any]) -> Exception:
        if (policy := answer.get("policy")) == "unknown":
            return self._denied("INFO, which shows its maxmemory-policy")
        if policy:
            return ConfigurationError(
                f"{self.label} has maxmemory-policy {policy}, so it may evict spend, at-most-once "
                "keys and approvals; set maxmemory-policy to noeviction or a volatile-* policy"
            )
        if policy is not None:
            return DataLost()
        if "error" in answer:
            return ConfigurationError(f"{self.label} could not run an operation: {answer['error']}")
        is_newer = answer["format"] > FORMAT
        return self.too_new(answer["format"]) if is_newer else self.unreadable(answer["key"])
