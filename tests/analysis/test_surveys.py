"""Planes, censuses and sweeps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em
from energy_models.analysis import census, plane, sweep
from tests.analysis import known

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_a_plane_passes_through_three_states(rng, compilations):
    def energy(g, weight):
        return {"a": weight * jnp.sum(g["a"] ** 2), "b": g["b"] ** 2}

    def through(weight):
        states = [{"a": rng.normal(size=(2, 2)), "b": rng.normal()} for _ in range(3)]
        return states, plane(energy, *states, args=(weight,), decay=True, points=5)

    through(1.0)
    with compilations() as seen:
        states, found = through(2.0)
    assert not seen
    assert found.explained.sum() == pytest.approx(1)
    for state, place in zip(states, found.coordinates, strict=True):
        np.testing.assert_allclose(found.project(state), place, atol=1e-6)
        np.testing.assert_allclose(found.origin["a"] + np.tensordot(place, found.directions["a"], 1), state["a"], 1e-4)
    x = jax.tree.map(
        lambda at, along: at + found.u[1] * along[0] + found.v[4] * along[1], found.origin, found.directions
    )
    assert found.energy[1, 4] == pytest.approx(2.5 * np.sum(x["a"] ** 2) + 1.5 * x["b"] ** 2, rel=1e-5)
    with pytest.raises(ValueError, match="the plane's shapes"):
        found.project({"a": np.ones(3), "b": 1.0})


def test_a_plane_ignores_the_growth_of_normalised_tokens_and_keeps_clamped_ones(rng):
    path = rng.normal(size=(6, 2, 4))
    options = {"activation": em.LayerNorm(), "clamp": np.array([[False], [True]]), "points": 4}
    plain, grown = (
        plane(lambda g: jnp.sum(g**3), states, **options)
        for states in (path, path * np.stack([np.geomspace(1, 1e3, 6), np.ones(6)], 1)[..., None])
    )
    np.testing.assert_allclose(grown.energy, plain.energy, atol=1e-3)
    np.testing.assert_allclose(plain.origin[1], path[0, 1], rtol=1e-6)
    assert not plain.directions[:, 1].any()


def test_states_on_a_line_get_a_second_direction_and_one_state_is_refused():
    found = plane(jnp.sum, np.zeros(3), np.ones(3), points=3)
    np.testing.assert_allclose(found.directions @ found.directions.T, np.eye(2), atol=1e-6)
    assert found.explained == pytest.approx([1, 0])
    with pytest.raises(ValueError, match="two different states"):
        plane(jnp.sum, np.ones(3), np.ones(3))
    with pytest.raises(ValueError, match="number 1 is not"):
        plane(jnp.sum, np.ones(3), np.full(3, np.inf))


def test_a_census_finds_the_three_minima_of_muller_brown(rng):
    found = census(known.muller_brown, rng.uniform([-1.2, 0], [0.8, 1.8], (60, 2)), step=3e-4, tol=0.01)
    order = np.argsort(found.energy)
    assert (len(found), found.unconverged) == (3, 0)
    np.testing.assert_allclose(found.states[order], known.MINIMA, atol=1e-3)
    np.testing.assert_allclose(found.energy[order], known.MINIMUM_ENERGIES, rtol=1e-5)


def test_basins_are_counted_apart_from_starts_that_did_not_converge():
    starts = np.array([[-0.5, 1], [0.2, 1], [30, 0], [1.2, -1], [0.1, 1e6]])
    found = census(known.double_well, starts, steps=60, step=0.1)
    assert (found.labels.tolist(), found.shares.tolist(), found.unconverged) == ([1, 0, -1, 0, -1], [0.4, 0.2], 2)
    np.testing.assert_allclose(found.states, [[1, 0], [-1, 0]], atol=1e-4)


@pytest.mark.slow
def test_a_census_compares_activations_not_states():
    starts = np.array([[1, 0, -2], [20, 9, -1], [-2, 1, 1]], np.float32)
    options = {"steps": 50, "step": em.Backtracking(), "activation": em.LayerNorm()}
    runs = jax.vmap(lambda x: em.descend(lambda g: -(g[0] ** 2), x, **options))(starts)
    assert np.abs(np.diff(np.asarray(runs.state)[:2], axis=0)).max() > 1
    assert census(runs).labels.tolist() == [0, 0, 1]


def test_a_census_of_binary_recall():
    queries = known.PATTERNS[[0, 1, 1]] * np.where(np.eye(3, 8), -1, 1)
    found = census(em.retrieve(known.PATTERNS, queries, separation="polynomial", steps=5))
    np.testing.assert_array_equal(found.states, known.PATTERNS[::-1])
    assert found.counts.tolist() == [2, 1]


def test_a_sweep_is_one_program_whose_phases_follow_the_stable_step(compilations):
    def over(steps):
        def run(stiffness, step):
            return em.descend(lambda g: stiffness * g**2 / 2, 1.0, steps=30, step=step, tol=1e-3)

        return sweep(run, stiffness=[1.0, 4.0], step=steps)

    with compilations() as seen:
        over([0.1, 0.2, 0.3])
        found = over([0.01, 0.6, 4.0])
    assert seen.count("jit(call)") == 1
    assert found.phases.tolist() == [["still falling", "converged", "rose"], ["still falling", "rose", "non-finite"]]
    assert found.map(lambda run: run.energy[1])[1, 0] == pytest.approx(2 * 0.96**2)


def test_a_sweep_over_beta_splits_one_attractor_into_two():
    found = sweep(
        lambda beta: em.retrieve(known.PATTERNS, known.PATTERNS, beta=beta, steps=200, tol=1e-5),
        beta=[0.2, 0.3, known.BETA],
    )
    assert found.map(lambda runs: len(census(runs))).tolist() == [1, 2, 2]  # at β = 2 / D
    assert found.phases.tolist() == ["converged"] * 3
    minima = found.map(lambda runs: census(runs).states[census(runs).labels])[-1]
    np.testing.assert_allclose(minima, known.hopfield_answers()["minima"], rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sweep(jnp.sum), TypeError, "one or two named settings"),
        (lambda: sweep(jnp.sum, beta=2.0), ValueError, "beta must be a list"),
        (lambda: sweep(lambda beta: beta, beta=[1.0]).phases, TypeError, "returns a Descent"),
        (lambda: census(jnp.sum), TypeError, "needs starts"),
        (lambda: census(jnp.sum, (np.ones(2), np.ones(3))), ValueError, "one leading axis"),
        (lambda: census(em.descend(jnp.sum, 1.0, steps=0)), ValueError, "one leading axis of starts"),
        (lambda: plane(jnp.sum, np.arange(3.0)), ValueError, "at least two free numbers"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
