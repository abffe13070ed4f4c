"""Train an energy of your own from Python, and open the result.

python train/own_energy.py
energy-models train train.own_energy:Smooth --strength 0.5     # the same, with every setting as a flag
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

import energy_models as em


class Smoothness(nnx.Module):
    """E = ½ s Σ ‖g_n − g_m‖² over neighbouring patches, with a learned strength s."""

    def __init__(self, strength: float) -> None:
        # An nnx.Param is trained and checkpointed. A logarithm keeps the strength positive.
        self.log_strength = nnx.Param(jnp.log(strength))

    def __call__(self, g: jax.Array) -> jax.Array:
        side = round((len(g) - 1) ** 0.5)
        grid = g[1:].reshape(side, side, -1)  # token 0 is CLS
        return jnp.exp(self.log_strength[...]) / 2 * sum(jnp.sum(jnp.diff(grid, axis=axis) ** 2) for axis in (0, 1))


# A task is a frozen dataclass, and its fields are its settings. This one inherits the data, loss, baselines and
# figures of image completion. For another model and loss, subclass em.Task: docs/extending.md has an example.
@dataclass(frozen=True, kw_only=True)
class Smooth(em.tasks.ETImages):
    strength: float = 0.05
    """The smoothness term's first strength."""

    def terms(self, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        return {"smoothness": Smoothness(self.strength)}


if __name__ == "__main__":
    # Ctrl-C saves a checkpoint, and the same call resumes. A second argument would be data of your own.
    run = em.fit(Smooth(steps=500), out="runs/smooth")
    print(run.results)

    # Later, or elsewhere. The new term has a curve of its own in the report and in every descent.
    model = em.load("runs/smooth", task=Smooth).model
    image = em.data.fashion_mnist().splits["test"][0]["image"]
    print(model.descend(image, hidden=jnp.arange(model.patches) >= 8).terms)
