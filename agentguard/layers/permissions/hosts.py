"""The rule for URLs. It reads their text alone, and only a form that all parsers read alike."""

import re
from typing import Any

from agentguard.errors import ConfigurationError
from agentguard.kit import ToolCall, settings
from agentguard.layers.permissions.rules import Breach, Rule

_MAX_LENGTH = 65_536
_SCHEME = r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]{0,30})://"
_HOST = r"(?P<host>(?:[\w-]{1,63}\.){0,126}[\w-]{1,63}|\[[0-9A-Fa-f:.]{2,45}\])"
_URL = re.compile(rf"{_SCHEME}{_HOST}(?::(?P<port>[0-9]{{1,5}}))?(?:[/?#][^\x00-\x1f\x7f]*)?")
_PATTERN = re.compile(rf"(?:{_SCHEME})?(?P<any>\*\.)?{_HOST}(?::(?P<port>[0-9]{{1,5}}|\*))?/?")
_NUMERIC_END = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)$")
_USUAL_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ftp": 21}


class Hosts(Rule):
    """Passes a URL whose scheme, host and port fit one of these patterns.

    A pattern is a host such as `example.com`, or `*.example.com` for all of its subdomains. It may
    have a scheme, and a port or `:*`. By default they are http or https, on the usual port.
    """

    def __init__(self, *patterns: str) -> None:
        if not patterns:
            raise ConfigurationError("Hosts needs at least one pattern")
        self.patterns = patterns
        self._allowed = {place for pattern in patterns for place in _places_of(pattern)}

    async def judge(self, call: ToolCall, value: Any, sent: Any) -> Any:
        text = value if isinstance(value, str) else str(value)
        url = _URL.fullmatch(text) if len(text) <= _MAX_LENGTH else None
        if url is None or (host := _canonical(url["host"])) is None:
            return Breach(value, "is not a plain URL of the form https://host/path")
        scheme = url["scheme"].lower()
        port = int(url["port"]) if url["port"] else _USUAL_PORTS.get(scheme)
        allowed = self._allowed
        while (scheme, host, port) not in allowed and (scheme, host, "*") not in allowed:
            if (dot := host.find(".", 1)) < 0:
                return Breach(value, "is not at one of the sites that are allowed")
            host = host[dot:]
        return value

    def __repr__(self) -> str:
        return f"Hosts({', '.join(map(repr, self.patterns))})"


def _places_of(pattern: Any) -> list[tuple[str, str, int | str | None]]:
    """A host that starts with a dot stands for its subdomains."""
    parts = _PATTERN.fullmatch(pattern) if isinstance(pattern, str) else None
    host = parts and _canonical(parts["host"])
    if not (parts and host) or (parts["any"] and _is_an_address(host)):
        example = "like 'example.com', '*.example.com' or 'http://localhost:8000', with no path"
        raise settings.invalid("each pattern of Hosts", example, pattern)
    port = parts["port"] if parts["port"] in (None, "*") else int(parts["port"])
    return [
        (
            scheme,
            "." * bool(parts["any"]) + host,
            _USUAL_PORTS.get(scheme) if port is None else port,
        )
        for scheme in ([parts["scheme"].lower()] if parts["scheme"] else ["http", "https"])
    ]


def _canonical(host: str) -> str | None:
    """Return the one spelling of a host, or None if parsers or resolvers may differ over it."""
    try:
        if not host.isascii():
            # The two standards for such names agree only where neither changes a character.
            encoded = host.encode("idna").lower()
            is_unchanged = encoded.decode("idna") == host.lower() and not host.lower().isascii()
            return encoded.decode() if is_unchanged else None
        if not _is_an_address(host := host.lower()):
            return host
        import ipaddress

        if host.startswith("["):
            return f"[{ipaddress.IPv6Address(host[1:-1])}]"
        return str(ipaddress.IPv4Address(host))  # It refuses octal, hexadecimal and short forms.
    except ValueError:
        return None


def _is_an_address(host: str) -> bool:
    return host.startswith("[") or _NUMERIC_END.search(host) is not None
