from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

import energy_models as em
from energy_models.kernels import edges

NODES, ROOM = 9, 48


def weights_of(rng):
    return rng.normal(size=(NODES, 6)), *(0.5 * rng.normal(size=(2, 2, 6, 3))), rng.uniform(0.2, 2, 2)


def with_derivatives(energy, inputs, direction):
    gradient = jax.grad(lambda inputs: energy(*inputs))
    curvature = jax.grad(lambda at: sum(map(jnp.vdot, gradient(at), direction)))(inputs)
    return energy(*inputs), gradient(inputs), curvature, jax.jvp(gradient, (inputs,), (direction,))[1]


def test_equals_dense_masked_attention_on_directed_graphs_with_isolated_nodes(float64):
    @jax.jit
    def both(inputs, direction, senders, receivers, present):
        mask = jnp.zeros((NODES, NODES), bool).at[receivers, senders].max(present)
        return [
            with_derivatives(energy, inputs, direction)
            for energy in (
                lambda *inputs: em.energies.graph_attention(*inputs, senders, receivers, edge_mask=present),
                lambda *inputs: em.energies.attention(*inputs, mask=mask, implementation="reference"),
            )
        ]

    @given(st.integers(0, 2**31), st.integers(0, ROOM))
    def check(seed, count):
        rng = np.random.default_rng(seed)
        senders, receivers = np.divmod(rng.permutation((NODES - 2) ** 2)[:ROOM], NODES - 2)  # two nodes have no edge
        sparse, dense = both(weights_of(rng), weights_of(rng), senders, receivers, np.arange(ROOM) < count)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-10, equal_nan=False), sparse, dense)

    check()


@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_chunked_products_equal_the_plain_ones(rng, monkeypatch, on_cpu):
    monkeypatch.setattr(edges, "_CPU_CHUNK", 7 * 6)
    monkeypatch.setattr(edges, "_ACCELERATOR_CHUNK", 2 * 7 * 6)
    a, b = rng.normal(size=(2, 2, 5, 2, 3)).astype(np.float32)
    i, j = rng.integers(0, 5, (2, 2, 23))
    w, row = rng.normal(size=(2, 23, 2)).astype(np.float32), np.arange(2)[:, None]
    summed = np.zeros_like(b)
    np.add.at(summed, (row, i), w[..., None] * b[row, j])
    dot, total = (
        jax.jit(edges._batched, static_argnums=(0, 1))(kernel, on_cpu, first, b, i, j)
        for kernel, first in ((edges._dot, a), (edges._sum, w))
    )
    np.testing.assert_allclose(dot, (a[row, i] * b[row, j]).sum(-1), atol=1e-5)
    np.testing.assert_allclose(total, summed, atol=1e-5)


@pytest.mark.parametrize("types", [("float32", "float64"), ("float64", "float32")])
def test_the_products_promote_mixed_types_and_each_gradient_has_its_inputs_type(rng, float64, types):
    i, j = rng.integers(NODES, size=(2, ROOM))
    for product, shape in ((edges.edge_dot, (NODES, 2, 3)), (edges.edge_sum, (ROOM, 2))):
        inputs = jnp.ones(shape, types[0]), jnp.ones((NODES, 2, 3), types[1])
        value, pull = jax.vjp(partial(product, i=i, j=j), *inputs)
        assert value.dtype == "float64"
        assert tuple(gradient.dtype for gradient in pull(value)) == types


def test_weights_mixing_and_bias_are_differentiable_twice_under_vmap(rng, float64):
    g, *rest = weights_of(rng)
    ends = rng.integers(0, NODES, (2, 20))

    @jax.jit
    def energy(graphs, weights, mixing, bias):
        return jax.vmap(
            lambda g: em.energies.graph_attention(g, *rest, *ends, weights=weights, mixing=mixing, bias=bias)
        )(graphs)

    check_grads(
        energy,
        (np.stack([g, -g / 2]), rng.normal(size=(20, 2)), rng.normal(size=(2, 2)), rng.normal(size=20)),
        2,
        ["rev"],
    )


@pytest.mark.slow
def test_padding_adds_nothing_whatever_it_holds(rng):
    g, *rest = weights_of(rng)
    ends = rng.integers(0, 6, (2, 12))
    padded = np.where(np.arange(NODES)[:, None] < 6, g, np.nan)
    more = np.hstack([ends, [[7, 2, -5], [1, 8, 99]]])
    options = {"edge_mask": np.arange(15) < 14, "valid": np.arange(NODES) < 6, "weights": np.r_[np.ones(14), np.nan]}
    value, slope = jax.jit(jax.value_and_grad(lambda g: em.energies.graph_attention(g, *rest, *more, **options)))(
        padded
    )
    np.testing.assert_allclose(value, em.energies.graph_attention(g[:6], *rest, *ends), rtol=1e-5)
    assert np.isfinite(slope).all()
    assert em.energies.graph_attention(g, *rest, [], []) == 0


def test_an_edge_to_a_missing_node_is_refused_or_under_jit_gives_nan(rng):
    inputs, senders = weights_of(rng), np.array([0, NODES])
    with pytest.raises(ValueError, match=r"senders\[1\] is 9"):
        em.energies.graph_attention(*inputs, senders, [1, 2])
    assert np.isnan(jax.jit(em.energies.graph_attention)(*inputs, senders, np.array([1, 2])))
    with pytest.raises(TypeError, match="integers"):
        em.energies.graph_attention(*inputs, [0.0], [1.0])


@pytest.mark.slow
def test_training_holds_no_feature_vector_for_each_edge():
    nodes, count, width = 1000, 200_000, 256

    def loss(w, g, ends):
        return em.descend(lambda g: em.energies.graph_attention(g, w, w, 0.1, *ends), g, steps=2).state.sum()

    shapes = [
        jax.ShapeDtypeStruct(*spec)
        for spec in (((1, 8, width), "float32"), ((nodes, 8), "float32"), ((2, count), "int32"))
    ]
    assert jax.jit(jax.grad(loss)).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < count * width * 4 / 5
