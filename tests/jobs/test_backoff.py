from datetime import timedelta
from types import SimpleNamespace

import pytest

from queue_runtime import Constant, Exponential, InvalidInput, Linear


def delays(backoff, *attempts):
    return [backoff(SimpleNamespace(attempt=attempt), ValueError()) for attempt in attempts]


def test_curves_grow_to_their_cap():
    assert delays(Exponential(2, cap=60, jitter=0), 1, 2, 3, 6, 2**31) == [2, 4, 8, 60, 60]
    assert delays(Linear(timedelta(seconds=5), cap=12), 1, 2, 3) == [5, 10, 12]
    assert delays(Constant(7), 1, 100) == [7, 7]


def test_jitter_spreads_delays_without_passing_the_cap():
    spread = set(delays(Exponential(), *[50] * 100))
    assert len(spread) > 90
    assert 3240 <= min(spread) <= max(spread) <= 3600


@pytest.mark.parametrize(
    "make", [lambda: Constant(-1), lambda: Linear("1"), lambda: Exponential(jitter=2)]
)
def test_a_bad_curve_is_refused_where_it_is_written(make):
    with pytest.raises(InvalidInput):
        make()
