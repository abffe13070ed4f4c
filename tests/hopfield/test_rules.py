import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import energy_models as em
from energy_models.energies import classical_hopfield, dense_hopfield, epanechnikov
from energy_models.hopfield import BinarySweep, ClassicalSweep, DenseSweep, MeanShift, hebbian

seeds = st.integers(0, 2**31 - 1)


def signs(seed, *shape):
    return np.random.default_rng(seed).choice(np.float32([-1, 1]), shape)


def test_two_opposed_units_settle_one_at_a_time_and_cycle_together():
    w = np.array([[0.0, -1], [-1, 0]])
    run = em.descend(classical_hopfield, -np.ones(2), steps=5, args=(w,), step=ClassicalSweep(w))
    assert (run.state.tolist(), run.steps_taken, run.status) == ([1, -1], 1, em.Status.CONVERGED)
    run = em.descend(classical_hopfield, -np.ones(2), steps=5, args=(w,), step=ClassicalSweep(w, together=True))
    assert (run.state.tolist(), run.status, run.promised) == ([1, 1], em.Status.STEP_LIMIT, False)


@pytest.mark.slow
def test_a_tie_leaves_a_unit_as_it_is():
    patterns = signs(0, 4, 21)
    integers = patterns.T @ patterns - 4 * np.eye(21)
    queries = signs(1, 200, 21)
    settled = np.asarray(em.retrieve(patterns, queries, separation="classical", steps=30).state)
    expected, ties = queries.copy(), 0
    for _ in range(30):
        for unit in range(21):
            field = expected @ integers[unit]
            expected[:, unit], ties = np.where(field == 0, expected[:, unit], np.sign(field)), ties + (field == 0).sum()
    assert ties
    np.testing.assert_array_equal(settled, expected)
    np.testing.assert_array_equal(
        em.retrieve(patterns, queries, separation="polynomial", power=2, steps=30).state, expected
    )


def classical(patterns, **options):
    weights = hebbian(patterns) + jnp.sin(jnp.arange(144.0)).reshape(12, 12)  # neither symmetric nor hollow
    return lambda s: classical_hopfield(s, weights, 0.1 * patterns[0]), ClassicalSweep(
        weights, 0.1 * patterns[0], **options
    )


def dense(**settings):
    def model(patterns, **options):
        masked = {"mask": np.arange(len(patterns)) > 0, **settings}
        return lambda s: dense_hopfield(s, patterns, **masked), DenseSweep(patterns, **masked, **options)

    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [classical, dense(power=3), dense(separation="rectified", power=4), dense(separation="exponential", beta=0.3)],
)
def test_one_unit_at_a_time_never_rises_and_all_at_once_is_reported(model):
    @jax.jit
    def descend(patterns, starts, key):
        energy, rule = model(patterns)

        def under(rule):
            return jax.vmap(lambda s: em.descend(energy, s, steps=20, step=rule, key=key, clamp=np.arange(12) == 3))(
                starts
            )

        return under(rule), under(BinarySweep()), under(model(patterns, together=True)[1])

    reported = []

    @given(seeds)
    def check(seed):
        starts = signs(seed + 1, 16, 12)
        runs, generic, together = descend(signs(seed, 30, 12), starts, jax.random.key(seed))
        em.assert_monotone(runs)
        em.assert_monotone(generic)
        assert (runs.status == em.Status.CONVERGED).all()
        np.testing.assert_array_equal(runs.state[:, 3], starts[:, 3])
        np.testing.assert_allclose(runs.energy[:, -1], generic.energy[:, -1], atol=1e-5)
        reported.append(not em.check_monotone(together))

    check()
    assert any(reported)


@pytest.mark.slow
def test_exponential_memory_restores_one_of_ten_thousand_in_a_sweep():
    patterns = signs(0, 10_000, 64)
    queries = patterns[:50] * np.where(np.arange(64) < 6, -1, 1)
    np.testing.assert_array_equal(em.retrieve(patterns, queries, separation="exponential", beta=1).state, patterns[:50])


def test_a_binary_state_of_zeros_and_ones_is_refused():
    with pytest.raises(ValueError, match=r"only −1 and \+1, got 0.0; map 0 and 1"):
        em.descend(jnp.sum, np.array([0.0, 1.0]), steps=1, step=BinarySweep())


@pytest.mark.slow
def test_mean_shift_never_rises_below_two_and_a_fixed_step_does():
    @jax.jit
    def descend(patterns, starts, share):
        def under(step):
            return jax.vmap(lambda x: em.descend(epanechnikov, x, steps=20, step=step, args=(patterns, 8.0)))(starts)

        return under(MeanShift(patterns, 8.0, share=share)), under(MeanShift(patterns, 8.0, share=2.2)), under(1.0)

    @given(seeds, st.floats(0.05, 1.95))
    def check(seed, share):
        safe, too_far, fixed = descend(*np.random.default_rng(seed).random((2, 30, 4)), share)
        em.assert_monotone(safe)
        assert not em.check_monotone(too_far)
        assert not em.check_monotone(fixed)

    check()


def test_mean_shift_is_the_gradient_step_that_it_reports(rng, assert_close, float64):
    patterns, x = rng.random((1500, 4)), rng.random(4)
    run = em.retrieve(patterns, x, beta=8, separation="epanechnikov")
    kernels = np.maximum(1 - 4 * ((x - patterns) ** 2).sum(1), 0)
    assert_close(run.energy[0], -np.log(kernels.sum() + 1e-9) / 8)
    assert_close(run.state, patterns[kernels > 0].mean(0))
    assert_close(run.state, x - run.step_sizes[0] * jax.grad(epanechnikov)(x, patterns, 8), 1e-9)


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_epanechnikov_recalls_exactly_and_flags_a_query_out_of_reach(tol):
    patterns = np.float32([[0.1, 0.7], [3, 3]])
    run = em.retrieve(patterns, [[0.3, 0.5], [9, 9]], beta=2, separation="epanechnikov", steps=3, tol=tol)
    np.testing.assert_array_equal(run.state, [patterns[0], [9, 9]])
    assert run.status.tolist() == [em.Status.CONVERGED, em.Status.STALLED]
    value, gradient = jax.value_and_grad(epanechnikov)(jnp.full(2, 9.0), patterns, 2, eps=0)
    assert (value, gradient.tolist()) == (np.inf, [0, 0])


def test_a_sweep_counts_the_energies_that_it_evaluates():
    run = em.descend(jnp.sum, jnp.ones(8), steps=1, step=em.hopfield.BinarySweep())
    assert run.evaluations.tolist() == [9]
