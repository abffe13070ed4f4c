import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.nn import HopfieldAssociation, HopfieldLookup, HopfieldPooling

BARE = {"normalise": (), "project": ()}


def association(dim=4, heads=2, **options):
    return HopfieldAssociation(dim, heads, rngs=nnx.Rngs(0), **options)


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("kind", ["assoc", "pool", "lookup"])
def test_the_authors_layers(kind, steps, reference, assert_close, float64):
    r = {name: jnp.asarray(value) for name, value in reference("hopfield").items()}
    sizes = {"head_dim": 5, "value_head_dim": 4, "out_dim": 7, "heads": int(r["layer_heads"])}
    options = {**sizes, "beta": float(r["layer_beta"]), "steps": steps, "param_dtype": jnp.float64, "rngs": nnx.Rngs(0)}
    if kind == "assoc":
        layer = inner = HopfieldAssociation(16, **options)
        inputs, mask = (r["layer_states"], r["layer_stored"]), r["layer_keep"]
    elif kind == "pool":
        layer = HopfieldPooling(16, queries=2, **options)
        inner, inputs, mask = layer.association, (r["layer_stored"],), r["layer_keep"]
        layer.queries[...] = r["pool_queries"]
    else:
        layer = HopfieldLookup(16, 12, values="learned", **options)
        inner, inputs, mask = layer.association, (r["layer_states"],), None
        layer.patterns[...], layer.values[...] = r["lookup_keys"], r["lookup_values"]
    for letter, name in zip("qkvo", ("states", "stored", "values", "output"), strict=True):
        inner.projections[name].kernel[...], inner.projections[name].bias[...] = (
            r[f"{kind}_{w}{letter}"] for w in "wb"
        )
        if name != "output":
            inner.norms[name].scale[...], inner.norms[name].bias[...] = (
                r[f"{kind}_ln{letter}_{w}"] for w in ("scale", "bias")
            )

    assert_close(jax.jit(jax.vmap(layer))(*inputs, mask=mask), r[f"{kind}_out{steps}"])
    if steps == 1:
        assert_close(jax.jit(jax.vmap(layer.weights))(*inputs, mask=mask), r[f"{kind}_weights1"])
    runs = jax.jit(jax.vmap(layer.descend))(*inputs, mask=mask)
    assert runs.energy.shape == (*r[f"{kind}_weights1"].shape[:3], steps + 1)
    em.assert_monotone(runs)


@pytest.mark.slow
def test_each_head_uses_only_its_own_beta(rng, assert_close):
    states, stored = rng.normal(size=(3, 4)), rng.normal(size=(5, 4))
    output = association(beta=(0.5, 4), steps=2, **BARE)(states, stored)
    for head, beta in ((slice(0, 2), 0.5), (slice(2, 4), 4)):
        assert_close(output[:, head], em.retrieve(stored[:, head], states[:, head], beta=beta, steps=2).state, 1e-5)


@pytest.mark.slow
def test_each_state_stops_by_itself():
    layer = association(2, 1, beta=4, steps=50, tol=0.01, **BARE)
    states = np.array([[0.501, 0.499], [0.6, 0.4]])
    np.testing.assert_allclose(layer(states, np.eye(2))[0], layer(states[:1], np.eye(2))[0], rtol=1e-6)
    assert layer(states, np.eye(2))[0, 0] < 0.51 < 0.97 < layer(states, np.eye(2))[1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"steps": 2, "learn_beta": True},
        {"separation": "sparsemax", "normalise_heads": True, "zero_pattern": True, "steps": 2},
        {"values_through_keys": True, "head_dim": 3, "value_head_dim": 5, "affine": False, "use_bias": False},
        {"project": ("values",), "normalise": ("stored",)},
    ],
)
def test_padding_and_an_empty_example_leave_the_others_alone(options, rng, assert_close):
    layer = association(**options)
    states, stored = rng.normal(size=(3, 4)), rng.normal(size=(5, 4))
    mask = np.stack([np.arange(5) < 3, np.zeros(5, bool)])

    def loss(layer):
        output = jax.vmap(lambda mask: layer(states, jnp.where(mask[:, None], stored, jnp.nan), mask=mask))(mask)
        return jnp.sum((output - 1) ** 2), output

    gradient, output = jax.jit(jax.grad(loss, has_aux=True))(layer)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert_close(output[0], layer(states, stored[:3]), 1e-5)
    assert not output[1].any()


def test_the_zero_pattern_takes_what_nothing_else_matches():
    weights = association(2, 1, beta=20, zero_pattern=True, **BARE).weights(-np.ones((1, 2)), np.eye(2))
    np.testing.assert_allclose(weights, [[[0, 0, 1]]], atol=1e-6)


def test_dropout_needs_a_key_and_keeps_the_mean(rng):
    layer, x = association(dropout=0.5, **BARE), rng.normal(size=(3, 4))
    dropped = jax.vmap(lambda key: layer(x, key=key))(jax.random.split(jax.random.key(0), 4000))
    assert dropped.std(0).min() > 0.05
    np.testing.assert_allclose(dropped.mean(0), layer(x), atol=0.1)


def test_pooling_ignores_the_order(rng, assert_close):
    layer, rows = HopfieldPooling(4, 2, queries=3, rngs=nnx.Rngs(0)), rng.normal(size=(6, 4))
    assert layer(rows).shape == (12,)
    assert_close(layer(rows[::-1]), layer(rows), 1e-5)


def test_a_lookup_with_fixed_rows_is_a_soft_nearest_neighbour():
    layer = HopfieldLookup(3, np.eye(3), values=np.array([[10.0], [20], [30]]), beta=50, rngs=nnx.Rngs(0), **BARE)
    np.testing.assert_allclose(layer(np.array([[0.1, 0.9, 0]])), [[20]], rtol=1e-5)
    assert not jax.tree.leaves(nnx.state(layer, nnx.Param))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": (1, 2, 3)}, r"shape \(H=2,\), got \(3,\)"),
        ({"beta": 0}, "beta must be finite and positive"),
        ({"project": ("keys",)}, "each entry of project must be one of"),
        ({"project": (), "stored_dim": 6}, "stored is not projected, so its width 6 must be 4"),
        ({"dropout": 1.0}, "dropout must be"),
        ({"dim": 6}, r"states must have shape \(L, D=6\), got \(3, 4\)"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        association(**options)(np.ones((3, 4)))
