"""The settings of `et-density`'s models, and their optimiser."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import jax
import optax
from flax import nnx

from energy_models.errors import InputError
from energy_models.nn import DensityET, ETBlock, Transformer
from energy_models.nn.density import Denoiser, MatchedET, NoisePredictor
from energy_models.nn.et_block import MemoryKind
from energy_models.tasks.parts import PartSettings
from energy_models.training.optimizer import AdamW
from energy_models.training.settings import require_range
from energy_models.training.task import Facts

_RANK, _CONTEXT = 128, 16


@dataclass(frozen=True, kw_only=True)
class DensitySettings(PartSettings):
    """The model of `et-density`."""

    kind: Literal["et", "matching", "direct"] = "et"
    """An energy trained by denoising, one trained by Equilibrium Matching, or a network that predicts the noise."""
    patch_size: int | None = None
    """The side of a patch. By default the one nearest to a seventh of the image, up to 16."""
    rank: int | None = None
    """The principal components of the Gaussian term. By default 128, or all of a smaller image."""
    context: int | None = None
    """How many of the Gaussian's strongest factors each token sees. By default 16, or all of a lower rank."""
    dim: int = 64
    """The width of a token."""
    layers: int = 2
    """Residual MLPs that each token passes before the block."""
    hidden: int = 128
    """Their width."""
    heads: int = 2
    """Attention heads; 0 leaves attention out."""
    head_dim: int = 16
    """The width of a head."""
    memories: int = 128
    """Memories; 0 leaves them out."""
    memory: MemoryKind = "logsumexp"
    """The memories' energy."""
    least_noise: float = 0.05
    """The lowest standard deviation of the noise, in training and in sampling."""
    most_noise: float = 4.0
    """The highest. It should be near the data's standard deviation along its first principal component."""
    steps: int = 24
    """The steps that a sample takes."""
    fresh_noise: float = 1.0
    """How fast the sampler renews its noise: 1 is the reverse diffusion, and 0 the probability flow."""
    completion_noise: float = 30.0
    """The same in a completion. More gives samples that fit the visible pixels better, and vary less."""
    guarded: bool = True
    """With the kind matching, shorten any step of a sample that would raise the energy."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "patch_size rank dim hidden head_dim steps", 1, prefix="model.")
        require_range(self, "context layers heads memories fresh_noise completion_noise", 0, prefix="model.")
        require_range(self, "least_noise", 0, above=True, prefix="model.")
        require_range(self, "most_noise", self.least_noise, above=True, prefix="model.")

    def rank_for(self, facts: Facts) -> int:
        """The Gaussian term's rank on these images."""
        size = math.prod(facts["shape"])
        if self.rank is not None and self.rank > size:
            raise InputError(f"model.rank must be at most the {size} values of an image, got {self.rank}")
        return self.rank or min(_RANK, size)


def build(settings: DensitySettings, facts: Facts, parts: Mapping[str, Any], rngs: nnx.Rngs) -> Denoiser:
    """A model of the kind that the settings name. `parts` are those of `TakesParts.block_parts`."""
    rank, sizes = settings.rank_for(facts), (settings.dim, settings.heads, settings.head_dim)
    context = min(_CONTEXT, rank) if settings.context is None else settings.context
    if context > rank:
        raise InputError(f"model.context must be at most model.rank, {rank}, got {context}")
    passed_on = ("layers", "hidden", "steps", "fresh_noise", "completion_noise")
    options: dict[str, Any] = {name: getattr(settings, name) for name in passed_on}
    options |= {"rank": rank, "context": context, "levels": (settings.least_noise, settings.most_noise), "rngs": rngs}
    if settings.kind == "direct":
        # As many weights as the block: attention has two more matrices, and each unit of the MLP has two vectors.
        hidden = max(settings.memories // 2 - settings.heads * settings.head_dim, 1)
        layer = Transformer(*sizes, hidden, depth=1, qkv_bias=False, rngs=rngs)
        return NoisePredictor(facts["shape"], facts["patch_size"], layer, **options)
    if not parts["terms"] and not settings.heads and not settings.memories:
        raise InputError("model.heads and model.memories are both 0, which leaves no Energy Transformer")
    block = ETBlock(*sizes, settings.memories, memory=settings.memory, **parts, rngs=rngs)
    if settings.kind == "matching":
        return MatchedET(facts["shape"], facts["patch_size"], block, guarded=settings.guarded, **options)
    return DensityET(facts["shape"], facts["patch_size"], block, **options)


def with_muon(adamw: AdamW, steps: int, ratio: float) -> optax.GradientTransformation:
    """Muon at `ratio` times the learning rate for the matrices that multiply tokens, and AdamW for all else."""

    def label(path: Any, value: jax.Array) -> str:
        name = jax.tree_util.keystr(path, simple=True)
        return "muon" if value.ndim == 2 and not name.startswith(("positions", "level_")) else "adamw"

    schedule = adamw.schedule(steps)
    muon = optax.contrib.muon(lambda step: ratio * schedule(step), beta=adamw.b1, weight_decay=adamw.weight_decay)
    parts = {"muon": optax.chain(optax.clip_by_global_norm(adamw.clip), muon), "adamw": adamw.build(steps)}
    return optax.partition(parts, lambda params: jax.tree.map_with_path(label, params))
