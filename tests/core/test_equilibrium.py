import jax
import jax.numpy as jnp
import numpy as np
import pytest

import energy_models as em
from energy_models.hopfield import Dense, Hierarchy, lagrangians

pytestmark = pytest.mark.usefixtures("float64")


def both_gradients(loss, inputs):
    return [jax.jit(jax.grad(lambda p, i=implicit: loss(p, implicit=i)))(inputs) for implicit in (True, False)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"separation": "sparsemax"}, {"clamp": np.arange(6) < 2}], ids=str)
def test_equals_the_unrolled_gradient_on_a_hopfield_memory(rng, assert_close, options):
    inputs = {"patterns": rng.normal(size=(5, 6)), "queries": rng.normal(size=(3, 6)), "beta": 0.4}

    def loss(inputs, implicit):
        run = em.retrieve(**inputs, steps=400, tol=1e-11, implicit=implicit, **options)
        return jnp.sum(jnp.sin(run.state)) + run.energy[:, -1].sum()

    implicit, unrolled = both_gradients(loss, inputs)
    assert np.abs(unrolled["patterns"]).max() > 0.1
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7), implicit, unrolled)


@pytest.mark.slow
def test_equals_the_unrolled_gradient_on_a_hierarchy(rng, assert_close):
    inputs = {"low": 0.6 * rng.normal(size=(5, 4)), "high": rng.normal(size=(4, 3)), "cue": rng.normal(size=5)}

    def loss(inputs, implicit):
        layers = {"in": None, "mid": lagrangians.tanh(), "top": lagrangians.softmax(1.5)}
        net = Hierarchy(layers, [Dense("in", "mid", inputs["low"]), Dense("mid", "top", inputs["high"])])
        run = net.descend(
            {"in": inputs["cue"]}, steps=300, tol=1e-11, clamp={"in": np.arange(5) < 3}, implicit=implicit
        )
        return jnp.sum(run.state["in"] ** 2) + jnp.sum(run.activation["top"] ** 2)

    assert_close(*both_gradients(loss, inputs), 1e-7)


def transformer_run(weights, x0, **options):
    def energy(g):
        attention = em.energies.attention(g, weights["wq"], weights["wk"], 0.4)
        return attention + em.energies.dense_memory(g, weights["memories"])

    norm = em.LayerNorm(weights["gamma"], weights["delta"], eps=0.0)
    return em.descend(energy, x0, activation=norm, tol=1e-6, **options)


@pytest.fixture
def transformer(rng):
    shapes = {"wq": (2, 8, 3), "wk": (2, 8, 3), "memories": (12, 8), "delta": (8,)}
    return {name: 0.3 * rng.normal(size=shape) for name, shape in shapes.items()} | {"gamma": 1.1}, rng.normal(
        size=(4, 8)
    )


@pytest.mark.slow
def test_on_a_transformer_it_is_the_derivative_of_g_and_refuses_x(transformer, assert_close):
    weights, x0 = transformer

    def loss(weights, implicit, field="activation", start=x0):
        run = transformer_run(weights, start, steps=600, step=em.Accelerated(), implicit=implicit)
        return jnp.sum(jnp.sin(getattr(run, field)))

    def unrolled(weights):
        # Plain steps on the sphere: left to grow, x would slow g before its derivative had settled.
        on_sphere = em.LayerNorm(eps=0.0)
        run = transformer_run(weights, x0, steps=3000, step=0.3, edit=lambda x, t: on_sphere(x))
        return jnp.sum(jnp.sin(run.activation)), run.state

    expected, rest = jax.jit(jax.grad(unrolled, has_aux=True))(weights)
    near = rest + 0.05 * x0
    assert_close(jax.jit(jax.grad(lambda w: loss(w, True, start=near)))(weights), expected, 1e-4)
    assert np.isnan(jax.jit(jax.grad(lambda w: loss(w, True, "state", near)))(weights)["wq"]).all()


@pytest.mark.slow
def test_a_state_that_is_not_at_rest_is_reported(transformer):
    weights, x0 = transformer

    def loss(weights):
        return transformer_run(weights, x0, steps=12, implicit=True).activation[0, 0]

    assert np.isfinite(loss(weights))
    with pytest.raises(em.NotConverged, match="STEP_LIMIT"):
        jax.grad(loss)(weights)
    assert np.isnan(jax.jit(jax.grad(loss))(weights)["memories"]).all()


@pytest.mark.slow
def test_only_the_examples_that_are_not_at_rest_get_nan():
    def end(centre, stiffness):
        run = em.descend(lambda g: stiffness * (g - centre) ** 2, 0.0, steps=60, step=0.25, tol=1e-9, implicit=True)
        return run.state

    np.testing.assert_allclose(jax.vmap(jax.grad(end))(jnp.ones(2), jnp.array([1.0, 1e-3])), [1, np.nan])


def test_a_search_that_stops_short_of_tol_is_not_at_rest():
    run = em.descend(
        lambda g: jnp.abs(g - 1) + g**2 / 4, 0.3, steps=200, step=em.Backtracking(), tol=0.1, implicit=True
    )
    assert (run.status, run.derivative) == (em.Status.STALLED, em.Derivative.UNDEFINED)


def test_a_valley_has_no_implicit_gradient():
    def end(centre):  # where it rests along the valley depends on the path
        return em.descend(lambda g: (g.sum() - centre) ** 2, jnp.zeros(2), steps=99, tol=1e-9, implicit=True).state[0]

    assert np.isnan(jax.jit(jax.grad(end))(1.0))


@pytest.mark.slow
def test_its_memory_does_not_grow_with_the_steps(rng):
    patterns, query = rng.normal(size=(8, 512)), rng.normal(size=512)

    def memory(steps, implicit):
        def loss(patterns):
            return em.retrieve(patterns, query, beta=0.01, steps=steps, tol=1e-9, implicit=implicit).state.sum()

        return jax.jit(jax.grad(loss)).lower(patterns).compile().memory_analysis().temp_size_in_bytes

    assert memory(1000, True) < 1.1 * memory(10, True)
    assert memory(1000, False) > 10 * memory(1000, True)


def test_it_needs_tol():
    with pytest.raises(ValueError, match="needs tol"):
        em.descend(jnp.sum, jnp.ones(2), steps=3, implicit=True)
