import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em

SEARCHES = pytest.mark.parametrize("rule", [em.Backtracking(), em.Accelerated()], ids=["backtracking", "accelerated"])


@pytest.mark.slow
@SEARCHES
def test_random_quadratics_converge_to_the_right_gradient_and_stay_bounded_on_the_way(rule, rng):
    count, width = 1000, 4
    stiffness = 10 ** rng.uniform(0, 3, (count, width))
    # Half of them start at rest in some directions, and half are rotated.
    centres = rng.normal(size=(count, width)) * (rng.random((count, width)) < np.linspace(0.5, 1.5, count)[:, None])
    axes = np.where(
        np.arange(count)[:, None, None] % 2, np.linalg.qr(rng.normal(size=(count, width, width)))[0], np.eye(4)
    )
    stiffness[0], centres[0] = (1, 10, 1, 1), (1, 0, 0, 0)

    def gradients(steps):
        def end(centre, k, axes):
            run = em.descend(
                lambda g: jnp.sum(k * (axes @ (g - centre)) ** 2), jnp.zeros(width), steps=steps, step=rule
            )
            return run.state.sum(), run

        return jax.jit(jax.vmap(jax.grad(end, has_aux=True)))(centres, stiffness, axes)

    for steps, least in ((40, 1), (3000, 900)):
        gradient, runs = gradients(steps)
        converged = np.asarray(runs.status) == em.Status.CONVERGED
        assert converged[0]
        assert converged.sum() >= least
        assert (runs.status != em.Status.STALLED).all()
        np.testing.assert_allclose(gradient[converged], 1, rtol=0.01)
        np.testing.assert_allclose(runs.state[converged], centres[converged], atol=1e-3)
        assert np.abs(gradient).max() < 12


@pytest.mark.slow
@SEARCHES
def test_a_rejected_step_adds_nothing(rule):
    def end(centre):
        return em.descend(lambda g: jnp.cosh(g - centre), 0.0, steps=30, step=rule).state

    def early(centre):
        return em.descend(lambda g: jnp.cosh(g - centre), 0.0, steps=2, step=rule).state

    at_rest, on_the_way = jax.jit(lambda c: (jax.grad(end)(c), jax.jacfwd(early)(c)))(6.0)
    np.testing.assert_allclose(at_rest, 1, rtol=1e-3)
    chex.assert_tree_all_finite(on_the_way)


@pytest.mark.parametrize("step", [2 / 3, em.Backtracking(2 / 3)], ids=["fixed", "backtracking"])
def test_a_step_that_is_never_taken_adds_nothing(step):
    def end(centre, start):  # one step from 1 lands on the centre, where the curvature is infinite
        return em.descend(lambda g: jnp.abs(g - centre) ** 1.5, start, steps=4, step=step, tol=1e-6).state

    gradient = jax.jit(jax.vmap(jax.grad(end), (None, 0)))(0.0, jnp.array([1.0, 0.0, 9.0]))
    np.testing.assert_allclose(gradient[:2], [0.5, 0])
    chex.assert_tree_all_finite(gradient)


@pytest.mark.slow
def test_a_search_that_ends_in_a_valley_or_on_a_ring_keeps_the_gradient_of_its_steps():
    def ends(centre, start):
        def energy(g):
            return jnp.stack([(g[0].sum() - centre) ** 2, (g[1] @ g[1] - centre) ** 2, jnp.sum((g[2] - centre) ** 2)])

        run = em.descend(energy, start, steps=200, step=em.Backtracking(0.01), groups=em.Groups(np.arange(3), 3))
        return run.state[:, 0], run.status

    start = jnp.array([[0.3, 0.1], [0.6, 0.8], [0.0, 0.0]])
    (by_centre, by_start), status = jax.jit(jax.jacrev(ends, (0, 1), has_aux=True))(2.0, start)
    assert (status == em.Status.CONVERGED).all()
    np.testing.assert_allclose(by_centre, [0.5, 0.6 / 8**0.5, 1], rtol=0.01)
    expected = [[0.5, -0.5], [2**0.5 * 0.64, -(2**0.5) * 0.48], [0, 0]]
    np.testing.assert_allclose(np.einsum("iij->ij", by_start), expected, atol=0.01)


