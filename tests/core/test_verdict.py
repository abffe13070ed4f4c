"""The verdict does not depend on how an energy is written, scaled, shifted or packed, nor on the device's products."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em

G, H = jnp.array([[2.0, 1], [1, 3]]), jnp.array([4.3, 6.4])
PATTERNS = jnp.array([[1.1, 0.3], [-0.7, 0.9], [0.2, -1.3]])


def cancelling(g):
    return g @ G @ g - 2 * H @ g + 16.47


# Each with a step that descends, and one that overshoots.
ENERGIES = {
    "cancelling": (cancelling, 0.1, 0.4),
    "residual": (lambda g: jnp.sum((PATTERNS @ g - PATTERNS @ H / 3) ** 2), 0.1, 0.6),
    "not convex": (lambda g: jnp.sum(jnp.log1p((G @ g - 1) ** 2)), 0.05, 0.3),
    "hopfield": (lambda g: em.energies.modern_hopfield(g, PATTERNS, 2.0), 0.3, 5.0),
}
RULES = {
    "fixed": lambda size: size,
    "backtracking": lambda _: em.Backtracking(),
    "accelerated": lambda _: em.Accelerated(),
}
WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "mean of vmap": lambda energy: lambda g: jax.vmap(energy)(jnp.stack([g, g, g])).mean(),
    "halved": lambda energy: lambda g: 0.5 * energy(g),
    "scan": lambda energy: lambda g: jax.lax.scan(lambda total, g: (total + energy(g), None), 0.0, g[None])[0],
    "cond": lambda energy: lambda g: jax.lax.cond(g[0] < 1e9, energy, jnp.sum, g),
}
STARTS = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
SCALES = np.float32([1e-20, 1e-9, 1, 1e9, 1e20])


def any_of(functions, index):
    """One program for a whole table, as the tests' time is all compilation."""
    return lambda g: jax.lax.switch(index, list(functions), g)


def over(fn, *axes):
    """`fn` on every combination of the axes' entries."""
    for number in reversed(range(len(axes))):
        fn = jax.vmap(fn, tuple(0 if i == number else None for i in range(len(axes))))
    return fn(*axes)


def table(rule, steps=200):
    """Runs with the axes (energy, overshoots, scale, shift, start)."""
    sizes = jnp.array([entry[1:] for entry in ENERGIES.values()])

    def of_energy(index):
        energy = any_of((entry[0] for entry in ENERGIES.values()), index)

        def descend(size, scale, shift, x0):
            return em.descend(
                lambda g: scale * energy(g - shift), x0 + shift, steps=steps, step=RULES[rule](size / scale)
            )

        return over(descend, sizes[index][: 1 + (rule == "fixed")], SCALES, np.float32([0, 1000]), STARTS)

    return jax.jit(lambda: jax.lax.map(of_energy, jnp.arange(len(ENERGIES))))()


@pytest.mark.slow
@pytest.mark.parametrize("bits", [23, 10, 7])
@pytest.mark.parametrize("rule", RULES)
def test_scale_shift_and_rounded_products_do_not_change_the_verdict(rule, bits, rounded_products):
    with rounded_products(bits):
        runs = jax.device_get(table(rule))
    ok = em.check_monotone(runs).ok
    assert ok[:, 0].all()
    assert not ok[:, 1:].any(), runs.energy[:, 1][ok[:, 1]][:2, :12]
    if rule == "fixed":
        assert (np.diff(runs.energy[:, 0]) > 0).any(), "the runs must be down in the rounding noise"
        return
    assert (runs.status == em.Status.CONVERGED).all()
    # The first three have a least energy of 0.
    assert (runs.energy[:3, ..., -1] / SCALES[:, None, None] < 1e-3 + 100 * 2.0**-bits).all()


