"""The script's calls and replies, on a socket that redis-py has opened and logged in.

redis-py can only read a reply by blocking, which an event loop must not do, and its general packer
and parser take a fifth of a round trip. The script needs one kind of command and one of reply.
"""

import select
import socket
from typing import Any

from agentguard.stores.commands import Outage

_CHUNK = 65_536
_FITS_THE_BUFFER = 4096


class Channel:
    def __init__(self, connection: Any, script: str) -> None:
        connection.send_command("SCRIPT", "LOAD", script)
        self._command = word(b"EVALSHA") + word(connection.read_response())
        self._connection = connection
        self._socket: socket.socket = connection._sock
        self._received = bytearray()
        self._poller: Any = None
        # With TLS, a socket that is readable may still have only part of a record.
        if type(self._socket) is socket.socket and hasattr(select, "poll"):
            self._poller = select.poll()
            self._poller.register(self._socket, select.POLLIN)

    def pack(self, key_count: int, argument_count: int, words: bytes) -> bytes:
        """Return a call of the script. `words` are its keys and arguments, each made by `word`."""
        length, count = key_count + argument_count + 3, word(b"%d" % key_count)
        return b"*%d\r\n%b%b%b" % (length, self._command, count, words)

    def is_quick(self, call: bytes) -> bool:
        """Whether this call can be written, and its reply read, without ever blocking."""
        return self._poller is not None and len(call) <= _FITS_THE_BUFFER

    def fileno(self) -> int:
        return self._socket.fileno()

    def write(self, call: bytes) -> None:
        self._socket.sendall(call)

    def poll(self) -> bool:
        """Take in what has come, and say whether that is the whole reply."""
        if self._poller.poll(0):
            self._receive()
        return self._has_reply()

    def read(self) -> str:
        while not (self._received and self._has_reply()):
            self._receive()
        head, _, body = self._received.decode("utf-8", "replace").partition("\r\n")
        self._received.clear()
        if head[0] != "$":
            raise Outage(head[1:])
        return body

    def close(self) -> None:
        self._connection.disconnect()

    def _receive(self) -> None:
        if not (data := self._socket.recv(_CHUNK)):
            raise Outage("the server closed the connection")
        self._received += data

    def _has_reply(self) -> bool:
        """A reply is an error's one line, or a length and then JSON, which has no line break."""
        data = self._received
        return data.endswith(b"\r\n") and (data[0] != ord("$") or data.find(b"\n") + 1 < len(data))


def word(data: bytes) -> bytes:
    return b"$%d\r\n%b\r\n" % (len(data), data)
