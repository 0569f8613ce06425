"""Makes redis-py connections from a URL, or like those of the user's own client."""

import contextlib
import inspect
import re
from typing import Any

from agentguard._support.signals import pass_on_signal
from agentguard.errors import ConfigurationError

try:
    import redis.connection
except ImportError:
    raise ConfigurationError("a Redis store needs redis-py; run `pip install redis`") from None

# A client's retries could apply a command twice, and the rest belongs to its own pool.
_NOT_COPIED = ("retry", "maint", "orig_", "himport", "cache", "health_check", "max_connections")
_MOVED = re.compile(r"(?:MOVED )?\d+ (\S*):(\d+)")
_DENIAL = re.compile(
    r"NOPERM|no permissions|can't (?:run|access)|ACL failure|unknown command", re.I
)
_SYNC_CLASSES = {
    cls.__name__: cls
    for cls in (redis.Connection, redis.SSLConnection, redis.UnixDomainSocketConnection)
}


class Connector:
    """Knows where the server is and how to log in.

    Attributes:
        label: Names the server, without any password.
        password: What a message must not show.
        prefix: Starts every key. In a cluster it is a hash tag, which keeps them on one shard.
    """

    def __init__(self, place: Any, timeout: float, prefix: str) -> None:
        self.prefix = prefix
        self._nodes: list[dict[str, Any]] = [{}]
        self._class, options = _from_url(place) if isinstance(place, str) else _from_pool(place)
        self._options = {k: v for k, v in options.items() if not k.startswith(_NOT_COPIED)} | {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "decode_responses": False,
            "protocol": 2,
        }
        self.password: str | None = options.get("password")
        server = f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        sentinel = getattr(place, "service_name", None)
        self.label = f"redis://{sentinel or options.get('path') or server}/{options.get('db', 0)}"
        try:
            self._class(**self._options)
        except (TypeError, redis.RedisError) as error:
            raise ConfigurationError(f"redis-py refuses the store's options: {error}") from None

    def connect(self) -> Any:
        """Return a connection to the server that holds the prefix."""
        *others, last = self._nodes
        for node in others:
            try:
                return self._connect_by_way_of(node)
            except (redis.ConnectionError, redis.TimeoutError) as error:
                pass_on_signal(error)
        return self._connect_by_way_of(last)

    def _connect_by_way_of(self, node: dict[str, Any], *, is_owner: bool = False) -> Any:
        connection = self._class(**self._options | node)
        connection.connect()  # Left to the first command, it would not ask Sentinel where to go.
        try:
            owner = self._owner(connection)
            if owner is None and "{" in self.prefix:
                self._learn_nodes(connection, node)
        except BaseException:
            connection.disconnect()
            raise
        if owner is None:
            return connection
        connection.disconnect()
        if is_owner:
            raise redis.ConnectionError("the cluster is moving the store's slot")
        return self._connect_by_way_of(owner, is_owner=True)

    def _owner(self, connection: Any) -> dict[str, Any] | None:
        """Return the node that has our keys, if it is another. Only a cluster objects here."""
        try:
            connection.send_command("MGET", *(f"{self.prefix}~{name}" for name in "abc"))
            connection.read_response()
        except redis.ResponseError as error:
            if "same slot" in str(error) and not self.prefix.startswith("{"):
                self.prefix = f"{{{self.prefix[:-1]}}}:"
                return self._owner(connection)
            if type(error).__name__ == "AskError" or not (moved := _MOVED.fullmatch(str(error))):
                raise
            return {"host": moved[1] or connection.host, "port": int(moved[2])}
        return None

    def _learn_nodes(self, connection: Any, own: dict[str, Any]) -> None:
        """Any of them can point the way once this one has gone."""
        with contextlib.suppress(redis.ResponseError):
            connection.send_command("CLUSTER", "SLOTS")
            places = {
                ((node[0] or b"").decode() or connection.host, node[1])
                for slots in connection.read_response()
                for node in slots[2:]
            }
            self._nodes = [own, *({"host": host, "port": port} for host, port in places), {}]


def is_denial(error: BaseException) -> bool:
    """Whether the server will not run a command for this user."""
    is_refusal = isinstance(error, redis.ResponseError) and _DENIAL.search(str(error))
    return bool(is_refusal) or isinstance(error, redis.exceptions.NoPermissionError)


def _from_url(url: str) -> tuple[Any, dict[str, Any]]:
    try:
        options = dict(redis.connection.parse_url(url))  # type: ignore[no-untyped-call]
    except ValueError:  # Its message may quote part of a password.
        options = None
    has_path = not url.startswith("unix") and url.partition("?")[0].count("/") > 2
    if options is None or (has_path and "db" not in options):
        raise ConfigurationError(
            "the Redis URL cannot be read; its form is redis://user:password@host:6379/0"
        )
    return options.pop("connection_class", redis.Connection), options


def _from_pool(pool: Any) -> tuple[Any, dict[str, Any]]:
    cls, options = pool.connection_class, dict(pool.connection_kwargs)
    if not inspect.iscoroutinefunction(cls.connect):
        return cls, options
    # An async connection belongs to one event loop, and the store serves them all.
    if cls.__name__ not in _SYNC_CLASSES or options.get("redis_connect_func"):
        raise ConfigurationError(
            "this async Redis client connects in a way of its own; give the store a sync client"
        )
    options.pop("parser_class", None)
    return _SYNC_CLASSES[cls.__name__], options
