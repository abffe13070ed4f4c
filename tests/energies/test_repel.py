"""Repelling heads and masks for each head, in every form of attention and every model that has it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em
from energy_models.energies import attention, context_attention, graph_attention
from energy_models.nn.et_taps import tapped_step

REPEL, BETA = np.array([True, False]), np.array([0.4, 1.5], np.float32)


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def formula(g, wq, wk, beta, mask):
    scores = jnp.einsum("h,nd,hdy,me,hey->hnm", beta, g, wq, g, wk)
    total = jnp.where(mask, jnp.exp(scores), 0).sum(-1)
    return jnp.sum(jnp.where(REPEL, 1, -1) / beta * jnp.log(jnp.where(total > 0, total, 1)).sum(-1))


def to_second_order(energy, inputs, direction):
    def derivatives(inputs, direction):
        value_and_gradient, forward = jax.jvp(jax.value_and_grad(lambda at: energy(*at)), (inputs,), (direction,))
        return value_and_gradient, forward, jax.vjp(jax.grad(lambda at: energy(*at)), inputs)[1](direction)

    return jax.jit(derivatives)(inputs, direction)


def random_inputs(rng, tokens):
    return rng.normal(size=(tokens, 4)), *(0.5 * rng.normal(size=(2, 2, 4, 3))), rng.uniform(0.3, 1.5, 2)


@pytest.mark.parametrize(
    ("implementation", "tokens"), [("reference", 5), ("dense", 5), ("blockwise", 259), ("pallas", 133)]
)
def test_each_head_has_its_own_sign_and_mask(implementation, tokens, rng, assert_close, float64):
    mask = (rng.random((2, tokens, tokens)) < 0.6) & (rng.random((2, tokens, 1)) < 0.8)
    valid, inputs = np.arange(tokens) != 1, (random_inputs(rng, tokens), random_inputs(rng, tokens))
    seen = mask & valid & valid[:, None] & ~np.eye(tokens, dtype=bool)
    expected = to_second_order(functools.partial(formula, mask=seen), *inputs)
    options = {"repel": REPEL, "mask": mask, "valid": valid, "self_attention": False, "implementation": implementation}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = to_second_order(functools.partial(attention, **options), *inputs)
    assert_close(found, expected)


def test_on_a_graph(rng, assert_close, float64):
    mask, inputs = rng.random((5, 5)) < 0.5, (random_inputs(rng, 5), random_inputs(rng, 5))
    expected = to_second_order(functools.partial(formula, mask=mask), *inputs)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = to_second_order(lambda *at: graph_attention(*at, *mask.nonzero()[::-1], repel=REPEL), *inputs)
    assert_close(found, expected)


def test_against_a_context_and_with_a_traced_flag(rng, assert_close, float64):
    (g, wq, wk, beta), mask = random_inputs(rng, 5), rng.random((2, 5, 5)) < 0.5
    energy = jax.jit(lambda repel: context_attention(g, wq, g @ wk, beta, repel=repel, mask=mask))
    assert_close(energy(REPEL), formula(g, wq, wk, beta, mask))
    assert energy(True) == -energy(False)


@pytest.mark.parametrize("implementation", ["reference", "dense", "blockwise", "pallas"])
def test_bfloat16_needs_no_implicit_promotion(implementation, strict):
    g, w = jnp.ones((5, 4), jnp.bfloat16), jnp.ones((2, 4, 2), jnp.bfloat16)
    options = {"repel": True, "mask": np.ones((2, 5, 5), bool), "positions": np.arange(5)}

    def energy(g):
        return attention(g, w, w, BETA, implementation=implementation, **options)

    assert jax.eval_shape(jax.grad(lambda g: jax.grad(energy)(g).sum()), g).dtype == jnp.bfloat16


@pytest.mark.slow
def test_the_models_of_a_block_repel_as_it_does(rng, assert_close):
    x, edges = rng.normal(size=(4, 8)).astype(np.float32), np.ones((4, 4)).nonzero()

    @functools.partial(jax.jit, static_argnums=0)
    def attention_energies(repel):
        block = em.nn.ETBlock(8, 2, memories=0, steps=0, repel=repel, rngs=nnx.Rngs(0))
        return jnp.stack(
            [
                block.energy(x)["attention"],
                em.nn.GraphBlock(block).energy(x, *edges)["attention"].sum(),
                em.nn.CausalET([block]).descend(x)[0].energy.sum(),
            ]
        )

    assert_close(attention_energies(True), -attention_energies(False), 1e-6)


@pytest.mark.slow
def test_an_opened_step_is_the_blocks_own(rng, assert_close):
    block = em.nn.ETBlock(8, 2, steps=1, repel=(True, False), relative=True, rngs=nnx.Rngs(0))
    x = rng.normal(size=(1, 4, 8)).astype(np.float32)
    assert_close(jax.jit(lambda x: tapped_step(block, x, lambda name, value: value))(x)[0], block(x[0]), 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repel": [True] * 3}, r"repel must be one boolean or have shape \(H=2,\), got \(3,\)"),
        ({"repel": np.array([1, -1])}, "repel must be boolean"),
        ({"mask": np.ones((3, 5, 5), bool)}, r"mask must have shape \(H=2, N=5, N=5\), got \(3, 5, 5\)"),
    ],
)
def test_mistakes(options, message, rng):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(*random_inputs(rng, 5), **options)


def test_a_block_without_heads_cannot_repel():
    with pytest.raises(ValueError, match="repel needs attention"):
        em.nn.ETBlock(4, heads=0, repel=True, rngs=nnx.Rngs(0))
