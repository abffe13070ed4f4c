import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from jax.test_util import check_grads

import energy_models as em
from energy_models.energies import modern_hopfield
from energy_models.hopfield import pattern_weights
from energy_models.kernels.entmax import entmax
from energy_models.testing import states


def test_alpha_one_is_the_softmax_and_is_approached_smoothly():
    for alpha, tolerance in ((1, 1e-7), (1.0001, 1e-4)):
        weights = pattern_weights(np.eye(3), [0, 0, 1], beta=1, separation="entmax", alpha=alpha)
        np.testing.assert_allclose(weights, jax.nn.softmax(jnp.array([0.0, 0, 1])), atol=tolerance)


@pytest.mark.parametrize("alpha", [1.25, 1.5, 2.0, 3.0])
def test_weights_meet_the_optimality_conditions(alpha, float64):
    solve = jax.jit(entmax, static_argnums=1)

    @given(states((200,), dtype=jnp.float64).map(np.asarray))
    def check(z):
        p, value = map(np.asarray, solve(z, alpha))
        threshold = (alpha - 1) * z - p ** (alpha - 1)
        assert p.sum() == pytest.approx(1, abs=1e-12)
        np.testing.assert_allclose(threshold[p > 0], threshold.max(), atol=1e-9)
        assert value == pytest.approx(p @ z + (1 - np.sum(p**alpha)) / (alpha * (alpha - 1)), abs=1e-10)

    check()


@pytest.mark.parametrize("alpha", [1.5, 2.0, 3.0])
def test_a_lead_of_the_margin_gives_exactly_one_pattern(alpha):
    assert entmax(jnp.array([0, 1 / (alpha - 1), -1]), alpha)[0].tolist() == [0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [1, 1.25, 1.5, 2, 2.5])
def test_second_derivatives(alpha, rng, float64):
    options = {"separation": "entmax", "alpha": alpha, "similarity": "distance", "mask": np.arange(7) > 0}
    energy = jax.jit(functools.partial(modern_hopfield, **options))
    check_grads(energy, (rng.normal(size=3), rng.normal(size=(7, 3)), 0.6), order=2, eps=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("similarity", ["dot", "distance"])
def test_a_store_in_blocks_equals_the_formula_to_second_order(similarity, rng, assert_close, float64):
    inputs = (rng.normal(size=4), rng.normal(size=(4500, 4)), 1.3)
    direction = jax.tree.map(lambda a: rng.normal(size=np.shape(a)), inputs)
    mask = (rng.random(4500) < 0.5) & (np.arange(4500) > 1100)

    def formula(x, patterns, beta):
        if similarity == "distance":
            return -jax.nn.logsumexp(-beta / 2 * jnp.sum((x[None] - patterns) ** 2, 1), where=mask) / beta
        return x @ x / 2 - jax.nn.logsumexp(beta * patterns @ x, where=mask) / beta

    def derivatives(energy):
        update = jax.grad(energy)
        both = jax.value_and_grad(energy, (0, 1, 2))(*inputs)
        return both, jax.jvp(update, inputs, direction), jax.vjp(update, *inputs)[1](direction[0])

    ours = functools.partial(modern_hopfield, similarity=similarity, mask=mask)
    assert_close(jax.jit(lambda: derivatives(ours))(), jax.jit(lambda: derivatives(formula))())


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"constant": True}, {"similarity": "distance"}])
def test_an_energy_near_zero_raises_no_false_alarm(options, rng):
    patterns = rng.normal(size=(20, 64))
    patterns *= 8 / np.linalg.norm(patterns, axis=1, keepdims=True)
    energy = functools.partial(modern_hopfield, patterns=patterns, beta=50.0, **options)
    runs = jax.vmap(lambda x: em.descend(energy, x, steps=300))(patterns + 0.1)
    assert 0 <= runs.energy[:, -1].mean() + 1e-5 < 0.1
    em.assert_monotone(runs)
