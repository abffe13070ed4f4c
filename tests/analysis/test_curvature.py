import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize, special

import energy_models as em
from energy_models.analysis import curvature, sweep
from tests.analysis import known

pytestmark = pytest.mark.usefixtures("quick_compilation")


def ends(found):
    return np.stack([found.lowest, found.highest], -1)


def test_quadratics_get_their_spectrum_and_no_false_verdict(rng, compilations):
    axes = np.linalg.qr(rng.normal(size=(150, 150)))[0]

    def measure(spectrum, x=0.0):
        matrix = np.float32(axes * spectrum @ axes.T)
        return curvature(lambda g: g @ (matrix @ g) / 2, np.full(150, x, np.float32))

    bowl = measure(np.linspace(0.5, 20, 150))
    assert bowl.verdict == "minimum"
    assert (*ends(bowl), bowl.stable_step) == pytest.approx((0.5, 20, 0.1), rel=1e-4)
    assert abs(np.dot(bowl.lowest_direction, axes[:, 0])) == pytest.approx(1, abs=1e-4)
    assert abs(np.dot(bowl.highest_direction, axes[:, -1])) == pytest.approx(1, abs=1e-4)
    with compilations() as seen:
        assert measure(np.linspace(-1, 20, 150)).verdict == "saddle"
    assert not seen
    cap = measure(np.linspace(-3, -1, 150))
    assert (cap.verdict, cap.stable_step) == ("maximum", np.inf)
    assert measure(np.arange(150) % 3).verdict == "flat"
    assert measure(np.zeros(150)).verdict == "flat"
    assert measure(np.linspace(0.5, 20, 150), x=0.1).verdict == "not stationary"
    assert measure(np.geomspace(1e-4, 1, 150)).verdict == "not converged"
    assert measure(np.ones(150), x=np.nan).verdict == "non-finite"


@pytest.fixture(scope="module")
def at():
    """The curvature of a named energy at some states. One program serves them all, to save compiling."""
    energies = {
        "double well": lambda g: sum(known.double_well(g).values()),
        "ring": lambda g: (g[:2] @ g[:2] - 1) ** 2,
        "Müller-Brown": known.muller_brown,
        "Hopfield": known.hopfield,
    }

    def energy(g, number):
        return jax.lax.switch(number, list(energies.values()), g)

    compiled = jax.jit(lambda x, number, clamp: curvature(energy, x, args=(number,), clamp=clamp))

    def measure(name, states):
        width = np.shape(states)[1]
        padded = np.pad(np.float32(states), [(0, 0), (0, 8 - width)])
        each = [compiled(x, list(energies).index(name), np.arange(8) >= width) for x in padded]
        return jax.tree.map(lambda *fields: np.stack(fields), *each)

    return measure


def test_a_double_well(at):
    found = at("double well", [[1, 0], [0, 0]])
    assert found.verdict == ["minimum", "saddle"]
    np.testing.assert_allclose(ends(found), [[2, 8], [-4, 2]], rtol=1e-5)
    np.testing.assert_allclose(found.stable_step, [0.25, 1], rtol=1e-5)


def test_a_ring_of_minima_is_flat_from_either_side(at):
    assert at("ring", [[0.6, 0.80005], [0.6, 0.79995]]).verdict == ["flat", "flat"]


def test_muller_brown(at):
    def slope(x):
        return optimize.approx_fprime(x, known.muller_brown, 1e-7, np)

    points = np.array([optimize.root(slope, x).x for x in [*known.MINIMA, *known.SADDLES]])
    found = at("Müller-Brown", points)
    assert found.verdict == ["minimum"] * 3 + ["saddle"] * 2
    expected = np.linalg.eigvalsh(jax.jit(jax.vmap(jax.hessian(known.muller_brown)))(points))
    np.testing.assert_allclose(ends(found), expected, rtol=1e-4)
    np.testing.assert_allclose(found.stable_step, 2 / expected[:, 1], rtol=1e-4)


def test_a_modern_hopfield_net(at):
    answers = known.hopfield_answers()
    found = at("Hopfield", [answers["minima"][0], known.PATTERNS.mean(0)])
    assert found.verdict == ["minimum", "saddle"]
    np.testing.assert_allclose(ends(found), [[answers["lowest"], 1], [-1, 1]], rtol=1e-4)
    np.testing.assert_allclose(found.stable_step, 2, rtol=1e-4)


@pytest.mark.slow
def test_the_stable_step_brackets_the_observed_one_on_a_hopfield_net(rng):
    patterns = rng.choice([-1.0, 1.0], (3, 24))
    weights = np.float32(patterns.T @ patterns / 24 - 0.4 * np.eye(24))
    options = {"activation": em.hopfield.lagrangians.tanh(2.5), "decay": True}

    def energy(g):
        return -g @ (weights @ g) / 2

    rest = np.float64(patterns[0])
    for _ in range(2000):
        rest += 0.3 * (weights @ np.tanh(2.5 * rest) - rest)
    found = curvature(energy, rest, **options)
    dense = np.linalg.eigvals(np.eye(24) - weights * 2.5 / np.cosh(2.5 * rest) ** 2).real
    assert found.verdict == "minimum"
    assert tuple(ends(found)) == pytest.approx((dense.min(), dense.max()), rel=1e-4)
    assert found.stable_step < 1.5  # not just the 2 of the decay term

    nudged = rest + 0.01 * rng.normal(size=24)
    steps = float(found.stable_step) * np.array([0.99, 1.01])
    runs = sweep(lambda step: em.descend(energy, nudged, steps=2000, step=step, tol=1e-4, **options), step=steps)
    assert runs.phases.tolist() == ["converged", "rose"]


