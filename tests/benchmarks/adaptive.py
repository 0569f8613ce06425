"""50 callers and a hidden limit that halves, then doubles: `python -m tests.benchmarks.adaptive`.

Time is simulated. botocore's adaptive mode runs beside ours, if it is installed.
"""

import argparse
import asyncio
import collections
import functools
import importlib.util
import logging
import math
import random
import selectors
import types

from agentguard import RateLimiter, guard
from agentguard.core.runtime import RUNTIME, Clock

CALLERS = 50
KINDS = ("token bucket", "fixed window", "sliding window")


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Skips ahead whenever it would sleep."""

    def __init__(self):
        self.now = 1000.0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def _skip(self, seconds):
        self.now += seconds
        return []

    def time(self):
        return self.now


class Throttled(Exception):
    status_code = 429

    def __init__(self, retry_after):
        self.headers = {"retry-after": str(retry_after)} if retry_after else {}
        self.response = types.SimpleNamespace(status_code=429, headers=self.headers)


class Service:
    """Serves `limit` a second, then half of that, then `limit` again, each for `phase` seconds."""

    def __init__(self, kind, limit, phase, retry_after, seed):
        self.kind, self.limit, self.phase, self.retry_after = kind, limit, phase, retry_after
        self.served = self.throttled = 0
        self._random, self._recent = random.Random(seed), collections.deque()
        self._tokens, self._filled_at = limit, 0.0

    async def request(self):
        await asyncio.sleep(self._random.uniform(0.005, 0.03))
        now = asyncio.get_running_loop().time() - 1000
        is_admitted = self._admits(now, self.limit / (2 if now // self.phase == 1 else 1))
        if now < 3 * self.phase:
            self.served += is_admitted
            self.throttled += not is_admitted
        await asyncio.sleep(self._random.uniform(0.005, 0.1 if is_admitted else 0.03))
        if not is_admitted:
            raise Throttled(self.retry_after)

    def _admits(self, now, limit):
        if self.kind == "token bucket":
            self._tokens = min(limit, self._tokens + (now - self._filled_at) * limit)
            self._filled_at, is_admitted = now, self._tokens >= 1
            self._tokens -= is_admitted
            return is_admitted
        start = math.floor(now) if self.kind == "fixed window" else now - 1
        while self._recent and self._recent[0] < start:
            self._recent.popleft()
        if is_admitted := len(self._recent) < limit:
            self._recent.append(now)
        return is_admitted


def ours(service, loop):
    return guard(service.request, rate_limit=RateLimiter(adaptive=True, max_wait=3600))


def botocores(service, loop):
    """Its own limiter. Only the wait for a token, which would block a thread, is made async."""
    from botocore.exceptions import CapacityNotAvailableError
    from botocore.retries import adaptive, bucket, throttling

    clock, turn = types.SimpleNamespace(current_time=loop.time), asyncio.Lock()
    tokens = bucket.TokenBucket(max_rate=1, clock=clock)
    limiter = adaptive.ClientRateLimiter(
        throttling.CubicCalculator(starting_max_rate=0, start_time=loop.time()),
        adaptive.RateClocker(clock),
        tokens,
        types.SimpleNamespace(is_throttling_error=lambda is_throttled: is_throttled),
        clock,
    )
    tokens.acquire = functools.partial(tokens.acquire, block=False)

    async def request():
        async with turn:
            while True:
                try:
                    limiter.on_sending_request(None)
                    break
                except CapacityNotAvailableError:
                    await asyncio.sleep(
                        max(1e-4, (1 - tokens.available_capacity) / tokens.max_rate)
                    )
        try:
            await service.request()
        except Throttled:
            limiter.on_receiving_response(is_throttled=True)
        else:
            limiter.on_receiving_response(is_throttled=False)

    return request


def measure(client, kind, limit, phase, retry_after, seed=0):
    """Return the share of the capacity that was used, and of the requests that were throttled."""
    service = Service(kind, limit, phase, retry_after, seed)

    async def caller(request, loop):
        while loop.time() < 1000 + 3 * phase:
            try:
                await request()
            except Throttled:
                continue

    async def run(loop):
        request = client(service, loop)
        await asyncio.gather(*(caller(request, loop) for _ in range(CALLERS)))

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        loop = runner.get_loop()
        with RUNTIME.swapped(clock=Clock(loop.time, loop.time, loop.time)):
            runner.run(run(loop))
    capacity = 2.5 * limit * phase
    return service.served / capacity, service.throttled / (service.served + service.throttled)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=80, help="calls a second, at first")
    parser.add_argument("--phase", type=float, default=90, help="seconds of each limit")
    parser.add_argument("--seed", type=int, default=7)
    options = parser.parse_args()
    logging.disable()
    clients = [ours, botocores] if importlib.util.find_spec("botocore") else [ours]
    print("Capacity used and requests throttled:", ", ".join(each.__name__ for each in clients))
    for kind in KINDS:
        for retry_after in (0, 1):
            terms = kind, options.limit, options.phase, retry_after, options.seed
            figures = ["{:7.1%}{:7.1%}".format(*measure(client, *terms)) for client in clients]
            print(f"{kind:16}{'Retry-After: 1' if retry_after else '':16}", *figures)


if __name__ == "__main__":
    main()
