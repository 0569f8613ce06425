from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentguard.algorithms.buckets import MODEL_TOKENS, PER_MINUTE, PER_SECOND, Buckets, demand_of

SIZES = st.integers(1, 5)
REFILLS = st.sampled_from([0.125, 1.0, 4.0])
STEPS = st.lists(st.tuples(st.sampled_from([0, 0, 0.125, 0.5, 3]), st.integers(0, 10)), max_size=60)


@given(SIZES, REFILLS, SIZES, REFILLS, STEPS)
def test_agrees_with_exact_buckets_and_never_passes_burst_plus_rate(a, a_rate, b, b_rate, steps):
    rates = (PER_SECOND, a, a_rate), (PER_MINUTE, b, b_rate), (MODEL_TOKENS, 10, 2.0)
    buckets, now, admitted = Buckets(), 0, []
    levels = {bucket: Fraction(size) for bucket, size, _ in rates}
    for gap, tokens in steps:
        now += gap
        demand, waits = demand_of(1, tokens), [0]
        for bucket, size, refill in rates:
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
    buckets, rates = Buckets(), ((PER_SECOND, 1, 1.0),)
    assert buckets.take(100, rates, demand_of(1, 0)) is None
    assert buckets.take(50, rates, demand_of(1, 0)) == 1
