"""Times rivals in short interleaved rounds, so that a busy machine slows them all alike."""

import asyncio
import time


def time_sync(function, calls, args=(1, 2), kwargs=None):
    """Return a function that times one round, in microseconds for each call."""
    kwargs = kwargs or {}

    def one_round():
        began = time.perf_counter()
        for _ in range(calls):
            function(*args, **kwargs)
        return (time.perf_counter() - began) / calls * 1e6

    return one_round


def time_async(function, calls, args=(1, 2), kwargs=None):
    kwargs = kwargs or {}

    async def one_round():
        began = time.perf_counter()
        for _ in range(calls):
            await function(*args, **kwargs)
        return (time.perf_counter() - began) / calls * 1e6

    return lambda: asyncio.run(one_round())


def best_of(rounds, *rivals):
    """Return each rival's fastest round. Noise only ever adds time."""
    results = [[rival() for rival in rivals] for _ in range(rounds)]
    return [min(times) for times in zip(*results, strict=True)]
