"""Makes redis-py connections from a URL, or like those of the user's own client."""

import inspect
from typing import Any

from agentguard.errors import ConfigurationError

try:
    import redis.connection
except ImportError:
    raise ConfigurationError("a Redis store needs redis-py; run `pip install redis`") from None

# A client's retries could apply a command twice, and the rest belongs to its own pool.
_NOT_COPIED = ("retry", "maint", "orig_", "himport", "cache", "health_check", "max_connections")
_SYNC_CLASSES = {
    cls.__name__: cls
    for cls in (redis.Connection, redis.SSLConnection, redis.UnixDomainSocketConnection)
}


class Connector:
    """Knows where the server is and how to log in.

    Attributes:
        label: Names the server, without any password.
        password: What a message must not show.
    """

    def __init__(self, place: Any, timeout: float) -> None:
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
        connection = self._class(**self._options)
        connection.connect()  # Left to the first command, it would not ask Sentinel where to go.
        return connection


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
