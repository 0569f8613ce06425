import bisect
import random
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentguard.algorithms.buckets import (
    MODEL_TOKENS,
    PER_MINUTE,
    PER_SECOND,
    Buckets,
    demand_of,
    even,
    window,
)

SIZES = st.integers(1, 5)
REFILLS = st.sampled_from([0.125, 1.0, 4.0])
STEPS = st.lists(st.tuples(st.sampled_from([0, 0, 0.125, 0.5, 3]), st.integers(0, 10)), max_size=60)


@given(SIZES, REFILLS, SIZES, REFILLS, STEPS)
def test_agrees_with_exact_buckets_and_never_passes_burst_plus_rate(a, a_rate, b, b_rate, steps):
    rates = even(PER_SECOND, a, a_rate), even(PER_MINUTE, b, b_rate), even(MODEL_TOKENS, 10, 2.0)
    buckets, now, admitted = Buckets(), 0, []
    levels = {bucket: Fraction(size) for bucket, size, *_ in rates}
    for gap, tokens in steps:
        now += gap
        demand, waits = demand_of(1, tokens), [0]
        for bucket, size, refill, *_ in rates:
            levels[bucket] = min(size, levels[bucket] + Fraction(gap * refill))
            waits.append((demand[bucket] - levels[bucket]) / Fraction(refill))
        assert buckets.wait_for(now, rates, demand) == pytest.approx(max(waits))
        assert (buckets.take(now, rates, demand) or 0) == pytest.approx(max(waits))
        if not max(waits):
            levels = {bucket: level - demand[bucket] for bucket, level in levels.items()}
            admitted.append(now)
    for first, began in enumerate(admitted):
        for count, ended in enumerate(admitted[first:], 1):
            assert count <= min(a + a_rate * (ended - began), b + b_rate * (ended - began))


def test_a_clock_that_is_set_back_refills_nothing():
    buckets, rates = Buckets(), (even(PER_SECOND, 1, 1.0),)
    assert buckets.take(100, rates, demand_of(1, 0)) is None
    assert buckets.take(50, rates, demand_of(1, 0)) == 1


@pytest.mark.parametrize("count", [1, 7, 128, 129, 1000])
def test_no_stretch_of_a_period_has_more_than_the_count_and_little_is_wasted(count):
    rng, buckets, rates = random.Random(count), Buckets(), (window(PER_MINUTE, count, 60),)
    now, admitted = 0.0, []
    while now < 600:
        now += rng.expovariate(count / 10)
        in_window = len(admitted) - bisect.bisect_right(admitted, now - 60)
        if buckets.take(now, rates, demand_of(1, 0)) is None:
            assert in_window < count
            admitted.append(now)
        else:
            assert in_window >= count - count // 129 - (count > 128)
        assert len(buckets.slices[PER_MINUTE]) <= 2 * 320


def test_a_large_count_needs_few_slices():
    buckets, rates = Buckets(), (window(PER_MINUTE, 10**9, 60),)
    for step in range(50_000):
        assert buckets.take(step / 300, rates, demand_of(1, 0)) is None
    assert len(buckets.slices[PER_MINUTE]) <= 2 * 12
    assert 18_000 <= buckets.used[PER_MINUTE] <= 19_801


def test_unused_tokens_go_back_to_the_moment_that_reserved_them():
    buckets, rates = Buckets(), (window(MODEL_TOKENS, 1000, 60),)
    buckets.take(0, rates, demand_of(0, 600))
    buckets.take(30, rates, demand_of(0, 400))
    buckets.give_back(40, rates, (demand_of(0, 500), 0))
    assert buckets.wait_for(61, rates, demand_of(0, 600)) == 0
    buckets.give_back(61, rates, (demand_of(0, 100), 0))
    assert buckets.wait_for(61, rates, demand_of(0, 601)) == 29
