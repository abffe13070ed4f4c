import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import energy_models as em
from energy_models.analysis import barrier
from tests.analysis import known

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_muller_brown_by_way_of_its_third_minimum(compilations):
    found = barrier(known.muller_brown, *known.MINIMA[:2])
    assert found.converged
    np.testing.assert_allclose(found.saddle, known.SADDLES[0], atol=2e-3)
    heights = known.SADDLE_ENERGIES[0] - known.MINIMUM_ENERGIES[:2]
    np.testing.assert_allclose([found.forward, found.backward], heights, rtol=1e-4)
    (dip,) = found.minima
    np.testing.assert_allclose(found.path[dip], known.MINIMA[2], atol=0.06)

    with compilations() as seen:
        second = barrier(known.muller_brown, known.MINIMA[2], known.MINIMA[1])
    assert not seen
    assert (second.converged, len(second.minima)) == (True, 0)
    assert second.forward == pytest.approx(known.SADDLE_ENERGIES[1] - known.MINIMUM_ENERGIES[2], rel=1e-3)
    assert not barrier(known.muller_brown, *known.MINIMA[:2], tol=1e-12).converged


def test_a_double_well_of_any_height_in_a_pytree_with_a_clamp():
    def energy(g, height):
        return known.double_well(jnp.stack([g["x"], g["y"][0]]), height * g["y"][1])

    def between(start, end, height=1.0):
        states = ({"x": x, "y": np.array([0, y])} for x, y in (start, end))
        return barrier(energy, *states, args=(height,), clamp={"x": False, "y": np.array([False, True])}, images=12)

    for height in (0.1, 100.0):
        found = between((-1.0, 2.0), (1.0, 2.0), height)
        assert found.converged
        assert (found.forward, found.backward) == pytest.approx((2 * height, 2 * height), rel=1e-4)
        assert (found.path["y"][:, 1] == 2).all()
    downhill = between((0.5, 2.0), (1.0, 2.0))
    assert (downhill.forward, downhill.backward) == pytest.approx((0, 1.125))
    for end, message in [((1.0, 3.0), "agree where clamp"), ((-1.0, 2.0), "same state"), ((np.nan, 2.0), "finite")]:
        with pytest.raises(ValueError, match=message):
            between((-1.0, 2.0), end)


def test_a_modern_hopfield_net():
    answers = known.hopfield_answers()
    found = barrier(known.hopfield, *answers["minima"])
    assert (found.converged, found.forward) == pytest.approx((True, answers["barrier"]), rel=1e-4)


@pytest.mark.slow
def test_with_decay_the_path_goes_round_a_summit():
    # Two independent units: the straight line flips both at once, over twice the barrier.
    m = optimize.brentq(lambda m: m - np.tanh(2 * m), 0.1, 1)
    depth = np.log(np.cosh(2 * m)) / 2 - m**2 / 2
    tanh = em.hopfield.lagrangians.tanh(2.0)
    found = barrier(lambda g: -g @ g / 2, np.full(2, m), np.full(2, -m), activation=tanh, decay=True)
    assert (found.converged, found.forward, len(found.minima)) == pytest.approx((True, depth, 1), rel=1e-4)


def test_under_layer_norm_the_path_joins_opposite_poles_on_the_sphere():
    axes = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]], np.float32)

    def energy(g):
        return -jnp.sum(np.array([3, 2, 1]) * (axes @ g / 4) ** 2)

    found = barrier(energy, 500 * axes[0] + 7, -axes[0], activation=em.LayerNorm())
    assert (found.converged, found.forward, found.backward) == pytest.approx((True, 1, 1), rel=1e-4)
    assert abs(found.saddle @ axes[1]) == pytest.approx(4, rel=1e-4)
    np.testing.assert_allclose([found.path.mean(1), found.path.std(1) - 1], 0, atol=1e-5)
    assert found.distance[-1] == pytest.approx(2 * np.pi, rel=0.01)


def test_mistakes():
    with pytest.raises(ValueError, match=r"same shapes, got \(2,\) and \(3,\)"):
        barrier(jnp.sum, np.ones(2), np.ones(3))
    with pytest.raises(ValueError, match="images must be at least 3"):
        barrier(jnp.sum, np.ones(2), np.zeros(2), images=2)