@pytest.mark.slow
@SEARCHES
def test_under_layer_norm_a_converged_search_has_the_gradient_of_its_minimum(rule, rng):
    stiffness, start = jnp.array([[1.0, 3, 10, 30, 2]]), rng.normal(size=(1, 5)).astype(np.float32)
    target = jnp.array([[1.5, -1.0, 0.2, -0.6, 0.4]])

    def loss(target, **options):
        run = em.descend(lambda g: jnp.sum(stiffness * (g - target) ** 2), start, activation=em.LayerNorm(), **options)
        return jnp.sum(jnp.sin(run.activation)), run.status

    search = jax.grad(lambda t: loss(t, steps=2000, step=rule), has_aux=True)
    (outside, inside), status = jax.jit(jax.vmap(search))(jnp.stack([2 * target, target / 2]))
    assert (status == em.Status.CONVERGED).all()
    on_sphere = {"steps": 3000, "step": 0.01, "edit": lambda x, t: em.LayerNorm()(x)}
    expected, _ = jax.jit(jax.grad(lambda t: loss(t, **on_sphere), has_aux=True))(2 * target)
    np.testing.assert_allclose(outside, expected, atol=0.01 * np.abs(expected).max())
    # Inside the sphere, x shrinks until the norm's ε counts, and only the mean of g is held.
    shares = np.asarray(1 / stiffness / jnp.sum(1 / stiffness))
    slope = np.cos(target / 2 - shares * target.sum() / 2)
    np.testing.assert_allclose(inside, slope - np.sum(shares * slope), atol=0.01)


@pytest.mark.slow
def test_a_converged_search_has_second_derivatives():
    def end(k):  # rests at 1/k
        return em.descend(lambda g: k * g**2 / 2 - g, 0.0, steps=50, step=em.Backtracking()).state

    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(end)))(3.0), 2 / 27, rtol=2e-3)


def test_a_search_needs_no_second_derivative_unless_it_is_differentiated():
    def on_host(fn):
        return lambda g: jax.pure_callback(fn, jax.ShapeDtypeStruct((), g.dtype), g, vmap_method="sequential")

    energy = jax.custom_vjp(on_host(lambda g: np.square(g - 1)))
    energy.defvjp(lambda g: (energy(g), g), lambda g, cotangent: (cotangent * on_host(lambda g: 2 * (g - 1))(g),))
    run = em.descend(energy, 3.0, steps=40, step=em.Backtracking(0.3))
    assert run.status == em.Status.CONVERGED
    np.testing.assert_allclose(run.state, 1, atol=1e-5)


@pytest.mark.parametrize("decay", [False, True])
def test_an_implicit_gradient_is_linear_in_the_cotangent(decay):
    curvature, scales = jnp.array([1.0, 2.0, 4.0]), np.float32([1e-30, 1e-20, 1e-8, 0, 1, 1e20, 1e30])

    def loss(theta, scale):
        options = {"steps": 200, "step": 0.2, "tol": 1e-5, "decay": decay, "implicit": True}
        return (
            scale * em.descend(lambda x: jnp.sum(curvature * x**2 / 2 - theta * x), jnp.zeros(3), **options).state.sum()
        )

    gradient = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(jnp.ones(3), scales)
    np.testing.assert_allclose(gradient, scales[:, None] / (np.asarray(curvature) + decay), rtol=1e-4)


@pytest.mark.parametrize("decay", [False, True])
def test_groups_have_implicit_gradients_of_their_own(decay):
    stiffness = jnp.array([[1.0, 1.0], [3.0, 20.0], [1.0, -decay / 2]])  # the last has a level direction

    def loss(centres, weights):
        options = {"steps": 900, "step": 0.02, "tol": 1e-4, "decay": decay, "implicit": True}
        run = em.descend(
            lambda g: stiffness * (g - centres) ** 2, jnp.zeros((3, 2)), groups=em.Groups(np.arange(3), 3), **options
        )
        return jnp.sum(weights[:, None] * run.state)

    centres, weights = jnp.array([[1.0, 2], [1, 2], [1, 0]]), jnp.array([[1e6, 1, 1], [1, 1e-6, 0]])
    gradient = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(centres, weights)
    expected = 2 * stiffness[:2] / (2 * stiffness[:2] + float(decay))
    np.testing.assert_allclose(gradient[:, :2], weights[:, :2, None] * expected[None], rtol=1e-4)
    assert np.isnan(gradient[0, 2]).all()
    assert (gradient[1, 2] == 0).all()


@pytest.mark.parametrize("step", [0.1, None, em.LBFGS()], ids=["fixed", "default", "lbfgs"])
def test_a_gradient_may_be_taken_outside_vmap_where_only_some_results_depend_on_the_example(step):
    def loss(centre):
        def one(constant):
            run = em.descend(lambda g: {"bowl": (g - centre) ** 2, "level": constant}, 0.0, steps=60, step=step)
            return run.state + run.terms["bowl"][0] + run.energy[-1]

        return jax.vmap(one)(jnp.arange(3.0)).mean()

    np.testing.assert_allclose(jax.jit(jax.grad(loss))(2.0), 5, rtol=1e-4)
