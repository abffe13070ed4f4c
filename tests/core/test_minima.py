"""A search reaches the minimum to the precision of the gradient, and says `CONVERGED` only there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em
from energy_models.hopfield import lagrangians

CONVERGED, STALLED = em.Status.CONVERGED, em.Status.STALLED
RULES = {"backtracking": em.Backtracking(), "accelerated": em.Accelerated(), "lbfgs": em.LBFGS()}
WIDTH = 12


def q(y, w=(1.0, 2.0)):
    return jnp.sum(np.float32([1, 10]) * (y - jnp.asarray(w)) ** 2) / 2 + 1


def convex_problems(count, largest_condition, seed=0):
    """Each has a matrix whose square has a random condition, a minimum, a constant, and a flag for the quadratics."""
    rng = np.random.default_rng(seed)
    conditions = np.append(
        largest_condition ** rng.uniform(size=count // 2), [largest_condition] * (count - count // 2)
    )
    roots = np.sqrt(conditions[:, None] ** np.linspace(0, 1, WIDTH))[..., None]
    matrices = roots * np.linalg.qr(rng.normal(size=(count, WIDTH, WIDTH)))[0]
    constants = rng.choice([0, 1, 1e3, 1e4], count)
    return *map(np.float32, (matrices, rng.normal(size=(count, WIDTH)), constants)), rng.random(count) < 0.5


def convex(g, matrix, minimum, constant, is_quadratic):
    z = matrix @ (g - minimum)
    return constant + jnp.sum(jnp.where(is_quadratic, z**2 / 2, 2 * (jax.nn.softplus(z) + jax.nn.softplus(-z))))


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "steps"), [("backtracking", 4000), ("accelerated", 4000), ("lbfgs", 1500)])
def test_a_converged_state_is_within_a_thousandth_of_the_minimum(rule, steps):
    problems = convex_problems(120, 1e4)
    runs = jax.vmap(lambda *args: em.descend(convex, np.zeros(WIDTH), steps=steps, step=RULES[rule], args=args))(
        *problems
    )
    converged = np.asarray(runs.status) == CONVERGED
    error = np.linalg.norm(runs.state - problems[1], axis=1) / np.linalg.norm(problems[1], axis=1)
    assert (np.diff(runs.energy) <= 0).all()
    assert error[converged].max() < 1e-3
    assert converged.mean() >= (0.2 if rule == "backtracking" else 0.95)
    # The curve shows the lower of two energies that cannot be told apart, and so stays within rounding of the truth.
    np.testing.assert_allclose(runs.energy[:, -1], jax.vmap(convex)(runs.state, *problems), rtol=4e-6, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["accelerated", "lbfgs"])
@pytest.mark.parametrize("way", ["descend", "implicit", "at_minimum"])
def test_the_gradient_at_a_minimum_is_within_a_hundredth(rule, way):
    matrices, minima, *rest = convex_problems(40, 1e3, seed=1)

    def loss(minimum, matrix, *rest):
        options = {"steps": 2000, "step": RULES[rule], "args": (matrix, minimum, *rest)}
        if way == "at_minimum":
            return em.losses.at_minimum(convex, np.zeros(WIDTH), jnp.sum, **options)
        run = em.descend(
            convex, np.zeros(WIDTH), **options, **({"implicit": True, "tol": 1e-3} if way == "implicit" else {})
        )
        return run.state.sum(), run

    gradient, runs = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(minima, matrices, *rest)
    assert (runs.derivative == em.Derivative.IMPLICIT).all()
    np.testing.assert_allclose(gradient, 1, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["accelerated", "lbfgs"])
def test_equilibrium_propagation_is_within_3_percent_at_any_nudge(rule):
    matrices, minima, *rest = convex_problems(12, 10, seed=2)

    def loss(minimum, nudge, matrix, *rest):
        options = {"steps": 300, "step": RULES[rule], "tol": 1e-4, "args": (matrix, minimum, *rest)}
        return em.losses.equilibrium_propagation(convex, np.zeros(WIDTH), jnp.sum, nudge=nudge, **options)

    nudges = np.float32([0.1, 0.01, 0.001] * 4)
    gradient, runs = jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(minima, nudges, matrices, *rest)
    assert (runs.status == CONVERGED).all()
    np.testing.assert_allclose(gradient, 1, rtol=0.03)


@pytest.mark.slow
def test_equilibrium_propagation_reports_a_nudged_descent_that_did_not_converge():
    options = {"nudge": 0.1, "steps": 3, "step": 0.01, "tol": 1e-4}
    _, run = em.losses.equilibrium_propagation(q, jnp.array([1.0, 2.0]), jnp.sum, **options)
    assert (run.steps_taken, run.status) == (0, em.Status.STEP_LIMIT)


@pytest.mark.slow
def test_at_minimum_truncates_only_when_asked_or_far_from_a_minimum():
    def gradients(w):
        def of(**options):
            return jax.grad(
                lambda w: em.losses.at_minimum(q, jnp.zeros(2), jnp.sum, args=(w,), **options), has_aux=True
            )(w)

        return of(steps=100), of(steps=100, differentiated=1, step=0.1), of(steps=2, step=0.1)

    (true, run), (asked, _), (far, early) = jax.jit(gradients)(jnp.array([1.0, 2.0]))
    np.testing.assert_allclose([true, asked, far], [[1, 1], [0.1, 1], [0.1, 1]], rtol=1e-4)
    assert (run.derivative, early.derivative) == (em.Derivative.IMPLICIT, em.Derivative.STEPS)


@pytest.mark.parametrize("rule", RULES)
def test_with_tol_converged_means_that_it_was_met(rule):
    def descend(tol):
        run = em.descend(
            lambda y: q(y, np.float32([1, 2]) / 3) + y[0] / 7, jnp.zeros(2), steps=500, step=RULES[rule], tol=tol
        )
        return run.status, jnp.abs(jax.grad(lambda y: q(y, np.float32([1, 2]) / 3) + y[0] / 7)(run.state)).max()

    tolerances = np.float32([1e-2, 1e-5, 1e-12])
    status, residual = jax.vmap(descend)(tolerances)
    assert (status[:2] == CONVERGED).all()
    assert ((status == CONVERGED) == (residual <= tolerances)).all()
    assert status[2] in (CONVERGED, STALLED)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [0.3, em.Backtracking(), em.Accelerated()], ids=["fixed", "backtracking", "accelerated"]
)
@pytest.mark.parametrize("tol", [None, 1e-4])
def test_a_unit_that_is_pushed_out_of_saturation_goes_on(step, tol):
    """Beside each such unit is one that is pushed into saturation, and one that is free."""
    activation = {"relu": lagrangians.relu(), "tanh": lagrangians.tanh()}
    targets = {"relu": np.float32([1, -1, 0.5]), "tanh": np.float32([0, 2, 0.5])}

    def descend(x):
        def energy(g):
            return sum(jnp.sum((g[name] - targets[name]) ** 2) for name in g)

        return em.descend(energy, x, steps=400, step=step, tol=tol, activation=activation)

    starts = {
        "relu": [[-0.1, -1, 0.5], [-40, -1, 0.5], [1, -1, 0.5]],
        "tanh": [[0, 20, 0.5493], [0, 20, 0.5493], [6, 20, 0.5493]],
    }
    runs = jax.vmap(descend)({name: np.float32(x) for name, x in starts.items()})
    np.testing.assert_allclose(runs.activation["relu"], [[1, 0, 0.5]] * 3, atol=1e-3)
    np.testing.assert_allclose(runs.activation["tanh"], [[0, 1, 0.5]] * 3, atol=1e-3)
    assert (runs.status == (em.Status.STEP_LIMIT if step == 0.3 and tol is None else CONVERGED)).all()


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_a_search_that_stops_on_a_kink_of_a_lasso_does_not_say_converged(rule, rng):
    matrices, targets = rng.normal(size=(64, 12, 6)), rng.normal(size=(64, 12))
    answers = np.zeros((64, 6))
    for _ in range(3000):  # proximal gradient steps, in float64
        moved = answers - 0.02 * np.einsum("bmn,bm->bn", matrices, np.einsum("bmn,bn->bm", matrices, answers) - targets)
        answers = np.sign(moved) * np.maximum(np.abs(moved) - 0.02, 0)

    def descend(matrix, target, constant):
        def energy(g):
            return jnp.sum((matrix @ g - target) ** 2) / 2 + jnp.abs(g).sum() + constant

        return em.descend(energy, jnp.ones(6), steps=1000, step=RULES[rule])

    runs = jax.vmap(descend)(np.float32(matrices), np.float32(targets), np.float32([0, 1e4] * 32))
    error, converged = np.abs(runs.state - answers).max(1), np.asarray(runs.status) == CONVERGED
    assert (runs.status == STALLED).any()
    assert error[converged].max(initial=0) < 1e-3


@pytest.mark.slow
def test_a_stiff_direction_does_not_spoil_the_derivative_along_soft_ones():
    curvature = np.float32([100, 1, 0.05])

    def end(b):
        start = jnp.stack([b[0], 0, 0])
        run = em.descend(lambda g: jnp.sum(curvature * (g - b) ** 2) / 2, start, steps=8, step=em.Backtracking(0.3))
        return run.state, run

    b = jnp.array([0.0, 1, 1])
    (backward, run), forward = jax.jit(
        lambda b: (jax.jacrev(end, has_aux=True)(b), jax.jacfwd(lambda b: end(b)[0])(b))
    )(b)
    assert run.derivative == em.Derivative.STABILISED
    np.testing.assert_allclose(np.diag(backward), [1, 1.03, 0.52], rtol=0.2)
    np.testing.assert_allclose(forward, backward, atol=1e-4)


@pytest.mark.slow
def test_lbfgs_keeps_clamps_groups_and_the_parts_of_a_pytree_apart():
    scales, clamp = np.float32([[1], [300], [0.01]]), {"a": np.array([False, True]), "b": False}

    def descend(x, scales):
        def energy(g):
            return jnp.sum(scales * (g["a"] - g["b"][:, None]) ** 2 + jnp.cosh(g["a"] - 1), 1)

        groups = em.Groups(np.arange(len(scales)), len(scales))
        return em.descend(energy, x, steps=100, step=em.LBFGS(), clamp=clamp, groups=groups)

    x0 = {"a": np.float32([[3, 1], [-2, 1], [0, 1]]), "b": np.float32([0, 4, 2])}
    packed, alone = descend(x0, scales), descend(jax.tree.map(lambda a: a[1:2], x0), scales[1:2])
    assert (packed.status == CONVERGED).all()
    np.testing.assert_allclose(jax.tree.leaves(packed.state)[0], 1, atol=1e-4)
    np.testing.assert_allclose(packed.state["b"], 1, atol=1e-4)
    np.testing.assert_allclose(packed.energy[1, :8], alone.energy[0, :8], rtol=1e-3)


@pytest.mark.parametrize("options", [{"activation": lagrangians.tanh()}, {"activation": em.LayerNorm(), "decay": True}])
def test_lbfgs_says_why_it_refuses_an_activation(options):
    with pytest.raises(ValueError, match=r"can saturate.*Use em\.Accelerated"):
        em.descend(q, jnp.zeros(2), steps=3, step=em.LBFGS(), **options)


@pytest.mark.slow
def test_the_default_step_never_rises_and_is_the_plain_one_where_that_does_not():
    def descend(stiffness, step):
        def end(centre):
            run = em.descend(lambda g: stiffness * (g - centre) ** 2, 1.0, steps=60, step=step)
            return run.state, run

        return jax.grad(end, has_aux=True)(0.0)

    stiffness = np.float32([0.3, 9, 11, 1e6])
    (gradient, runs), (expected, plain) = jax.jit(jax.vmap(lambda k: (descend(k, None), descend(k, 0.1))))(stiffness)
    assert (np.diff(runs.energy) <= 0).all()
    assert em.check_monotone(plain).ok.tolist() == [True, True, False, False]
    np.testing.assert_allclose(runs.energy[:2], plain.energy[:2], rtol=1e-4)
    np.testing.assert_allclose(gradient, [*expected[:2], 1, 1], rtol=1e-4)
    assert np.abs(runs.state[2:]).max() < 1e-3
    assert em.descend(lambda g: 11 * g**2, 1.0, steps=60).energy[-1] < 1e-9


def test_the_default_step_goes_on_through_rounding_noise_and_stalls_on_a_wrong_gradient():
    def cancelling(g):
        return jnp.sum(np.float32([1, 3]) * (g**2 - 2 * 4.3 * g + 4.3**2))

    def lying(g):
        return 2 * jax.lax.stop_gradient(jnp.sum(g**2)) - jnp.sum(g**2)

    sound, wrong = jax.jit(lambda x: [em.descend(e, x, steps=200) for e in (cancelling, lying)])(jnp.ones(2))
    assert (sound.step_sizes == np.float32(0.1)).all()
    np.testing.assert_allclose(sound.state, 4.3, rtol=1e-6)
    assert wrong.status == STALLED
    np.testing.assert_allclose(wrong.state, 1, atol=1e-4)


@pytest.mark.parametrize(
    "step", [0.5, em.Backtracking(), em.Accelerated()], ids=["fixed", "backtracking", "accelerated"]
)
@pytest.mark.parametrize("width", [3, 20])
def test_each_rule_finds_the_minimum_on_a_simplex_from_a_wrong_corner(step, width):
    wanted, start = np.float32([0.9, 0.5, *[-1] * (width - 2)]), 500 * np.eye(width, dtype=np.float32)[-1]
    run = em.descend(
        lambda p: jnp.sum((p - wanted) ** 2) / 2, start, steps=60, step=step, tol=1e-5, activation=em.Simplex()
    )
    assert run.status == CONVERGED
    np.testing.assert_allclose(run.activation, [0.7, 0.3, *[0] * (width - 2)], atol=1e-4)
