import dataclasses

import jax.numpy as jnp
from flax import nnx

import energy_models as em
from energy_models.training.models import Models


class Noisy(nnx.Module):
    def __init__(self):
        self.weight, self.noise = nnx.Param(jnp.ones(())), nnx.Variable(jnp.ones(()))

    def eval(self):
        self.noise[...] = 0 * self.noise[...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quietened(em.Task):
    def build(self, facts, rngs):
        return Noisy()


def test_a_models_own_eval_may_change_its_arrays():
    models = Models(Quietened(), {}, 1)
    weights = models.split(Noisy())
    assert (models.merge(weights).noise[...], models.merge(weights, training=True).noise[...]) == (0, 1)
