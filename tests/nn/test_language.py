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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_cache_continues_with_the_same_logits(rng):
    model, symbols, read = model_of("et"), rng.integers(0, 7, 20), jax.jit(LanguageModel.trace)
    rest = read(model, symbols[3:], cache=read(model, symbols[:3]).cache)
    np.testing.assert_allclose(rest.logits, call(model, symbols)[3:], atol=2e-5)


@pytest.mark.slow
def test_each_tokens_energy_falls_in_each_round_under_any_step(rng):
    body, x = model_of("et").body, rng.normal(size=(6, 12, 8)).astype(np.float32)
    runs = jax.jit(jax.vmap(lambda x, step: body.descend(x, steps=6, step=step)))(x, jnp.logspace(-2, 3, 6))
    for run in runs:
        assert run.energy.shape == (6, 12, 7)
        assert run.promised.all()
        em.assert_monotone(run)


@pytest.mark.slow
def test_training_differentiates_through_the_frozen_keys(rng, float64):
    body, x = model_of("et").body, rng.normal(size=(3, 8))
    last, direction = jax.jit(lambda x: body.descend(x)[-1].state[2, 0]), np.eye(24)[1].reshape(3, 8)
    slope = (last(x + 1e-6 * direction) - last(x - 1e-6 * direction)) / 2e-6
    assert abs(slope) > 1e-3
    np.testing.assert_allclose(jax.jit(jax.grad(last))(x)[0, 1], slope, rtol=1e-5)


@pytest.mark.slow
def test_context_attention_is_attention_with_its_keys_held(rng, assert_close, float64):
    g, (wq, wk), bias = rng.normal(size=(5, 6)), rng.normal(size=(2, 2, 6, 5)), rng.normal(size=(2, 5, 5))
    options = {"mask": np.tri(5, k=-1, dtype=bool), "bias": bias, "per": "head_token"}
    held = em.energies.context_attention(g, wq, g @ wk, 0.4, positions=np.arange(5), **options)
    assert_close(held, em.energies.attention(g, wq, wk, 0.4, positions=100 + np.arange(5), **options))
    assert not np.allclose(held, em.energies.attention(g, wq, wk, 0.4, **options))


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"step": 0.5}, {"step": em.Backtracking(1.0)}, {"attention": "distance", "relative": True}], ids=str
)
def test_nothing_in_a_later_token_reaches_an_earlier_one_or_its_gradient(rng, options):
    body = CausalET([ETBlock(8, 2, steps=2, **options, rngs=nnx.Rngs(0))], rounds=2)
    x = 0.3 * rng.normal(size=(6, 8)).astype(np.float32)

    @jax.jit
    def results(body, x):
        def loss(body, x):
            run = body.descend(x)[-1]
            return jnp.sum(run.activation[:4] ** 3), run

        if isinstance(options.get("step"), em.Backtracking):  # whose gradient is slow to compile
            run = loss(body, x)[1]
            return (run.state[:4], run.energy[:4]), run
        (of_weights, of_tokens), run = jax.grad(loss, (0, 1), has_aux=True)(body, x)
        return (run.state[:4], run.energy[:4], of_tokens[:4], jax.tree.leaves(of_weights)), run

    clean, _ = results(body, x)
    for value in (np.nan, np.inf, -np.inf, 1e6):
        earlier, run = results(body, np.where(np.arange(48).reshape(6, 8) == 32, np.float32(value), x))
        jax.tree.map(np.testing.assert_array_equal, earlier, clean)
        assert (np.isnan(run.state[4:]) == (value != 1e6)).all()
        assert ((run.status[4:] == em.Status.NON_FINITE) == (value != 1e6)).all()


def test_a_context_key_that_is_not_finite_reaches_only_the_queries_that_see_it(rng):
    g, wq, keys = (rng.normal(size=shape).astype(np.float32) for shape in ((3, 4), (2, 4, 2), (2, 3, 2)))
    slope = jax.grad(lambda g, keys: em.energies.context_attention(g, wq, keys, 1.0, mask=np.tri(3, dtype=bool)))
    found = slope(g, np.where(np.arange(3)[:, None] == 2, np.inf, keys))
    np.testing.assert_array_equal(found[:2], slope(g, keys)[:2])
    assert np.isnan(found[2]).all()
