import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.nn import CausalET, ETBlock, LanguageModel, Transformer

WINDOW = 5


def model_of(kind, **options):
    rngs = nnx.Rngs(0)
    if kind == "transformer":
        body = Transformer(8, 2, depth=2, relative=True, rngs=rngs)
    else:
        options = {"steps": 2, "step": 0.5, **options}
        body = CausalET([ETBlock(8, 2, relative=True, **options, rngs=rngs)], rounds=2)
    model = LanguageModel(7, body, window=WINDOW, rngs=rngs)
    model.decoder.kernel[...] *= 30
    return model


MODELS = {"et": {}, "searching": {"step": em.Backtracking(1.0), "memory": "gelu"}, "transformer": {}}
call = jax.jit(LanguageModel.__call__)


@pytest.mark.parametrize("kind", MODELS)
def test_a_later_symbol_changes_no_earlier_logit(rng, kind):
    model, symbols = model_of(kind, **MODELS[kind]), rng.integers(0, 7, 20)
    before = call(model, symbols)
    for place in (1, 7, 19):
        after = call(model, np.where(np.arange(20) == place, (symbols + 1) % 7, symbols))
        np.testing.assert_array_equal(after[:place], before[:place])
        assert (after[place : place + 2] != before[place : place + 2]).any(1).all()


def test_a_triangular_mask_alone_is_not_causal(rng):
    block, x = ETBlock(8, 2, steps=1, rngs=nnx.Rngs(0)), rng.normal(size=(4, 8)).astype(np.float32)
    first, second = (block(x * np.array([1, 1, 1, sign])[:, None], mask=np.tri(4, dtype=bool)) for sign in (1, -1))
    assert np.abs(first[0] - second[0]).max() > 1e-3


@pytest.mark.parametrize("kind", ["et", "transformer"])
@pytest.mark.parametrize("prompt", [2, 13])
def test_cached_generation_equals_uncached_past_the_window(rng, kind, prompt):
    model, key, start = model_of(kind), jax.random.key(3), rng.integers(0, 7, prompt)
    written = jax.jit(lambda start: model.generate(start, 20 - prompt, key, temperature=2.5))(start)
    # The model is causal, so one uncached pass gives the logits that each symbol was drawn from.
    logits = call(model, np.concatenate([start, written]))[prompt - 1 : -1]
    noise = jax.vmap(lambda t: jax.random.gumbel(jax.random.fold_in(key, t), (7,)))(jnp.arange(20 - prompt))
    np.testing.assert_array_equal(written, jnp.argmax(logits + 2.5 * noise, -1))
    assert len(set(written.tolist())) > 2


def test_a_cache_continues_with_the_same_logits(rng):
    model, symbols, read = model_of("et"), rng.integers(0, 7, 20), jax.jit(LanguageModel.trace)
    rest = read(model, symbols[3:], cache=read(model, symbols[:3]).cache)
    np.testing.assert_allclose(rest.logits, call(model, symbols)[3:], atol=2e-5)


def test_each_tokens_energy_falls_in_each_round_under_any_step(rng):
    body, x = model_of("et").body, rng.normal(size=(6, 12, 8)).astype(np.float32)
    runs = jax.jit(jax.vmap(lambda x, step: body.descend(x, steps=6, step=step)))(x, jnp.logspace(-2, 3, 6))
    for run in runs:
        assert run.energy.shape == (6, 12, 7)
        assert run.promised.all()
        em.assert_monotone(run)


def test_training_differentiates_through_the_frozen_keys(rng, float64):
    body, x = model_of("et").body, rng.normal(size=(3, 8))
    last, direction = jax.jit(lambda x: body.descend(x)[-1].state[2, 0]), np.eye(24)[1].reshape(3, 8)
    slope = (last(x + 1e-6 * direction) - last(x - 1e-6 * direction)) / 2e-6
    assert abs(slope) > 1e-3
    np.testing.assert_allclose(jax.jit(jax.grad(last))(x)[0, 1], slope, rtol=1e-5)


def test_context_attention_is_attention_with_its_keys_held(rng, assert_close, float64):
    g, (wq, wk), bias = rng.normal(size=(5, 6)), rng.normal(size=(2, 2, 6, 5)), rng.normal(size=(2, 5, 5))
    options = {"mask": np.tri(5, k=-1, dtype=bool), "bias": bias, "per": "head_token"}
    held = em.energies.context_attention(g, wq, g @ wk, 0.4, positions=np.arange(5), **options)
    assert_close(held, em.energies.attention(g, wq, wk, 0.4, positions=100 + np.arange(5), **options))
    assert not np.allclose(held, em.energies.attention(g, wq, wk, 0.4, **options))


def test_a_masked_model_sees_both_sides_but_not_the_hidden_symbol():
    rngs = nnx.Rngs(0)
    model = LanguageModel(7, ETBlock(8, 2, steps=2, relative=True, rngs=rngs), window=None, rngs=rngs)
    base, left, hidden, right = (
        call(model, np.array(symbols), np.arange(3) == 1)[1] for symbols in ([0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1])
    )
    np.testing.assert_array_equal(base, hidden)
    assert not np.allclose(base, left)
    assert not np.allclose(left, right)
    with pytest.raises(TypeError, match="later tokens push"):
        LanguageModel(7, model.body, window=4, rngs=rngs)
