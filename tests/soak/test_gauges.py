import pytest

from tests.soak.gauges import GAUGES


@pytest.mark.parametrize("gauge", GAUGES, ids=lambda gauge: gauge.name)
def test_a_gauge_tells_steady_growth_from_a_plateau(gauge):
    assert not gauge.levels_off([{gauge.name: 20 + n} for n in range(120)])
    assert gauge.levels_off([{gauge.name: 20 + min(n, 30)} for n in range(120)])
