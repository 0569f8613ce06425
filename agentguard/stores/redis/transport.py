"""Runs each batch as one script, on the server's clock, over a connection of redis-py's."""

import json
import re
from collections.abc import Sequence
from typing import Any

from agentguard._support.ids import unique_id
from agentguard._support.redaction import REDACTED
from agentguard.algorithms.claim import Claim
from agentguard.algorithms.machine import Machine
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Step
from agentguard.stores.redis import script
from agentguard.stores.redis.connections import Connector
from agentguard.stores.redis.wire import Request, request_for
from agentguard.stores.transport import FORMAT, Transport
from agentguard.stores.urls import Address

_RECEIPT = "~receipt:"
_FITS_THE_BUFFER = 4096
_from_json = json.JSONDecoder().raw_decode


class RedisTransport(Transport):
    """`is_connected` is false during an exchange, so one that is cut short is never continued.

    A new connection has no reply left unread, loads the script again, and finds a new primary.
    """

    _connection: Any = None

    def __init__(self, address: Address) -> None:
        self._connector = Connector(address.place, address.timeout)
        self.label = self._connector.label
        self.timeout = address.timeout
        self._prefix = address.prefix
        self.start_afresh()

    def can_run(self, machine: type[Machine]) -> bool:
        return machine in script.MACHINES

    def prepare(self, steps: Sequence[Step], mode: str) -> Request:
        return request_for(self._prefix, steps, mode)

    def connect(self) -> None:
        self.close()
        self._connection = connection = self._connector.connect()
        connection.send_command("SCRIPT", "LOAD", script.source())
        self._script = connection.read_response()
        self.is_connected = True

    def send(self, number: int, requests: Sequence[Request]) -> list[Any]:
        self._write(number, requests)
        outcomes = self._read(requests)
        assert outcomes is not None
        return outcomes

    def start(self, number: int, request: Request) -> bool:
        # A key's result may be large, and reading it would block until all of it had come.
        is_small = len(request.text) + sum(map(len, request.keys)) < _FITS_THE_BUFFER
        if is_small and request.steps[0].operation is not Claim.bid:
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
        return self._read(requests)

    def keys(self, prefix: str) -> list[str]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix + prefix).encode() + b"*"
        connection, cursor = self._connector.connect(), b""
        found: set[str] = set()
        try:
            while cursor != b"0":
                connection.send_command("SCAN", cursor or b"0", "MATCH", pattern, "COUNT", 1000)
                cursor, keys = connection.read_response()
                found.update(key.decode().removeprefix(self._prefix) for key in keys)
        finally:
            connection.disconnect()
        return sorted(key for key in found if not key.startswith(_RECEIPT))

    def close(self) -> None:
        self.is_connected = self._is_reply_due = False
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.disconnect()

    def start_afresh(self) -> None:
        self.close()  # redis-py shuts a socket down only in the process that opened it.
        self._receipt = f"{self._prefix}{_RECEIPT}{unique_id()}".encode()

    def explain(self, error: Exception) -> str:
        if password := self._connector.password:
            error = Exception(str(error).replace(str(password), REDACTED))
        return super().explain(error)

    def _write(self, number: int, requests: Sequence[Request]) -> None:
        keys, texts = [self._receipt], [b"%d" % number]
        for request in requests:
            keys += request.keys
            texts.append(request.text)
        connection, self.is_connected = self._connection, False
        command = connection.pack_command(
            b"EVALSHA", self._script, b"%d" % len(keys), *keys, *texts
        )
        connection.send_packed_command(command, check_health=False)

    def _read(self, requests: Sequence[Request]) -> list[Any] | None:
        self.is_connected = self._is_reply_due = False
        answers = _from_json(self._connection.read_response().decode("utf-8", "replace"))[0]
        self.is_connected = True
        if answers is None:
            return None
        now = answers[0] + answers[1] / 1e6
        return [
            self._problem(answer)
            if type(answer) is dict
            else (now, asked.replies_in(answer), False)
            for asked, answer in zip(requests, answers[2:], strict=True)
        ]

    def _problem(self, answer: dict[str, Any]) -> ConfigurationError:
        if "error" in answer:
            return ConfigurationError(f"{self.label} could not run an operation: {answer['error']}")
        is_newer = answer["format"] > FORMAT
        return self.too_new(answer["format"]) if is_newer else self.unreadable(answer["key"])
