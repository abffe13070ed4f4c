import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em


def overshoot(step):
    """One token whose attention to itself is convex, so that a long step climbs."""
    wq = np.diag([2.0, 0, 0])[None]

    def energy(g):
        return {"attention": em.energies.attention(g, wq, -wq, 1.0), "idle": 0.0}

    return em.descend(energy, jnp.array([[0.1, 1, -1]]), steps=1, step=step, activation=em.LayerNorm())


@pytest.mark.slow
def test_catches_an_overshoot():
    np.testing.assert_allclose(overshoot(0.1).energy, [0.026578, 0.003226], atol=1e-6)
    np.testing.assert_allclose(overshoot(1.0).energy, [0.026578, 0.737873], atol=1e-6)
    em.assert_monotone(overshoot(0.1))
    em.assert_monotone(overshoot(em.Backtracking(1.0)))
    verdict = em.check_monotone(overshoot(1.0))
    assert (bool(verdict), verdict.ok, verdict.first_rise) == (False, False, 0)
    np.testing.assert_allclose(verdict.worst_rise, 0.711295, atol=1e-5)


@pytest.mark.slow
def test_the_error_names_example_step_term_size_and_remedy():
    runs = jax.vmap(overshoot)(jnp.array([0.1, 1.0, 1.0]))
    with pytest.raises(
        AssertionError, match=r"example 1 .*2 in 3.* by 0.7113 at step 0 → 1.*'attention'.*Backtracking"
    ):
        em.assert_monotone(runs)


def test_catches_a_negative_gain(reference):
    r = reference("et_block")

    @jax.jit
    def descend(gamma):  # traced, so that it is not refused
        norm = em.LayerNorm(gamma, r["delta"])
        return em.descend(em.energies.dense_memory, r["x0"], steps=20, step=0.1, args=(r["xi"],), activation=norm)

    assert em.check_monotone(descend(1.3)).ok
    assert em.check_monotone(descend(-1.3)).first_rise == 0


def test_catches_a_nan():
    run = em.descend(lambda g: {"log": jnp.log(g), "fine": g}, 1.0, steps=6, step=0.3)
    assert run.status == em.Status.NON_FINITE
    with pytest.raises(em.EnergyRose, match=r"not finite at step 1 → 2 in term 'log'"):
        em.assert_monotone(run)


def test_catches_a_state_that_is_not_finite_behind_a_finite_energy():
    run = em.descend(lambda g: g[0] ** 2, jnp.array([1.0, jnp.inf]), steps=2)
    with pytest.raises(em.EnergyRose, match="the state is not finite"):
        em.assert_monotone(run)


@pytest.mark.parametrize("convert", [list, np.array, jnp.array])
@pytest.mark.parametrize(
    ("curve", "ok", "worst", "first"),
    [
        ([3, 2, 2, 1], True, 0, -1),
        ([3.0], True, 0, -1),
        ([3.0, 2.0, 2.5, 1.0, 3.0], False, 2, 1),
        ([1e9, 1.0, 1.25], False, 0.25, 1),
        ([3.0, 2.0, np.nan], False, np.inf, 1),
        ([3.0, -np.inf], False, np.inf, 0),
        ([np.inf, 1.0], False, np.inf, 0),
        ([np.nan], False, np.inf, 0),
    ],
)
def test_bare_curves(curve, ok, worst, first, convert):
    verdict = em.check_monotone(convert(curve))
    assert (verdict.ok, verdict.worst_rise, verdict.first_rise) == (ok, worst, first)


def test_catches_a_creep_whose_every_step_is_within_rounding():
    curve = np.float32(1) + np.arange(200, dtype=np.float32) * np.float32(2**-23)
    assert em.check_monotone(curve[:10]).ok
    verdict = em.check_monotone(curve)
    assert not verdict.ok
    assert verdict.worst_rise == curve[-1] - curve[0]


def test_float64_curves_are_not_rounded_to_float32():
    assert not em.check_monotone(np.array([1.0, 1 + 1e-10])).ok


