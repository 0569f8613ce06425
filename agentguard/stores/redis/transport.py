"""Runs each batch as one script, on the server's clock."""

import json
import re
from collections.abc import Sequence
from typing import Any

from agentguard._support.ids import unique_id
from agentguard._support.redaction import REDACTED
from agentguard.errors import ConfigurationError
from agentguard.stores.base import Operation
from agentguard.stores.redis import script
from agentguard.stores.redis.channel import Channel, word
from agentguard.stores.redis.connections import Connector
from agentguard.stores.redis.wire import Request, request_for
from agentguard.stores.transport import FORMAT, Target, Transport
from agentguard.stores.urls import Address

_RECEIPT = "~receipt:"
_from_json = json.JSONDecoder().raw_decode


class RedisTransport(Transport):
    _channel: Channel

    def __init__(self, address: Address) -> None:
        self._connector = Connector(address.place, address.timeout)
        self.label = self._connector.label
        self.timeout = address.timeout
        self._prefix = address.prefix
        self.start_afresh()

    def prepare(self, target: Target, operation: Operation[Any], argument: Any) -> Request:
        return request_for(self._prefix, target, operation, argument)

    def connect(self) -> None:
        connection = self._connector.connect()
        try:
            self._channel = Channel(connection, script.source())
        except BaseException:
            connection.disconnect()
            raise
        self.is_connected = True

    def send(self, number: int, requests: Sequence[Request]) -> list[Any]:
        return list(map(self._outcome, requests, self._exchange(self._pack(number, requests))))

    def start(self, number: int, requests: Sequence[Request]) -> bool:
        if self._channel.is_quick(call := self._pack(number, requests)):
            with self:
                self._channel.write(call)
                self._is_reply_due = True
        return self._is_reply_due

    def has_reply(self) -> bool:
        with self:
            return self._is_reply_due and self._channel.poll()

    def fileno(self) -> int:
        return self._channel.fileno()

    def recall(self, number: int, requests: Sequence[Request]) -> list[Any] | None:
        replies = self._exchange(None if self._is_reply_due else self._pack(number, ()))
        return None if replies is None else list(map(self._outcome, requests, replies))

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
        was_connected, self.is_connected, self._is_reply_due = self.is_connected, False, False
        if was_connected:
            self._channel.close()

    def start_afresh(self) -> None:
        self.close()  # redis-py shuts a socket down only in the process that opened it.
        self._receipt = word(f"{self._prefix}{_RECEIPT}{unique_id()}".encode())

    def explain(self, error: Exception) -> str:
        if password := self._connector.password:
            error = Exception(str(error).replace(str(password), REDACTED))
        return super().explain(error)

    def __enter__(self) -> None:
        """Any error within the block closes the connection.

        A new one has no reply left unread, loads the script again, and finds a new primary.
        """

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self.close()

    def _pack(self, number: int, requests: Sequence[Request]) -> bytes:
        key_count, words, texts = 1, [self._receipt], [word(b"%d" % number)]
        for request in requests:
            key_count += request.key_count
            words.append(request.keys)
            texts.append(request.text)
        return self._channel.pack(key_count, len(texts), b"".join(words + texts))

    def _exchange(self, call: bytes | None) -> Any:
        """Return the reply to this call, or with None, to the one that was started."""
        with self:
            if call is not None:
                self._channel.write(call)
            self._is_reply_due = False
            return _from_json(self._channel.read())[0]

    def _outcome(self, request: Request, reply: Any) -> Any:
        if not isinstance(reply, dict):
            return request.read_reply(reply)
        if "error" in reply:
            return ConfigurationError(f"{self.label} could not run an operation: {reply['error']}")
        is_newer = reply["format"] > FORMAT
        return self.too_new(reply["format"]) if is_newer else self.unreadable(reply["key"])
