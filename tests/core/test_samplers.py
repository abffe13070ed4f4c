"""The samplers, against distributions that are known exactly and against BlackJAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em

WEIGHTS, CENTRES, SPREAD = np.array([0.5, 0.3, 0.2]), np.array([-2.5, 0.0, 2.5]), 0.5
STEP = 0.45  # 1.8 / curvature


def mixture(x, sigma=0.0):
    return -jax.nn.logsumexp(jnp.log(WEIGHTS) - (x - CENTRES) ** 2 / (2 * (SPREAD**2 + sigma**2)))


def weights_and_variance(samples):
    """Of the modes, with each sample given to the nearest."""
    samples = np.ravel(samples)
    nearest = np.abs(samples[:, None] - CENTRES).argmin(1)
    return np.bincount(nearest, minlength=3) / len(samples), np.mean((samples - CENTRES[nearest]) ** 2)


@pytest.fixture(scope="module")
def true_variance():
    rng = np.random.default_rng(0)
    return weights_and_variance(rng.normal(rng.choice(CENTRES, 400_000, p=WEIGHTS), SPREAD))[1]


def chains(rule):
    """500 chains that all start in the lightest mode."""

    def one(key):
        run = em.descend(mixture, CENTRES[-1], steps=2000, step=rule, key=key, record=em.Record(every=10))
        return run.records[100:], rule.acceptance_rate(run), run.promised, run.evaluations

    return jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), 500))


@pytest.fixture(scope="module")
def adjusted():
    return chains(em.AdjustedLangevin(STEP))


@pytest.mark.slow
def test_the_adjusted_rule_finds_the_weights_and_the_variance(adjusted, true_variance):
    samples, _, promised, evaluations = adjusted
    weights, variance = weights_and_variance(samples)
    np.testing.assert_allclose(weights, WEIGHTS, atol=0.03)
    assert variance == pytest.approx(true_variance, rel=0.02)
    assert not promised.any()
    assert (evaluations == 1).all()


def test_plain_langevin_is_off_at_that_step(true_variance):
    """Even with the two averaged draws that make it exact on one Gaussian."""

    def one(key):
        return em.descend(mixture, CENTRES[-1], steps=500, step=em.Langevin(STEP), key=key).state

    samples = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), 4000))
    assert abs(weights_and_variance(samples)[1] / true_variance - 1) > 0.1


def test_blackjax_accepts_as_often_and_finds_the_same_distribution(adjusted):
    mala = pytest.importorskip("blackjax").mala(lambda x: -mixture(x), STEP)

    def one(key):
        def step(state, key):
            state, info = mala.step(key, state)
            return state, (state.position, info.is_accepted)

        positions, accepted = jax.lax.scan(step, mala.init(jnp.asarray(CENTRES[-1])), jax.random.split(key, 2000))[1]
        return positions[1000::10], accepted.mean()

    samples, rates = jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(1), 500))
    assert 0.3 < rates.mean() < 0.9
    assert adjusted[1].mean() == pytest.approx(float(rates.mean()), abs=0.005)
    quantiles = [0.1, 0.25, 0.4, 0.65, 0.9]
    np.testing.assert_allclose(np.quantile(adjusted[0], quantiles), np.quantile(samples, quantiles), atol=0.08)


def test_the_adjusted_rule_takes_groups_a_clamp_a_temperature_and_a_wall():
    def energy(state):
        free, given = state["free"], state["given"]
        return jnp.where(free < given, jnp.nan, (free - given) ** 2 / 2)  # a half normal

    rows, rule = 4000, em.AdjustedLangevin(1.0, temperature=lambda t: 0.25)
    start, clamp = {"free": jnp.full(rows, 3.5), "given": jnp.full(rows, 3.0)}, {"free": False, "given": True}
    groups, key = em.Groups(jnp.arange(rows), rows), jax.random.key(0)
    run = em.descend(energy, start, steps=100, step=rule, clamp=clamp, groups=groups, key=key)
    assert (run.state["given"] == 3).all()
    assert run.state["free"].min() >= 3
    assert jnp.mean((run.state["free"] - 3) ** 2) == pytest.approx(0.25, rel=0.07)
    np.testing.assert_allclose(rule.acceptance_rate(run), np.mean(np.diff(run.energy) != 0, 1), atol=0.011)
    assert "descent not promised" in repr(run)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_annealing_finds_the_weights_and_the_variance_in_32_steps(noise, true_variance):
    levels, rng = np.geomspace(10, 0.05, 32), np.random.default_rng(0)
    x = rng.normal(rng.choice(CENTRES, 20_000, p=WEIGHTS).mean(), np.hypot(2, levels[0]), 20_000)
    rule, key = em.Annealed(levels, noise), jax.random.key(0) if noise else None
    run = em.descend(
        lambda state: jax.vmap(mixture, (0, None))(*state).sum(), (x, levels[0]), steps=32, step=rule, key=key
    )
    weights, variance = weights_and_variance(run.state[0])
    np.testing.assert_allclose(weights, WEIGHTS, atol=0.015)
    assert variance == pytest.approx(true_variance, rel=0.06)
    assert run.state[1] == pytest.approx(0.05)
    assert not run.promised


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: em.Annealed([0.1, 1.0]), "each below the one before"),
        (lambda: em.Annealed([]), "at least one level"),
        (lambda: em.Annealed([1.0, 0.0]), "finite and positive"),
        (lambda: em.Annealed([1.0], noise=-1.0), "noise must be"),
        (lambda: em.AdjustedLangevin(0.0), "AdjustedLangevin's size"),
        (lambda: em.descend(jnp.square, 1.0, steps=1, step=em.AdjustedLangevin(0.1)), "needs a key"),
        (lambda: em.descend(jnp.square, 1.0, steps=1, step=em.Annealed([1.0])), r"the pair \(x, sigma\)"),
        (lambda: em.descend(sum, (1.0, 1.0), steps=1, step=em.Annealed([1.0])), "needs a key"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_annealing_is_not_thrown_by_levels_that_are_nearly_equal():
    def variance(gap):
        upper, lower = jnp.geomspace(20, 1, 16), jnp.geomspace(1, 0.02, 21)[1:]
        levels, keys = jnp.concatenate([upper, 1 - gap[None], lower]), jax.random.split(jax.random.key(0))
        start = 401**0.5 * jax.random.normal(keys[0], (20_000,)), levels[0]
        run = em.descend(
            lambda s: jnp.sum(s[0] ** 2) / (2 + 2 * s[1] ** 2), start, steps=37, step=em.Annealed(levels), key=keys[1]
        )
        return run.state[0].var()

    np.testing.assert_allclose(jax.jit(jax.vmap(variance))(np.float32([0.1, 0.03, 1e-2, 1e-3, 1e-5])), 1, atol=0.06)


@pytest.mark.parametrize("steps", [1, 3])
def test_annealing_refuses_another_number_of_steps_than_of_levels(steps):
    with pytest.raises(ValueError, match=f"2 levels and steps is {steps}. Pass steps=2"):
        em.descend(sum, (1.0, 2.0), steps=steps, step=em.Annealed([2.0, 1.0], noise=0.0))


@pytest.mark.parametrize("kind", [em.Langevin, em.AdjustedLangevin])
def test_langevin_refuses_an_activation_and_its_advice_works(kind):
    options = {"steps": 300, "step": kind(0.1), "key": jax.random.key(0)}
    with pytest.raises(ValueError, match="only under the identity"):
        em.descend(lambda g: 2 * (g - 0.3) ** 2, 0.0, activation=em.hopfield.lagrangians.tanh(), **options)
    if kind is em.Langevin:
        options["step"] = kind(0.1, samples=False)
        assert em.descend(jnp.square, 0.0, activation=em.hopfield.lagrangians.tanh(), **options).state != 0
        return
    groups = em.Groups(np.arange(8000), 8000)
    run = em.descend(
        lambda g: jnp.where(jnp.abs(g) < 1, 2 * (g - 0.3) ** 2, jnp.inf), jnp.zeros(8000), groups=groups, **options
    )
    assert run.state.mean() == pytest.approx(0.226, abs=0.015)


def test_a_chain_that_cannot_sample_says_so():
    def status(x, constant):
        rule, key = em.AdjustedLangevin(0.3), jax.random.key(0)
        return em.descend(lambda g: jnp.linalg.norm(g) + constant, x, steps=200, step=rule, key=key).status

    found = jax.vmap(status)(np.float32([[0, 0], [1, 1], [1, 1], [1, 1]]), np.float32([0, 1e8, 1e4, 0]))
    assert found.tolist() == [em.Status.STALLED] * 2 + [em.Status.STEP_LIMIT] * 2
