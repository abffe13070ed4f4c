import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import find, given, settings

import energy_models as em
from energy_models import testing

ET_WEIGHTS = {"wq": (2, 8, 4), "wk": (2, 8, 4), "memories": (16, 8)}


def et(g, w):
    return {
        "attention": em.energies.attention(g, w["wq"], w["wk"], 0.5),
        "memory": em.energies.dense_memory(g, w["memories"]),
    }


@pytest.mark.slow
@settings(max_examples=12)
@given(testing.states((5, 8)), testing.weights(ET_WEIGHTS))
def test_the_energy_transformer_descends(x0, w):
    run = testing.assert_descends(et, x0, step=em.Backtracking(), args=(w,), activation=em.LayerNorm())
    assert run.energy.shape == (51,)


def test_a_further_example_compiles_no_program(compilations):
    def energy(g, scale):
        return scale * jnp.sum(jnp.cos(g))

    testing.assert_descends(energy, jnp.ones(3), args=(jnp.float32(1),))
    x0, scale = jnp.arange(3.0), jnp.float32(2)
    with compilations() as seen:
        testing.assert_descends(energy, x0, args=(scale,))
    assert seen == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "energy",
    [
        lambda g: jnp.sum(g**2),
        lambda g: 1e6 + jnp.sum(jnp.cos(g)),
        lambda g: jnp.sum(jnp.sin(30 * g)) / 900,
        lambda g: jnp.sum(jax.nn.relu(g)),
        lambda g: jnp.sum(g**3) / 1000,
        lambda g: jnp.sum(g.astype(jnp.bfloat16) ** 2),
    ],
)
@pytest.mark.parametrize("x0", [np.zeros(3), np.array([0.5, -1.0, 2.0])])
def test_true_gradients_pass(energy, x0):
    assert testing.assert_descends(energy, x0, steps=200).steps_taken == 200


def test_a_rise_fails():
    with pytest.raises(em.EnergyRose):
        testing.assert_descends(lambda g: jnp.sum(g**2), jnp.ones(2), step=1.1)


def test_a_stall_fails():
    def flipped(g):
        return 2 * jax.lax.stop_gradient(jnp.sum(g**2)) - jnp.sum(g**2)

    with pytest.raises(AssertionError, match="stalled after 0 steps"):
        testing.assert_descends(flipped, jnp.ones(2), step=em.Backtracking())


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["no key term", "no gradient", "5% short"])
def test_a_gradient_that_descends_but_is_not_the_energys_fails(fault, reference):
    r = reference("et_block")

    def energy(g):
        frozen = jax.lax.stop_gradient(g)
        g, keys = {"no key term": (g, frozen), "no gradient": (frozen, None)}.get(
            fault, (g + 0.05 * (frozen - g), None)
        )
        return em.energies.attention(g, r["wq"], r["wk"], 0.5, key_tokens=keys) + em.energies.dense_memory(g, r["xi"])

    with pytest.raises(AssertionError, match="disagrees with finite differences"):
        testing.assert_descends(energy, r["x0"], steps=3, step=0.01, activation=em.LayerNorm())


@pytest.mark.parametrize(
    "energy",
    [
        jnp.sum,
        lambda g: jnp.sum(g**2) + 0.01 * jnp.sum(g**3),
        lambda g: jnp.sum(g[1:] ** 2) - 0.1 * g[0] ** 2,
        lambda g: -jnp.log1p(jnp.sum(g**2)),
        lambda g: -jnp.sum(jnp.exp(g)),
        lambda g: jnp.sum(g[1:] ** 2) + g[0],
    ],
)
def test_finds_an_energy_that_is_unbounded_below(energy):
    with pytest.raises(AssertionError, match="unbounded below"):
        testing.assert_bounded_below(energy, jnp.zeros(20))


@pytest.mark.parametrize(
    "energy",
    [
        lambda g: jnp.sum((g**2 - 1) ** 2),
        lambda g: jnp.sum(jnp.cos(g)),
        lambda g: jnp.sum(jnp.exp(g)),
        lambda g: jnp.sum((g - 1000) ** 2),
        lambda g: 1 / (1 + jnp.linalg.norm(g)),
    ],
)
def test_bounded_energies_pass(energy):
    assert testing.assert_bounded_below(energy, jnp.zeros(5)) is None


