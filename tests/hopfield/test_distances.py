"""Comparing by distance, against the formula in float64, wherever the patterns lie."""

import functools

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax

import energy_models as em
from energy_models.hopfield import pattern_weights

BY_DISTANCE = {"similarity": "distance"}


def layouts(count, rng):
    """Normal patterns in 8 dimensions, moved in ways that no one change of origin undoes."""
    normal, rows = rng.normal(size=(count, 8)), np.arange(count)[:, None]
    moved = {
        "centred": normal,
        "shifted": normal + 2000,
        "a column of years": normal + 2000 * (np.arange(8) == 0),
        "two far groups": normal + np.where(rows % 2, 2000, -2000),
        "one outlier": np.where(rows == 7, 1e9, normal),
        "a few near zero": normal + np.where(rows < 20, 0, 1e4),
    }
    return {name: np.float32(patterns) for name, patterns in moved.items()}


def formula(patterns, queries, beta):
    scores = -beta / 2 * cdist(queries, patterns, "sqeuclidean")
    weights = softmax(scores, axis=1)
    return weights, weights @ np.float64(patterns), -logsumexp(scores, axis=1) / beta


@pytest.mark.slow
@pytest.mark.parametrize("count", [200, 4200])
def test_a_read_and_its_energy_equal_the_formula(count, rng):
    recall = jax.jit(functools.partial(em.retrieve, beta=2.0, steps=4, record=em.Record(), **BY_DISTANCE))
    for name, patterns in layouts(count, rng).items():
        queries = patterns[:30] + np.float32(rng.normal(0, 0.3, (30, 8)))
        run, (_, read, energy) = recall(patterns, queries), formula(patterns, queries, 2.0)
        np.testing.assert_allclose(run.records[:, 1], read, rtol=2e-7, atol=3e-5, err_msg=name)
        np.testing.assert_allclose(run.energy[:, 0], energy, atol=3e-5, err_msg=name)
        em.assert_monotone(run)


@pytest.mark.parametrize("separation", ["softmax", "sparsemax"])
def test_every_pattern_finds_itself(separation, rng):
    weigh = jax.jit(functools.partial(pattern_weights, beta=200.0, separation=separation, **BY_DISTANCE))
    for name, patterns in layouts(200, rng).items():
        np.testing.assert_allclose(weigh(patterns, patterns), np.eye(200), atol=1e-6, err_msg=name)


def test_a_query_far_outside_the_store_still_tells_the_patterns_apart(rng):
    patterns = np.float32(rng.normal(size=(50, 3)) * [1, 1, 0])
    queries = np.float32(rng.normal(size=(5, 3)) + np.array([0, 0, 1e4]))
    weights = pattern_weights(patterns, queries, beta=2.0, **BY_DISTANCE)
    np.testing.assert_allclose(weights, formula(patterns, queries, 2.0)[0], atol=1e-5)


def test_a_device_that_rounds_products_gives_the_same_weights(rng, rounded_products):
    patterns = layouts(200, rng)["centred"]
    with rounded_products(7):
        weights = jax.jit(lambda x: pattern_weights(x, x, beta=2.0, **BY_DISTANCE))(patterns)
    np.testing.assert_allclose(weights, formula(patterns, patterns, 2.0)[0], atol=1e-5)


def test_derivatives_do_not_depend_on_where_the_patterns_lie(rng, assert_close):
    near = np.float32(rng.integers(-64, 64, (21, 4)) / 32)  # exact after the shift too
    energy = functools.partial(em.energies.modern_hopfield, **BY_DISTANCE)
    derivatives = jax.jit(jax.grad(energy, (0, 1, 2)))
    far_group = np.full((20, 4), -3000, np.float32)
    found, expected = (derivatives(near[0] + s, np.vstack([near[1:] + s, far_group]), 1.5) for s in (2000, 0))
    assert_close(found, expected, 1e-5)


def test_a_mean_shift_lands_on_the_mean_of_many_shifted_patterns(rng):
    patterns = np.float32(rng.normal(size=(3000, 4)) + 1e5)
    run = em.retrieve(patterns, patterns[0], beta=1e-3, steps=3, separation="epanechnikov")
    np.testing.assert_array_equal(run.state, np.float32(np.float64(patterns).mean(0)))
    assert run.status == em.Status.CONVERGED