@pytest.mark.slow
@pytest.mark.parametrize("bits", [23, 10, 7])
def test_a_rise_of_ten_times_the_noise_is_caught(bits, rounded_products, rng):
    """A term with no gradient rises late in a run. The noise is the spread of the energy's errors, against float64."""
    energies, sizes = [entry[0] for entry in ENERGIES.values()], jnp.array([entry[1] for entry in ENERGIES.values()])

    def of_energy(index, heights):
        def planted(g):
            return any_of(energies, index)(g["x"]) + jax.lax.stop_gradient(g["hidden"])

        def descend(x0, height):
            def edit(x, t):
                return {**x, "hidden": jnp.where(t >= 390, height, 0)}

            return em.descend(planted, {"x": x0, "hidden": 0.0}, steps=400, step=sizes[index], edit=edit)

        return jax.vmap(descend)(STARTS, heights)

    def evaluate(states):
        return np.stack(
            jax.jit(lambda xs: [jax.vmap(jax.vmap(e))(x) for e, x in zip(energies, xs, strict=True)])(states)
        )

    with rounded_products(bits):
        descend = jax.jit(lambda heights: jax.lax.map(lambda inputs: of_energy(*inputs), (jnp.arange(4), heights)))
        quiet = descend(jnp.zeros((4, 20)))
        nearby = np.float32(
            np.asarray(quiet.state["x"])[:, :, None] * (1 + 2.0 ** -min(bits, 20) * rng.normal(size=(64, 2)))
        )
        computed = evaluate(nearby)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        noise = np.ptp(computed - evaluate(np.float64(nearby)), axis=-1)
    assert em.check_monotone(quiet).ok.all()
    assert (em.check_monotone(descend(jnp.float32(10 * noise))).first_rise == 389).all()


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["fixed", "backtracking"])
def test_wrapping_does_not_change_the_verdict(rule):
    def wrapped(index):
        energy = any_of((wrap(cancelling) for wrap in WRAPPERS.values()), index)
        starts = np.vstack([np.zeros((1, 2), np.float32), STARTS])
        return over(
            lambda size, x0: em.descend(energy, x0, steps=100, step=RULES[rule](size)), jnp.array([0.1, 0.7]), starts
        )

    runs = jax.jit(lambda: jax.lax.map(wrapped, jnp.arange(len(WRAPPERS))))()
    ok = em.check_monotone(runs).ok
    assert ok[:, 0].all()
    if rule == "fixed":
        assert not ok[:, 1].any()
        assert not em.check_monotone(runs.energy[:, 0]).ok.all((1,)).any(), "each must be down in its rounding noise"
    else:
        assert (runs.status == em.Status.CONVERGED).all()


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_packing_does_not_change_the_verdict(rule):
    scales = jnp.array([1.0, 1e-12, 1.0, 4.0] if rule == "fixed" else [1e-20, 1e-9, 1e9, 1e20])
    groups = em.Groups(np.arange(4), 4)
    run = em.descend(
        lambda g: scales * jax.vmap(cancelling)(g), STARTS[:4], steps=99, step=RULES[rule](0.1), groups=groups
    )
    assert em.check_monotone(run).ok.tolist() == [True, True, True, rule != "fixed"]
    assert rule == "fixed" or (run.status == em.Status.CONVERGED).all()


@pytest.mark.slow
@pytest.mark.parametrize("bits", [10, 7])
def test_retrievals_and_long_transformer_runs_pass_on_rounded_products(bits, rounded_products, rng):
    queries = np.vstack([[[0.9, 0.1], [-0.5, 0.6]], STARTS[2:]]).astype(np.float32)
    block, tokens = em.nn.ETBlock(16, 2, rngs=nnx.Rngs(0)), rng.normal(size=(20, 6, 16)).astype(np.float32)

    def recalled(patterns, **options):
        return em.retrieve(patterns, queries[:2], beta=2.0, **options).state.sum()

    def implicit():
        return jax.jit(jax.grad(lambda patterns: recalled(patterns, steps=200, tol=1e-5, implicit=True)))(PATTERNS)

    with rounded_products(bits):
        retrievals = jax.jit(lambda q: em.retrieve(PATTERNS, q, beta=2.0, steps=30))(queries)
        descents = jax.jit(jax.vmap(lambda x: block.descend(x, steps=1500)))(tokens)
        gradient = implicit()
    for runs in (retrievals, descents):
        assert not em.check_monotone(runs.energy).ok.all(), "the products must round"
        em.assert_monotone(runs)
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(lambda p: recalled(p, steps=200)))(PATTERNS), atol=1e-3)


