import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import energy_models as em
from energy_models.energies import dense_memory, logsumexp_memory, overlap_memory
from energy_models.testing import states, weights

MEMORIES = {
    "relu": dense_memory,
    "cubic": functools.partial(dense_memory, power=3),
    "logsumexp": functools.partial(logsumexp_memory, beta=2.0),
    "softplus": functools.partial(overlap_memory, fn=jax.nn.softplus),
}


@pytest.mark.slow
def test_the_authors_values(reference, assert_close, float64):
    r = reference("et_block")
    assert_close(dense_memory(r["g0"], r["xi"]), r["e_hopfield"])
    both = jax.value_and_grad(logsumexp_memory)(r["g0"], r["xi"], r["beta_lse"])
    assert_close(both, (r["e_hopfield_lse"], r["grad_hopfield_lse"]))


@pytest.mark.parametrize("power", [1, 1.5, 2.0, 4])
def test_powers_with_an_overlap_of_exactly_zero(power):
    g, memories = jnp.array([2.0, 0.0]), jnp.array([[1.0, 0], [0, 1], [-1, 0]])
    value, gradient = jax.value_and_grad(dense_memory)(g, memories, power=power)
    assert value == pytest.approx(-(2**power) / power)
    np.testing.assert_allclose(gradient, [-(2 ** (power - 1)), 0], rtol=1e-6)
    assert np.isfinite(jax.hessian(dense_memory)(g, memories, power=power)).all()
    assert jax.jit(dense_memory)(g, memories, power=power) == pytest.approx(value)


@pytest.mark.parametrize("name", MEMORIES)
def test_padding_adds_nothing(name, rng, assert_close):
    g, memories, valid = rng.normal(size=(4, 3)), rng.normal(size=(5, 3)), np.array([1, 0, 1, 0], bool)
    by_token = MEMORIES[name](np.where(valid[:, None], g, np.nan), memories, valid=valid, per="token")
    assert_close(by_token, np.array([MEMORIES[name](row, memories) for row in g]) * valid, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", MEMORIES)
def test_a_concave_energy_falls_under_any_step(name):
    @jax.jit
    def descend(x0, memories, step):
        return em.descend(MEMORIES[name], x0, steps=10, step=step, args=(memories,), activation=em.LayerNorm())

    @given(states((4, 8)), weights((12, 8)), st.floats(-2, 4))
    def check(x0, memories, power):
        em.assert_monotone(descend(x0, memories, 10**power))

    check()


def test_mistakes():
    g = jnp.ones((3, 2))
    with pytest.raises(ValueError, match=r"memories must have shape \(M, D=2\), got \(2, 5\)"):
        dense_memory(g, jnp.ones((2, 5)))
    with pytest.raises(ValueError, match=r"power must be at least 1, got 0\.5"):
        dense_memory(g, g, power=0.5)
    with pytest.raises(ValueError, match="beta must be finite and positive, got -1"):
        logsumexp_memory(g, g, -1)
    with pytest.raises(ValueError, match=r"fn must return shape \(3, 3\) or \(3,\), got \(\)"):
        overlap_memory(g, g, jnp.sum)
