import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from despina.engine.statistics.counters import BOUNDS
from despina.engine.statistics.distribution import BACKLOG, Distribution, Window

SECOND = 10**9
durations = st.one_of(st.integers(0, 1000 * SECOND), st.sampled_from(BOUNDS))


@given(st.lists(st.tuples(durations, st.integers(1, 300))))
def test_a_histogram_counts_exactly_and_holds_little(observations):
    distribution = Distribution(BOUNDS)
    for duration, times in observations:
        distribution.add(duration, times)
        assert len(distribution.fresh) <= BACKLOG
    assert distribution.count == sum(times for _, times in observations)
    assert distribution.total == sum(duration * times for duration, times in observations)
    assert distribution.cumulative() == [
        sum(times for duration, times in observations if duration <= bound) for bound in (*BOUNDS, math.inf)
    ]


@given(st.lists(durations, min_size=1), st.floats(0, 1))
def test_a_quantile_is_within_half_a_percent(observed, quantile):
    window = Window()
    window.add(np.array(observed), 0)
    exact = sorted(observed)[max(math.ceil(quantile * len(observed)) - 1, 0)] // 1000
    assert window.quantiles([quantile], 0) == [pytest.approx(exact, rel=0.005)]


def test_quantiles_forget_after_a_minute():
    window = Window()
    window.add(np.array([9000]), 0)
    window.add(np.array([2000]), 40 * SECOND)
    assert window.quantiles([0, 1], 47 * SECOND) == [2, 9]
    assert window.quantiles([0, 1], 60 * SECOND) == [2, 2]
    assert math.isnan(*window.quantiles([1], 100 * SECOND))
