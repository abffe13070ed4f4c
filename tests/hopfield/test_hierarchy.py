import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import energy_models as em
from energy_models.hopfield import Convolution, Dense, Hierarchy, lagrangians
from energy_models.testing import assert_convex_gradient, states, weights


def three_layers(w01, w12, beta=1.5):
    layers = {"0": None, "1": lagrangians.tanh(), "2": lagrangians.softmax(beta)}
    return Hierarchy(layers, [Dense("0", "1", w01), Dense("1", "2", w12)])


def test_the_authors_hierarchy(reference, assert_close, float64):
    r = reference("hopfield")
    net, x0 = three_layers(r["ham_w01"], r["ham_w12"], r["ham_beta"]), {a: r[f"ham_x{a}"] for a in "012"}
    runs = jax.vmap(lambda x: net.descend(x, steps=5, step=r["ham_dt"], record=em.Record()))(x0)
    assert_close(runs.state, {a: r[f"ham_x{a}_step5"] for a in "012"})
    assert_close(runs.energy.T, r["ham_energies"])
    slopes = jax.tree.map(lambda path: (path[:, 0] - path[:, 1]) / r["ham_dt"], runs.records)
    assert_close(slopes, {a: r[f"ham_dEdg{a}"] for a in "012"})


@pytest.mark.slow
def test_safe_steps_never_rise_and_a_long_one_is_reported():
    @jax.jit
    def descend(w, x0):
        block = jnp.zeros((12, 12)).at[:5, 5:9].set(w["01"]).at[5:9, 9:].set(w["12"])
        safe = jnp.minimum(1, 2 / (1 + jnp.linalg.norm(block + block.T, 2)))
        return [three_layers(w["01"], w["12"]).descend(x0, steps=40, step=step) for step in (None, safe, 2.2)]

    @given(weights({"01": (5, 4), "12": (4, 3)}, max_scale=5.0), states({"0": (5,), "1": (4,), "2": (3,)}))
    def check(w, x0):
        in_turn, together, too_long = descend(w, {**x0, "0": x0["0"] + 0.37})
        em.assert_monotone(in_turn)
        em.assert_monotone(together)
        assert not em.check_monotone(too_long).ok

    check()


def test_identity_under_softmax_is_the_modern_hopfield_network(rng, assert_close, float64):
    patterns, query = rng.normal(size=(7, 5)), rng.normal(size=5)
    net = Hierarchy({"image": None, "hidden": lagrangians.softmax(0.8)}, [Dense("image", "hidden", patterns.T)])
    assert_close(
        net.descend({"image": query}, steps=3, clamp=None).state["image"],
        em.retrieve(patterns, query, beta=0.8, steps=3).state,
    )


@pytest.mark.slow
def test_convolutions_biases_and_clamps_descend_and_train(rng):
    image, known = rng.normal(size=(6, 6, 2)), np.arange(6)[:, None, None] < 3
    top = rng.normal(size=(3 * 3 * 4, 5))

    def descend(kernel):
        net = Hierarchy(
            {"image": None, "maps": lagrangians.softmax(2.0), "class": lagrangians.logistic()},
            [Dense("maps", "class", top), Convolution("image", "maps", kernel, stride=2)],
            biases={"class": np.ones(5)},
        )
        run = net.descend({"image": image}, steps=200, clamp={"image": known}, tol=1e-4)
        return run.state["image"].sum(), run

    kernel = rng.normal(size=(2, 2, 2, 4))
    gradient, run = jax.jit(jax.grad(descend, has_aux=True))(kernel)
    em.assert_monotone(run)
    assert (run.status, run.promised) == (em.Status.CONVERGED, True)
    assert run.terms.keys() == {"image to maps", "maps to class", "bias of class", "legendre"}
    assert np.isfinite(gradient).all()
    from_above = np.einsum("ijf,abcf->iajbc", run.activation["maps"], kernel).reshape(6, 6, 2)
    np.testing.assert_allclose(run.state["image"], np.where(known, image, from_above), atol=2e-4)


@pytest.mark.parametrize(
    ("lagrangian", "activation"),
    [
        (lagrangians.relu(3), lambda x: np.maximum(x, 0) ** 2),
        (lagrangians.exponential(0.5), lambda x: np.exp(0.5 * x)),
        (lagrangians.tanh(2.0), lambda x: np.tanh(2 * x)),
        (lagrangians.logistic(2.0), lambda x: jax.nn.sigmoid(2 * x)),
        (lagrangians.softmax(2.0), lambda x: jax.nn.softmax(2 * x)),
        (lagrangians.sphere(3.0), lambda x: 3 * x / np.linalg.norm(x)),
    ],
)
def test_lagrangians(lagrangian, activation):
    x = jnp.array([-60.0, -0.3, 0.0, 0.2, 4.0])
    np.testing.assert_allclose(lagrangian(x), activation(x), rtol=1e-5, atol=1e-7)
    assert_convex_gradient(lagrangian, x)


def test_mistakes():
    layers = {"a": None, "b": lagrangians.tanh()}
    with pytest.raises(ValueError, match="no layer 'c'"):
        Hierarchy(layers, [Dense("a", "c", np.ones((2, 3)))])
    with pytest.raises(ValueError, match="two different layers"):
        Hierarchy(layers, [Dense("a", "a", np.ones((2, 2)))])
    net = Hierarchy(layers, [Dense("a", "b", np.ones((2, 3)))])
    with pytest.raises(ValueError, match="x0 needs the layer 'a'"):
        net.descend({"b": np.ones(3)}, steps=1)
    with pytest.raises(ValueError, match=r"gives shape \(3,\), but that layer has \(4,\)"):
        net.descend({"a": np.ones(2), "b": np.ones(4)}, steps=1)
