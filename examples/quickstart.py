"""Guards tools that call a flaky HTTP service on this machine, and shows each layer at work."""

import contextlib
import json
import logging
import threading
import time
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from agentguard import (
    AgentGuardError,
    Budget,
    CircuitBreaker,
    RateLimiter,
    ResponseVerifier,
    guard,
    session,
)


class FlakyWeather(BaseHTTPRequestHandler):
    """Each city misbehaves in its own way."""

    lima_has_failed = False

    def do_GET(self) -> None:
        city = self.path.strip("/")
        status, body = 200, {"city": city, "celsius": 21}
        if city == "Lima" and not FlakyWeather.lima_has_failed:
            FlakyWeather.lima_has_failed, status = True, 503
        elif city == "Cairo":
            del body["celsius"]
        elif city == "Perth":
            time.sleep(5)
        elif city == "Atlantis":
            status = 500
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args: Any) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), FlakyWeather)
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(city: str) -> Any:
    with direct.open(f"http://127.0.0.1:{server.server_port}/{city}") as response:
        return json.load(response)


@guard(
    max_retries=2,
    circuit_breaker=CircuitBreaker(failure_threshold=3, recovery_timeout=30),
    verify_response=ResponseVerifier(required_fields=["celsius"]),
    timeout=1,
    cost=0.01,
)
def weather(city: str, days: int = 1) -> dict[str, Any]:
    """Return the weather in a city."""
    return {**fetch(city), "days": days}


@guard(rate_limit=RateLimiter(calls_per_minute=2))
def radar(city: str) -> dict[str, Any]:
    """Return the rain radar, whose provider allows two calls a minute."""
    return fetch(city)


@contextlib.contextmanager
def step(title: str) -> Iterator[None]:
    print(f"\n{title}")
    try:
        yield
    except AgentGuardError as error:
        print(f"  stopped:     {type(error).__name__}: {error.message}")
        print(f"  model reads: {error.feedback}")


def show(result: object) -> None:
    print(f"  returned:    {result}")


def main() -> None:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    logging.getLogger("agentguard").setLevel(logging.ERROR)  # The steps print their errors.

    with step("1. Validation repairs days='3', and refuses days='soon'."):
        show(weather("Oslo", days="3"))
        show(weather("Oslo", days="soon"))

    with step("2. Verification rejects a 200 response that has lost a field."):
        show(weather("Cairo"))

    with step("3. The timeout frees the caller from a request that hangs."):
        show(weather("Perth"))

    with step("4. The rate limiter allows two calls a minute."):
        for _ in range(3):
            show(radar("Oslo"))

    with step("5. A budget of $0.02 pays for two calls."), session(budget=Budget(max_cost=0.02)):
        for _ in range(3):
            show(weather("Oslo"))

    with step("6. A retry gets past one 503. After three failures in a row, the circuit opens."):
        show(weather("Lima"))
        with contextlib.suppress(OSError):
            weather("Atlantis")
        show(weather("Oslo"))


if __name__ == "__main__":
    main()
