"""A term of one's own may not carry what a causal model or a pack of graphs keeps apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import energy_models as em


class Term(nnx.Module):
    def __init__(self, each):
        self.each, self.strength = each, nnx.Param(jnp.zeros(()))  # no coupling shows in the first weights

    def __call__(self, g, *, valid=None, per=None):
        each = jnp.sum(g**2, -1) + self.strength[...] * self.each(g)
        each = each if valid is None else jnp.where(valid, each, 0)
        return each if per == "token" else each.sum()


def causal(block, x):
    return em.nn.CausalET([block]).descend(x)[0]


def on_graph(block, x):
    return em.nn.GraphBlock(block).descend(x, np.arange(6), np.arange(6), valid=np.ones(6, bool))


def trace(model, term):
    """As in training, where the weights and the tokens are unknown."""

    def loss(block, x):
        return jax.vmap(lambda x: model(block, x))(x).state.sum()

    block = nnx.eval_shape(lambda: em.nn.ETBlock(4, 1, steps=1, terms={"own": term()}, rngs=nnx.Rngs(0)))
    return jax.eval_shape(jax.grad(loss), block, np.zeros((2, 6, 4), np.float32))


@pytest.mark.parametrize("model", [causal, on_graph])
@pytest.mark.parametrize(
    ("each", "fault"),
    [
        (lambda g: jnp.sum((g - g.mean(0)) ** 2, -1), "couples tokens"),
        (lambda g: jnp.sum(g * jnp.pad(g, [(1, 0), (0, 0)])[:-1], -1), "couples tokens"),
        (lambda g: 1e-3 * g[:, 0] * jax.lax.stop_gradient(g[-1, 0]), "couples tokens"),
        (lambda g: 9 * jnp.sum(g**2, -1) / len(g), "number of tokens"),
        (lambda g: g[:, 0] * jnp.arange(len(g)), "places"),
    ],
    ids=["mean", "previous", "weak and hidden from the gradient", "count", "place"],
)
def test_a_term_that_joins_tokens_is_refused(model, each, fault):
    with pytest.raises(em.InputError, match=f"'own' .*{fault}"):
        trace(model, lambda: Term(each))


@pytest.mark.slow
@pytest.mark.parametrize("model", [causal, on_graph])
def test_a_term_of_each_token_alone_is_taken(model):
    memories = np.eye(3, 4, dtype=np.float32)
    gradient = trace(
        model, lambda: Term(lambda g: em.energies.logsumexp_memory(jax.nn.relu(g), memories, 1.0, per="token"))
    )
    assert gradient.terms["own"].strength.shape == ()


def test_a_function_that_closes_over_traced_weights_is_checked_too():
    def descend(strength):
        def term(g, *, valid=None, per=None):
            return strength * g @ g.sum(0)

        return causal(em.nn.ETBlock(4, 1, terms={"own": term}, rngs=nnx.Rngs(0)), jnp.ones((3, 4))).state

    with pytest.raises(ValueError, match="couples tokens"):
        jax.eval_shape(descend, 0.0)
