"""What type checkers must see. Each ignore below marks an error that they must report."""

# pyright: reportUnnecessaryTypeIgnoreComment=true
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

from agentguard import CircuitBreaker, Policy, guard, session


@guard
def add(a: int, b: int = 1) -> int:
    return a + b


@guard(timeout=1, circuit_breaker=CircuitBreaker(3), policy=Policy(max_retries=1))
async def search(query: str) -> list[str]:
    return [query]


def count(limit: int) -> Iterator[int]:
    yield from range(limit)


class Feed:
    @guard(max_retries=1)
    async def read(self, topic: str) -> AsyncIterator[bytes]:
        yield topic.encode()


async def use() -> None:
    assert_type(add(1, b=2), int)
    assert_type(await search("x"), list[str])
    assert_type(guard(count, timeout=1)(3), Iterator[int])
    assert_type(Feed().read("x"), AsyncIterator[bytes])
    with session() as run:
        assert_type(run.usage.cost, float)
        assert_type(run.bind(add)(1), int)
    add("one")  # type: ignore[arg-type]
    await search(text="x")  # type: ignore[call-arg]
    guard(timout=1)  # type: ignore[call-overload]
    CircuitBreaker(failure_treshold=1)  # type: ignore[call-arg]
