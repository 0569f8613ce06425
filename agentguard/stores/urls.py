"""Reads a store's URL. No message repeats the URL, since it may hold a password."""

import os
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, urlencode

from agentguard.core import settings
from agentguard.errors import ConfigurationError

REDIS_SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "unix": "unix",
    "valkey": "redis",
    "valkeys": "rediss",
}
_POSTGRES_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
_DAY = 86_400


class Address(NamedTuple):
    """Where a store is, and its options. Equal addresses are one store.

    Attributes:
        kind: `"sqlite"`, `"postgres"` or `"redis"`.
        place: An absolute path, a URL without our options, or a client's connection pool.
        timeout: Seconds that a call waits for the store.
        lease: Seconds after which a worker that has gone silent loses what it holds.
        prefix: Starts every key in Redis or Postgres.
    """

    kind: str
    place: Any
    timeout: float = 1.0
    lease: float = 15.0
    prefix: str = "agentguard:"

    def __repr__(self) -> str:
        return f"Address({self.kind!r})"


def address_of(target: Any) -> Address:
    if isinstance(target, Address):
        return target
    if isinstance(target, str):
        return _parse(target.strip())
    if node := getattr(target, "get_default_node", lambda: None)():  # A client of a cluster.
        target = getattr(node, "redis_connection", None) or target
    if hasattr(pool := getattr(target, "connection_pool", None), "connection_kwargs"):
        return Address("redis", pool)
    raise settings.invalid(
        "store", "a URL, or a client of Redis (for a cluster, a sync one)", target
    )


def _parse(url: str) -> Address:
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower() if separator else ""
    place, _, query = rest.partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    ours: dict[str, Any] = {
        name: _seconds(name, options.pop(name)) for name in ("timeout", "lease") if name in options
    }
    if scheme == "sqlite":
        if options:
            raise settings.unknown_option("a SQLite URL", min(options), ("timeout", "lease"))
        # Writers take turns at the file, so a healthy wait is longer than one for Redis.
        ours.setdefault("timeout", 2.0)
        return Address("sqlite", _path_of(place), **ours)
    is_postgres = scheme in _POSTGRES_SCHEMES
    if not (is_postgres or scheme in REDIS_SCHEMES):
        raise ConfigurationError(
            "store must be a URL such as 'sqlite:///guard.db', 'redis://localhost:6379/0', "
            "'postgresql://localhost/app' or 'memory://'"
        )
    if "#" in rest or any("@" in part for part in options) or "@" in place.partition("/")[2]:
        raise ConfigurationError(
            "the store's URL cannot be read; in a password, write / as %2F, ? as %3F and # as %23"
        )
    if "prefix" in options:
        ours["prefix"] = settings.text("prefix", options.pop("prefix")).removesuffix(":") + ":"
    theirs = urlencode(sorted(options.items()), quote_via=quote)
    if is_postgres:
        ours.setdefault("timeout", 2.0)
        return Address("postgres", f"postgresql://{place}?{theirs}", **ours)
    return Address("redis", f"{REDIS_SCHEMES[scheme]}://{place.rstrip('/')}?{theirs}", **ours)


def _path_of(place: str) -> str:
    if not place.startswith("/") or place[1:] in ("", ":memory:") or "\0" in place:
        raise ConfigurationError(
            "a SQLite URL names a file: 'sqlite:///guard.db' in the working directory, or "
            "'sqlite:////var/lib/app/guard.db' by its full path"
        )
    return os.path.abspath(os.path.expanduser(place[1:]))


def _seconds(name: str, text: str) -> float:
    try:
        return settings.number(f"the store's {name}", float(text), at_most=_DAY)
    except ValueError:
        raise settings.invalid(f"the store's {name}", "a number of seconds", text) from None
