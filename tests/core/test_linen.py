import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import energy_models as em

X = jnp.ones(2)


class Compact(nn.Module):
    called_first: bool = False

    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(2)

        def energy(g):
            return jnp.sum(dense(g) ** 2)

        if self.called_first and self.is_initializing():
            energy(x)
        return em.descend(energy, x, steps=1).state


class WithSetup(nn.Module):
    def setup(self):
        self.dense = nn.Dense(2)

    def energy(self, g):
        return jnp.sum(self.dense(g) ** 2)

    def __call__(self, x):
        return em.descend(self.energy, x, steps=1).state


class Inline(nn.Module):
    @nn.compact
    def __call__(self, x):
        return em.descend(lambda g: jnp.sum(nn.Dense(2)(g) ** 2), x, steps=1).state


@pytest.mark.parametrize("model", [Compact(), WithSetup(), Inline()], ids=lambda model: type(model).__name__)
def test_a_layer_first_called_in_the_energy_gets_advice(model):
    with pytest.raises(ValueError, match=r"Linen variable params/\w+/bias.*is_initializing"):
        jax.eval_shape(model.init, jax.random.key(0), X)


@pytest.mark.slow
def test_the_advice_works():
    model = Compact(called_first=True)
    with jax.checking_leaks():
        shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    assert shapes["params"]["Dense_0"]["kernel"].shape == (2, 2)
    variables = {"params": {"Dense_0": {"kernel": jnp.eye(2), "bias": jnp.zeros(2)}}}
    assert jax.jit(model.apply)(variables, X).tolist() == pytest.approx([0.8, 0.8])


def test_init_and_apply_inside_an_energy_are_pure():
    def energy(g):
        return jnp.sum(nn.Dense(2).apply(nn.Dense(2).init(jax.random.key(0), g), g) ** 2)

    assert jax.eval_shape(lambda x: em.descend(energy, x, steps=1).state, X).shape == (2,)