@pytest.mark.parametrize("step", [0.1, em.Accelerated()], ids=["fixed", "accelerated"])
def test_a_descent_and_its_gradient_ask_for_no_more_precision(step):
    def loss(x):
        run = em.descend(cancelling, x, steps=9, step=step, tol=1e-3)
        return run.state.sum(), em.check_monotone(run)

    assert "HIGHEST" not in jax.jit(jax.grad(loss, has_aux=True)).lower(jnp.ones(2)).as_text()


@pytest.mark.parametrize(
    ("energy", "x0", "options"),
    [
        (lambda g: jnp.sum(g**2), [1e10, 1e10], {}),
        (lambda g: jnp.linalg.norm(g, axis=1).sum() + jnp.sum(g**2), [[0.0, 0], [3, 4]], {"clamp": [[True], [False]]}),
        (lambda g: (g - 1e6) ** 2, 1e6 + 1, {"step": 1.25}),
    ],
    ids=["overflow", "clamped kink", "far from 0"],
)
def test_rises_that_a_tolerance_could_hide(energy, x0, options):
    options = {"step": 1.5} | {name: np.array(value) for name, value in options.items()}
    run = em.descend(energy, jnp.array(x0), steps=2, **options)
    assert em.check_monotone(run).first_rise == 0
    for tolerance in (np.inf, np.nan):
        assert not em.check_monotone(dataclasses.replace(run, resolution=jnp.full(2, tolerance)))


def test_a_small_rise_is_not_hidden_by_larger_noise_before_it():
    def edit(x, t):  # one unit in the last place of a large energy, and later a doubling of a small one
        return jnp.array([1e3, 1e3 + 3 * 2**-14, 1e-3, 1.5e-3])[t]

    assert em.check_monotone(em.descend(lambda g: (g + g) ** 2 / 3, 1e3, steps=3, step=0.0, edit=edit)).first_rise == 2


@pytest.mark.slow
@pytest.mark.parametrize("rule", [em.Backtracking(), em.Accelerated()], ids=["backtracking", "accelerated"])
def test_converged_is_only_said_at_a_minimum(rule):
    turn = jnp.array([[0.6, 0.8], [-0.8, 0.6]])
    cases = [
        (lambda g: 1e19 * jnp.sum((g - 3) ** 2), (1, 2), (3, 3)),
        (lambda g: 1e-16 * jnp.sum((g - 3) ** 2), (1, 2), (3, 3)),
        (lambda g: jnp.sum(jnp.exp(g) - g), (45, 1), (0, 0)),
        (lambda g: 1e8 * (g[0] - 1) ** 2 + (g[1] - 1) ** 2, (0.3, 5), (1, 1)),
        (lambda g: jnp.array([1e8, 1]) @ (turn @ (g - 1)) ** 2, (0.3, 5), (1, 1)),
        (lambda g: 10 * jnp.abs(g[0] - 0.1) + 1e-3 * (g[1] - 1) ** 2 + 1, (0.7, 5), (0.1, 1)),
    ]
    energies, starts, minima = zip(*cases, strict=True)
    runs = jax.lax.map(
        lambda inputs: em.descend(any_of(energies, inputs[0]), inputs[1], steps=1000, step=rule),
        (jnp.arange(len(cases)), jnp.array(starts, float)),
    )
    converged = np.asarray(runs.status) == em.Status.CONVERGED
    assert converged[:3].all()
    np.testing.assert_allclose(runs.state[converged], np.array(minima)[converged], atol=0.03)


def test_a_run_that_diverges_into_pure_noise_fails():
    def energy(g):  # the second part is 1 in exact arithmetic, and anything at all for a large g
        return g**2 + jnp.exp(jnp.minimum(3 * g**2 - (g * 3) * g, 80))

    assert em.check_monotone(em.descend(energy, 1.0, steps=40, step=0.0, edit=lambda x, t: 1.3 * x)).first_rise == 0


def test_a_largest_step_that_is_too_small_stalls():
    run = em.descend(lambda g: (g - 3) ** 2, 1.0, steps=5, step=em.Backtracking(max_step=1e-12))
    assert run.status == em.Status.STALLED
