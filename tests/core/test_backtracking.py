import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import energy_models as em
from energy_models.testing import states, weights

first_steps = st.floats(-3, 6).map(lambda power: 10.0**power)
ET_WEIGHTS = {"wq": (2, 8, 4), "wk": (2, 8, 4), "memories": (16, 8)}

NON_CONVEX = {
    "double well": lambda g: jnp.sum((g**2 - 1) ** 2),
    "rastrigin": lambda g: jnp.sum(g**2 - 10 * jnp.cos(2 * jnp.pi * g)),
    "rosenbrock": lambda g: jnp.sum(100 * (g[1:] - g[:-1] ** 2) ** 2 + (1 - g[:-1]) ** 2),
    "overflowing": lambda g: jnp.sum(jnp.exp(g) + jnp.exp(-g) + 5 * jnp.sin(3 * g)),
}


def et(g, w):
    return em.energies.attention(g, w["wq"], w["wk"], 0.5) + em.energies.dense_memory(g, w["memories"])


@jax.jit
def et_run_and_gradient(w, x0, first):
    def loss(w, x0):
        run = em.descend(et, x0, steps=25, step=em.Backtracking(first), args=(w,), activation=em.LayerNorm())
        return jnp.sum(run.activation * jnp.arange(8.0)[None]) + run.energy[-1], run

    return jax.grad(loss, (0, 1), has_aux=True)(w, x0)


@pytest.mark.slow
@given(weights(ET_WEIGHTS, max_scale=2.0), states((5, 8)), first_steps)
def test_never_rises_on_the_energy_transformer_and_trains(w, x0, first):
    gradient, run = et_run_and_gradient(w, x0, first)
    assert (np.diff(run.energy) <= 0).all()
    assert run.status in (em.Status.STEP_LIMIT, em.Status.CONVERGED)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    np.testing.assert_allclose(run.energy[-1], et(run.activation, w), rtol=1e-4, atol=1e-4)
    assert run.energy[-1] < run.energy[0] or not np.ptp(x0, axis=1).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", NON_CONVEX)
def test_never_rises_on_non_convex_energies(name):
    @jax.jit
    def run_and_gradient(x0, first):
        def loss(x0):
            run = em.descend(NON_CONVEX[name], x0, steps=40, step=em.Backtracking(first))
            return run.state.sum(), run

        return jax.grad(loss, has_aux=True)(x0)

    @given(states((4,), max_scale=3.0), first_steps)
    def check(x0, first):
        gradient, run = run_and_gradient(x0, first)
        assert (np.diff(run.energy) <= 0).all()
        assert run.status in (em.Status.STEP_LIMIT, em.Status.CONVERGED)
        assert np.isfinite(gradient).all()
        np.testing.assert_allclose(run.energy[-1], NON_CONVEX[name](run.state), rtol=1e-5, atol=1e-5)

    check()


@pytest.mark.parametrize("first", [1e-30, 1e-3, 1.0, 1e6, 1e30])
@pytest.mark.parametrize("offset", [0.0, 100.0])
def test_converges_whatever_the_first_step(first, offset):
    def energy(g):
        return offset + jnp.sum(jnp.array([1.0, 10.0]) * (g - 2) ** 2)

    run = em.descend(energy, jnp.zeros(2), steps=500, step=em.Backtracking(first))
    assert run.status == em.Status.CONVERGED
    np.testing.assert_allclose(run.state, 2, atol=2e-2)


def test_doubles_after_a_success_up_to_the_cap():
    run = em.descend(jnp.sum, jnp.zeros(2), steps=5, step=em.Backtracking(1.0, max_step=5.0))
    assert run.step_sizes.tolist() == [1, 2, 4, 5, 5]


@pytest.mark.slow
def test_a_long_run_under_layer_norm_does_not_overflow(reference):
    r = reference("et_block")
    w = {"wq": r["wq"], "wk": r["wk"], "memories": r["xi"]}
    run = em.descend(et, r["x0"], steps=3000, step=em.Backtracking(), args=(w,), activation=em.LayerNorm())
    assert np.abs(run.state).max() < 1e14
    assert run.status != em.Status.STALLED
    fixed = em.descend(et, r["x0"], steps=2000, args=(w,), activation=em.LayerNorm())
    assert run.energy[50] < fixed.energy[-1]


@pytest.mark.parametrize("factor", [-1.0, -0.1, 100.0, np.nan])
def test_a_wrong_gradient_stalls(factor):
    def energy(g):
        true = jnp.sum(g**2)
        return jax.lax.stop_gradient(true) + lie(g)

    lie = jax.custom_jvp(lambda g: 0.0 * g.sum())
    lie.defjvp(lambda g, dg: (lie(*g), jnp.sum(factor * 2 * g[0] * dg[0])))
    run = em.descend(energy, jnp.ones(3), steps=10, step=em.Backtracking(), tol=1e-6)
    assert (run.status, run.steps_taken) == (em.Status.STALLED, 0)
    assert run.state.tolist() == [1, 1, 1]
    assert (run.energy == 3).all()


@pytest.mark.slow
def test_step_sizes_are_constants_to_grad(assert_close, float64):
    def energy(g, w):
        return jnp.sum(jnp.cosh(w * g))

    def searched(w):
        run = em.descend(energy, jnp.ones(2), steps=6, step=em.Backtracking(5.0), args=(w,))
        return run.state.sum() + run.energy.sum(), run.step_sizes

    def replayed(w, sizes):
        x, total = jnp.ones(2), 0
        for size in sizes:
            x, total = x - size * jax.grad(energy)(x, w), total + energy(x, w)
        return x.sum() + total + energy(x, w)

    w = jnp.array([1.0, 2.0])
    gradient, sizes = jax.grad(searched, has_aux=True)(w)
    assert len(set(sizes.tolist())) > 1
    assert_close(gradient, jax.grad(replayed)(w, sizes))


@pytest.mark.parametrize("arguments", [{"initial": 0}, {"initial": -1.0}, {"max_step": np.inf}])
def test_refuses_bad_sizes(arguments):
    with pytest.raises(ValueError, match="must be finite and positive"):
        em.Backtracking(**arguments)
