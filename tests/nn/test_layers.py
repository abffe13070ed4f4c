"""The block and the three Hopfield layers take their inputs in one way, which is Flax's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import energy_models as em
from energy_models.core.compilation import equations
from energy_models.nn import ETBlock, HopfieldAssociation, HopfieldLookup, HopfieldPooling

LAYERS = {
    "block": lambda **options: ETBlock(8, 2, **{"steps": 2, **options}, rngs=nnx.Rngs(0)),
    "association": lambda **options: HopfieldAssociation(8, 2, beta=100, **options, rngs=nnx.Rngs(0)),
    "pooling": lambda **options: HopfieldPooling(8, 2, beta=100, **options, rngs=nnx.Rngs(0)),
    "lookup": lambda **options: HopfieldLookup(8, 4, heads=2, beta=100, **options, rngs=nnx.Rngs(0)),
}
each_layer = pytest.mark.parametrize("kind", LAYERS)
VALID = np.arange(4) < np.array([4, 2, 3, 1])[:, None]  # as many examples as tokens, so that its shape is a mask's


@pytest.fixture
def x(rng):
    return rng.normal(size=(4, 4, 8)).astype(np.float32)


@jax.jit
def call(layer, *inputs, **keywords):
    return layer(*inputs, **keywords)


def real(output):
    return output if output.ndim == 2 else jnp.where(VALID[..., None], output, 0)


@each_layer
def test_a_padded_batch_gives_each_examples_own_result_and_a_clean_gradient(kind, x, assert_close):
    layer = LAYERS[kind]()

    def loss(layer, x):
        output = real(layer(x.reshape(2, 2, 4, 8), valid=VALID.reshape(2, 2, 4)).reshape(4, *shape))
        return jnp.sum(output**2), output

    alone = call(layer, x[1, :2])
    shape, both = (8,) if kind == "pooling" else (4, 8), jax.jit(jax.grad(loss, has_aux=True))
    gradient, output = both(layer, x)
    assert_close(output[1, : len(alone)], alone, 1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    jax.tree.map(np.testing.assert_array_equal, both(layer, np.where(VALID[..., None], x, np.nan)), (gradient, output))


@pytest.mark.slow
def test_a_nan_in_the_padding_does_not_stop_a_search(x, assert_close):
    block = LAYERS["block"](step=em.Backtracking(1.0))
    assert_close(block(np.where(VALID[1, :, None], x[1], np.nan), valid=VALID[1])[:2], block(x[1, :2]), 1e-5)


@each_layer
def test_flaxs_mask_of_the_padding_does_what_valid_does(kind, x, assert_close):
    layer, padded = LAYERS[kind](), np.where(VALID[..., None], x, np.nan)
    queries, keys = np.ones((4, 1)) if kind == "pooling" else VALID, np.ones((4, 4)) if kind == "lookup" else VALID
    masked = call(layer, padded, mask=nnx.make_attention_mask(queries, keys))
    assert_close(real(masked), real(call(layer, x, valid=VALID)), 1e-5)


@each_layer
def test_a_padding_mask_is_never_read_as_an_attention_mask(kind, x):
    with pytest.raises(ValueError, match="pass it as valid="):
        LAYERS[kind]()(x, mask=VALID)


def test_masks_that_would_be_misread_are_refused(x):
    block, additive = LAYERS["block"](), np.where(np.tri(4), 0, -np.inf)[None, None]
    for tokens, mask in ((x[0], VALID[1]), (x, VALID[:, None, None])):
        with pytest.raises(ValueError, match="ass it as valid="):
            block(tokens, mask=mask)
    with pytest.raises(ValueError, match=r"or \(2, H=2 or 1, queries=4, keys=4\), got \(2, 4, 4\)"):
        block(x[:2], mask=np.ones((2, 4, 4), bool))  # for each example, or for each head?
    with pytest.raises(TypeError, match="additive"):
        block(x, mask=additive)
    assert np.isnan(call(LAYERS["association"](), x, mask=additive)).any(-1)[:, :3].all()


@each_layer
def test_the_output_has_the_inputs_type_and_dtype_is_that_of_the_products(kind):
    def traced(given, **options):
        return jax.make_jaxpr(lambda layer, x: layer(x))(LAYERS[kind](**options), jnp.ones((3, 4, 8), given))

    assert traced(jnp.bfloat16).out_avals[0].dtype == jnp.bfloat16
    assert traced(jnp.float32, param_dtype=jnp.bfloat16).out_avals[0].dtype == jnp.float32
    mixed = traced(jnp.float32, dtype=jnp.bfloat16)
    assert mixed.out_avals[0].dtype == jnp.float32
    products = [eqn for eqn in equations(mixed.jaxpr) if eqn.primitive.name == "dot_general"]
    assert products
    assert all(jnp.bfloat16 in [var.aval.dtype for var in eqn.invars] for eqn in products)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(LAYERS[kind](param_dtype=jnp.bfloat16))} == {"bfloat16"}


@each_layer
def test_dropout_needs_a_key_and_differs_between_examples(kind, x):
    layer, same = LAYERS[kind](dropout=0.5), np.stack([x[0]] * 2)
    np.testing.assert_array_equal(call(layer, same), call(LAYERS[kind](), same))
    assert not np.allclose(*call(layer, same, key=jax.random.key(0)), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_block_with_dropout_descends_one_energy_whose_sum_keeps_its_mean(x):
    block = LAYERS["block"](dropout=0.5, attention="sigmoid")
    runs = block.descend(np.stack([x[0]] * 1000), key=jax.random.key(0))
    em.assert_monotone(runs)
    first = np.asarray(runs.terms["attention"][:, 0], float)
    assert first.mean() == pytest.approx(
        float(block.energy(block.norm(x[0]))["attention"]), abs=4 * first.std() / 1000**0.5
    )
    for model in (em.nn.GraphBlock, lambda block: em.nn.CausalET([block])):
        with pytest.raises(ValueError, match="dropout"):
            model(block)


@pytest.mark.slow
def test_a_block_descends_against_key_tokens_with_each_examples_clamp(x, assert_close):
    block, keys, clamp = LAYERS["block"](), x[3], ~VALID[:2, :, None]
    by_hand = em.descend(
        lambda g: block.energy(g, key_tokens=keys), x[1], steps=2, step=0.1, activation=block.norm, clamp=clamp[1]
    )
    assert_close(block(x[:2], key_tokens=keys, clamp=clamp)[1], by_hand.state, 1e-5)
    assert_close(block.energy(block.norm(x), key_tokens=keys)["attention"][1], by_hand.terms["attention"][0], 1e-5)


def test_one_read_is_flaxs_attention_under_its_masks(x, rng, assert_close):
    theirs = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    ours = HopfieldAssociation(8, 2, normalise=(), rngs=nnx.Rngs(0))
    for name, linear in zip(ours.projections, (theirs.query, theirs.key, theirs.value, theirs.out), strict=True):
        ours.projections[name].kernel[...] = linear.kernel[...].reshape(8, 8)
    by_head = (rng.random((4, 2, 4, 4)) < 0.5) | np.eye(4, dtype=bool)
    for mask in (nnx.make_causal_mask(VALID), by_head, VALID[:, None, None]):
        assert_close(call(ours, x, x[::-1], 2 * x, mask=mask), call(theirs, x, x[::-1], 2 * x, mask=mask), 1e-5)


@pytest.mark.slow
def test_in_place_of_flaxs_attention_it_trains_in_bfloat16_and_padding_changes_nothing(rng):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(8, 16, dtype=jnp.bfloat16, rngs=rngs)
            self.attention = HopfieldAssociation(16, heads=2, dtype=jnp.bfloat16, rngs=rngs)
            self.head = nnx.Linear(16, 2, dtype=jnp.bfloat16, rngs=rngs)

        def __call__(self, symbols, valid):
            return self.head(self.attention(self.embed(symbols), mask=nnx.make_attention_mask(valid, valid))[:, 0])

    def examples(count):  # is there a 0 among the symbols that are not padding?
        symbols, valid = rng.integers(0, 8, (count, 8)), np.arange(8) < rng.integers(2, 9, (count, 1))
        return symbols, valid, ((symbols == 0) & valid).any(1).astype(int)

    def loss(model, symbols, valid, labels):
        return optax.softmax_cross_entropy_with_integer_labels(model(symbols, valid).astype(float), labels).mean()

    @jax.jit
    def update(model, state, batch):
        changes, state = optimizer.update(jax.grad(loss)(model, *batch), state)
        return optax.apply_updates(model, changes), state

    model, optimizer = Model(nnx.Rngs(0)), optax.adam(0.01)
    state = optimizer.init(model)
    for _ in range(100):
        model, state = update(model, state, examples(32))
    symbols, valid, labels = examples(500)
    logits = call(model, symbols, valid)
    assert logits.dtype == jnp.bfloat16
    assert np.mean(logits.argmax(1) == labels) > 0.98
    np.testing.assert_array_equal(call(model, np.where(valid, symbols, 0), valid), logits)
