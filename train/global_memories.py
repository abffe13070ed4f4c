"""Global memories as further terms of two models that have none by default. The results pages say how they score.

energy-models train --config train/et-equilibrium-cifar10.toml \
    --import train.global_memories --model.terms train.global_memories:OfPatches
energy-models train --config train/et-shakespeare-masked.toml --data tinyshakespeare.txt \
    --import train.global_memories --model.terms train.global_memories:OfCharacters
"""

from flax import nnx

import energy_models as em


class OfPatches(em.nn.GlobalMemory):
    """For the 16 patches of `et-equilibrium`."""

    def __init__(self, dim: int, rngs: nnx.Rngs) -> None:
        super().__init__(16, dim, memories=256, rank=16, rngs=rngs)


class OfCharacters(em.nn.GlobalMemory):
    """For the 64 characters of a masked `et-text`."""

    def __init__(self, dim: int, rngs: nnx.Rngs) -> None:
        super().__init__(64, dim, memories=64, rank=8, rngs=rngs)