@pytest.mark.slow
def test_layers_with_clamped_and_saturated_units(rng):
    weights, state = np.float32(rng.normal(size=(60, 40)) / 3), {"v": rng.normal(size=60), "h": np.zeros(40)}
    activation = {"v": em.LayerNorm(), "h": em.hopfield.lagrangians.logistic(4.0)}
    for _ in range(2000):
        centred, hidden = state["v"] - state["v"].mean(), special.expit(4 * state["h"])
        state["h"] += 0.1 * (centred / centred.std() @ weights - state["h"])
        state["v"] += 0.1 * (weights @ hidden - state["v"])

    def measure(v, h):
        clamp = {"v": np.array(v), "h": np.broadcast_to(h, 40)}
        return curvature(lambda g: -g["v"] @ (weights @ g["h"]), state, activation=activation, decay=True, clamp=clamp)

    # The curvatures are 1 ± the singular values of √J_v W √J_h.
    basis = linalg.null_space(np.stack([np.ones(60), centred]))
    coupling = basis.T @ weights * np.sqrt(4 * hidden * (1 - hidden) / centred.std())
    for fixed in (np.arange(40) < 0, np.arange(40) < 20):
        found, strongest = measure(False, fixed), np.linalg.norm(coupling[:, ~fixed], 2)
        assert found.verdict == "minimum"
        assert tuple(ends(found)) == pytest.approx((1 - strongest, 1 + strongest), rel=1e-4)
        assert not np.asarray(found.lowest_direction["h"])[fixed].any()
    only_decay = measure(True, np.abs(state["h"]) < 6)
    assert only_decay.verdict == "minimum"
    assert (*ends(only_decay), only_decay.stable_step) == pytest.approx((1, 1, 2))


@pytest.mark.slow
def test_layer_norm_against_a_dense_hessian_and_the_growth_in_one_step(float64, rng):
    wq, wk = rng.normal(size=(2, 5, 3))
    norm = em.LayerNorm(1.3, rng.normal(size=5) / 4, eps=1e-12)

    def energy(g):
        return 2 * jnp.sum(g**4) - jnp.sum(jax.nn.logsumexp(0.4 * g @ wq @ (g @ wk).T, axis=1))

    def after_a_step(x, step):
        return norm(x - step * jax.grad(energy)(norm(x)))

    both = jax.jit(jax.value_and_grad(lambda x: energy(norm(x.reshape(3, 5)))))
    lengths = np.array([[1], [3], [0.5]])
    rest = optimize.minimize(both, rng.normal(size=15), jac=True, tol=1e-10).x.reshape(3, 5) * lengths
    found = curvature(energy, rest, activation=norm)

    @jax.jit
    def dense(step):
        parts = jax.jacfwd(lambda x: (jax.grad(lambda x: energy(norm(x)))(x), norm(x), after_a_step(x, step)))(rest)
        return [part.reshape(15, 15) for part in parts]

    basis = linalg.block_diag(*(linalg.null_space(np.stack([np.ones(5), token])) for token in rest))
    for share, grows in [(0.99, False), (1.01, True)]:
        hessian, metric, moved = (basis.T @ np.asarray(m) @ basis for m in dense(share * float(found.stable_step)))
        assert (np.abs(np.linalg.eigvals(moved @ np.linalg.inv(metric))).max() > 1) == grows
    expected = linalg.eigvalsh(hessian, metric)
    assert found.verdict == "minimum"
    assert tuple(ends(found)) == pytest.approx((expected[0], expected[-1]), rel=1e-5)
    assert abs(found.stable_step * found.highest / 2 - 1) > 0.05  # so 2 / highest would have failed


def test_a_concave_energy_on_a_sphere_has_minima_and_no_limit_on_the_step():
    def energy(g):
        return -jnp.sum(np.array([3.0, 2.0, 1.0]) * g**2) / 2

    sphere = em.hopfield.lagrangians.sphere()
    found = jax.vmap(lambda x: curvature(energy, x, activation=sphere))(2 * np.eye(3, dtype=np.float32))
    assert found.verdict == ["minimum", "saddle", "maximum"]
    np.testing.assert_allclose(ends(found), np.array([[1, 2], [-1, 1], [-2, -1]]) / 2, rtol=1e-4)
    assert np.isinf(found.stable_step).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"iterations": 0}, ValueError, "iterations must be at least 1"),
        ({"args": 1.0}, TypeError, "args must be a tuple"),
        ({"activation": em.LayerNorm(), "clamp": np.arange(3) < 1}, ValueError, "part of a normalised token"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        curvature(jnp.sum, np.arange(3.0), **options)