@pytest.mark.slow
def test_layer_norm_is_what_bounds_the_energy_transformer(reference):
    r = reference("et_block")
    options = {"args": ({**r, "memories": r["xi"]},)}
    testing.assert_bounded_below(et, r["x0"], activation=em.LayerNorm(), **options)
    with pytest.raises(AssertionError, match="unbounded below"):
        testing.assert_bounded_below(et, r["x0"], **options)


@pytest.mark.parametrize(
    "activation",
    [em.LayerNorm(1.3, np.arange(40.0)), em.Lagrangian(jax.nn.logsumexp), jnp.tanh, jax.nn.relu, jax.nn.softmax, None],
)
def test_gradients_of_convex_functions_pass(activation):
    assert testing.assert_convex_gradient(activation, jnp.zeros((3, 40))) is None


class Mislabelled:
    __call__ = staticmethod(jnp.tanh)
    lagrangian = staticmethod(jnp.square)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (lambda x: jnp.linspace(1, 2, 40) * em.LayerNorm()(x), "not symmetric"),
        (lambda x: -em.LayerNorm()(x), "negative eigenvalue"),
        (jax.nn.gelu, "negative eigenvalue"),
        (em.Lagrangian(lambda x: jnp.sum(x**2) - 1.1 * x[0, 0] ** 2), "negative eigenvalue"),
        (Mislabelled(), "its own Lagrangian"),
        (jnp.log, "not finite"),
    ],
)
def test_other_activations_fail(activation, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_convex_gradient(activation, jnp.zeros((3, 40)))


@pytest.mark.slow
def test_strategies_give_the_shapes_and_the_awkward_cases():
    strategy = testing.states({"a": (3, 2), "b": ()}, dtype=jnp.bfloat16)
    patient = settings(max_examples=300)
    repeated = find(strategy, lambda x: x["a"][0, 0] == x["a"][2, 0] != x["a"][0, 1], settings=patient)
    assert (repeated["a"].shape, repeated["b"].shape, repeated["a"].dtype) == ((3, 2), (), jnp.bfloat16)
    assert not find(strategy, lambda x: not x["a"].any(), settings=patient)["a"].any()


def test_a_flat_curve_fails_only_where_a_fall_is_asked_for():
    def dead(g):
        return -jnp.sum(jax.nn.relu(g - 5) ** 2)

    testing.assert_descends(dead, jnp.zeros(3), steps=2)
    with pytest.raises(AssertionError, match="fell by 0 in all"):
        testing.assert_descends(dead, jnp.zeros(3), steps=2, min_fall=1e-3)
    testing.assert_descends(dead, jnp.full(3, 6.0), steps=2, min_fall=1e-3)


@pytest.mark.slow
def test_an_energy_that_descends_may_still_not_train(rng):
    x, w = rng.normal(size=(4, 3)), rng.normal(size=(3, 5))

    def power(g, w):
        return -jnp.sum(jnp.maximum(g @ w, 0) ** 1.5)

    testing.assert_descends(power, x, steps=3, args=(w,))
    with pytest.raises(AssertionError, match=r"through 3 steps is not finite for args\[0\]"):
        testing.assert_trainable(power, x, args=(w,))
    testing.assert_trainable(
        lambda g, w, name: em.energies.dense_memory(g, w, power=1.5), x, args=(w.T, "text"), activation=em.LayerNorm()
    )


@pytest.mark.parametrize("culprit", ["x", r"args\[0\]\['scale'\]"])
def test_a_wrong_gradient_through_the_descent_is_traced_to_its_input(culprit):
    square = jax.custom_jvp(jnp.square)  # its derivative is right, and its second derivative is not
    square.defjvp(lambda g, dg: (square(*g), 2 * jax.lax.stop_gradient(g[0]) * dg[0]))

    def energy(g, w):
        return jnp.sum(w["scale"] * square(g) if culprit == "x" else jax.lax.stop_gradient(w["scale"]) * g**2)

    with pytest.raises(AssertionError, match=f"for {culprit} disagrees with finite differences"):
        testing.assert_trainable(energy, jnp.array([1.0, 2.0]), args=({"scale": 0.8},), steps=1)
