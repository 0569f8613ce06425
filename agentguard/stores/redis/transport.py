"""Runs each batch as one script, on the server's clock."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from agentguard.core.errors import ConfigurationError
from agentguard.core.ids import unique_id
from agentguard.core.redaction import REDACTED
from agentguard.stores.base import Operation
from agentguard.stores.redis import script
from agentguard.stores.redis.connections import Connector
from agentguard.stores.redis.wire import Request, request_for
from agentguard.stores.transport import FORMAT, Target, Transport
from agentguard.stores.urls import Address

_RECEIPT = "~receipt:"
_from_json = json.JSONDecoder().raw_decode


class RedisTransport(Transport):
    _connection: Any

    def __init__(self, address: Address) -> None:
        self._connector = Connector(address.place, address.timeout)
        self.label = self._connector.label
        self.timeout = address.timeout
        self._prefix = address.prefix
        self._script = script.source().encode()
        self._digest = hashlib.sha1(self._script, usedforsecurity=False).hexdigest().encode()
        self.start_afresh()

    def prepare(self, target: Target, operation: Operation[Any], argument: Any) -> Request:
        return request_for(self._prefix, target, operation, argument)

    def connect(self) -> None:
        self._connection = self._connector.new()
        self._call(b"SCRIPT", b"LOAD", self._script)
        self.is_connected = True

    def send(self, number: int, requests: Sequence[Request]) -> list[Any]:
        keys = [key for request in requests for key in request.keys]
        replies = self._run(number, keys, [request.text for request in requests])
        return list(map(self._outcome, requests, replies))

    def recall(self, number: int, requests: Sequence[Request]) -> list[Any] | None:
        replies = self._run(number, [], [])
        return None if replies is None else list(map(self._outcome, requests, replies))

    def keys(self, prefix: str) -> list[str]:
        pattern = re.sub(r"[\\*?\[\]]", r"\\\g<0>", self._prefix + prefix).encode() + b"*"
        connection, cursor = self._connector.new(), b""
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
        self.is_connected = False
        if self._connection is not None:
            self._connection.disconnect()

    def start_afresh(self) -> None:
        self._connection = None
        self.is_connected = False
        self._receipt = f"{self._prefix}{_RECEIPT}{unique_id()}".encode()

    def explain(self, error: Exception) -> str:
        if password := self._connector.password:
            error = Exception(str(error).replace(str(password), REDACTED))
        return super().explain(error)

    def _run(self, number: int, keys: list[bytes], texts: list[bytes]) -> Any:
        count = b"%d" % (len(keys) + 1)
        reply = self._call(
            b"EVALSHA", self._digest, count, self._receipt, *keys, b"%d" % number, *texts
        )
        return _from_json(reply.decode())[0]

    def _call(self, *words: bytes) -> Any:
        try:
            self._connection.send_command(*words)
            return self._connection.read_response()
        except BaseException:
            # A new connection has no reply left unread, loads the script, and finds a new primary.
            self.close()
            raise

    def _outcome(self, request: Request, reply: Any) -> Any:
        if isinstance(reply, list):
            return request.read_reply(reply[0])
        if "error" in reply:
            return ConfigurationError(f"{self.label} could not run an operation: {reply['error']}")
        is_newer = reply["format"] > FORMAT
        return self.too_new(reply["format"]) if is_newer else self.unreadable(reply["key"])