def test_leading_axes_tolerances_and_jit():
    curves = jnp.array([[[10.0, 10.5], [10.0, 9.0]], [[10.0, 12.0], [10.0, 10.0]]])
    assert jax.jit(em.check_monotone)(curves).ok.tolist() == [[False, True], [False, True]]
    assert em.check_monotone(curves, atol=1.0).ok.tolist() == [[True, True], [False, True]]
    assert em.check_monotone(curves, rtol=0.2).ok.all()
    with pytest.raises(TypeError, match="use check_monotone"):
        jax.jit(em.assert_monotone)(curves)
    with pytest.raises(ValueError, match="steps on the last axis"):
        em.check_monotone(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("step", [0.1, 10.0])
def test_no_false_alarm_on_a_long_energy_transformer_run(dtype, step, rng):
    wq, wk, memories = (jnp.asarray(0.1 * rng.normal(size=s), dtype) for s in [(2, 16, 8), (2, 16, 8), (32, 16)])

    def energy(g):
        g = g.astype(dtype)
        return {"attention": em.energies.attention(g, wq, wk, 0.3), "memory": em.energies.dense_memory(g, memories)}

    def descend(x):
        settled = em.descend(energy, x, steps=300, step=em.Backtracking(), activation=em.LayerNorm()).activation
        return em.descend(energy, 100 * step * settled, steps=2000, step=step, activation=em.LayerNorm())

    runs = jax.vmap(descend)(rng.normal(size=(8, 6, 16)))
    assert (np.diff(runs.energy) > 0).any(), "the run must be down in the rounding noise"
    em.assert_monotone(runs)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_false_alarm_when_terms_cancel(dtype, rng):
    patterns = rng.normal(size=(64, 32))
    patterns = jnp.asarray(6 * patterns / np.linalg.norm(patterns, axis=1, keepdims=True), dtype)

    def energy(g):
        return {"memory": em.energies.logsumexp_memory(g.astype(dtype), patterns, 1.0), "norm": g @ g / 2 + 18}

    runs = jax.vmap(lambda x: em.descend(energy, x, steps=500, step=0.1))(rng.normal(size=(32, 32)))
    assert not em.check_monotone(runs.energy).ok.all(), "bare curves do not know their terms' size"
    em.assert_monotone(runs)


def test_bfloat16_compute_does_not_hide_a_real_rise():
    run = em.descend(lambda g: jnp.sum(g.astype(jnp.bfloat16) ** 2), jnp.ones(8), steps=3, step=1.05)
    assert em.check_monotone(run).first_rise == 0


@pytest.mark.slow
def test_no_false_alarm_when_a_scalar_energy_is_a_difference():
    def energy(g):
        return g @ g - 2 * g.sum() + 3.0  # ‖g − 1‖², written out

    runs = jax.vmap(lambda x: em.descend(energy, x, steps=300, step=0.05))(jnp.arange(30.0).reshape(10, 3) / 7)
    assert not em.check_monotone(runs.energy).ok.all()
    em.assert_monotone(runs)


def test_a_list_of_runs_is_checked_run_by_run():
    falls, rises = (em.descend(lambda g: g @ g, jnp.ones(2), steps=2, step=step) for step in (0.1, 1.5))
    em.assert_monotone([falls, falls])
    with pytest.raises(em.EnergyRose, match="descent 1 of 2: "):
        em.assert_monotone([falls, rises])


def test_an_energy_that_is_nan_from_the_start_blames_its_own_term_and_no_step():
    run = em.descend(lambda g: {"log": jnp.log(g), "fine": g**2}, -1.0, steps=3, step=0.1)
    with pytest.raises(em.EnergyRose, match=r"not finite at the start in term 'log' \(.*no step is at fault"):
        em.assert_monotone(run)


@pytest.mark.slow
def test_a_norm_at_0_is_named():
    def energy(g):
        return em.energies.pairwise(lambda q, k: jnp.linalg.norm(q - k), 1.3 * g, 1.3 * g)

    with pytest.raises(em.EnergyRose, match="norm or a root at 0"):
        em.assert_monotone(em.descend(energy, jnp.eye(3), steps=2))
    for step in (0.01, em.Backtracking()):
        with pytest.raises(AssertionError, match=r"gradient is not finite\. Look for a norm or a root at 0"):
            em.testing.assert_descends(energy, jnp.eye(3), steps=2, step=step)


def test_numpy_in_an_energy_is_named_at_its_own_line():
    with pytest.raises(TypeError, match=r"jnp\.tanh for np\.tanh") as caught:
        em.descend(lambda g: np.tanh(g).sum(), jnp.ones(2), steps=1)
    assert any(entry.name == "<lambda>" and str(entry.path) == __file__ for entry in caught.traceback)


def test_an_activation_without_its_parentheses_is_named():
    with pytest.raises(TypeError, match=r"call it: activation=softmax\(\)"):
        em.descend(jnp.sum, jnp.ones(2), steps=1, activation=em.hopfield.lagrangians.softmax)
