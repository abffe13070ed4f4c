import numpy as np
import pytest
from matplotlib.figure import Figure

import energy_models as em


@pytest.mark.slow
def test_the_classical_network_fails_past_a_load_of_0_138():
    curve = em.analysis.capacity_curve(1000, [100, 138, 200], sets=1, separation="classical", steps=200)
    low, critical, high = curve.overlap[:, 0]
    assert low > 0.99
    assert critical > 0.9
    assert high < 0.5


@pytest.mark.slow
def test_a_cubic_memory_holds_as_many_as_its_law_says():
    curve = em.analysis.capacity_curve(100, [180, 360, 720, 1440], starts=100, separation="polynomial", steps=1)
    np.testing.assert_allclose(curve.exact.mean(1), [1.0, 0.87, 0.2, 0.0], atol=0.08)


@pytest.mark.slow
def test_basins_end_before_half_the_bits_and_are_drawn():
    curve = em.analysis.basin_curve(64, 20, [0.1, 0.5], starts=20, beta=1.0, steps=3)
    assert (curve.exact[0] == 1).all()
    assert (curve.exact[1] < 0.2).all()
    ax = em.plot.recall({"softmax": curve}, measure="exact", ax=Figure().add_subplot())
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), curve.exact.mean(1))
