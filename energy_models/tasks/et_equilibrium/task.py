"""The task `et-equilibrium`: settings, model, loss and scores."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import jax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from energy_models.data import Dataset
from energy_models.errors import InputError
from energy_models.nn import EquilibriumET, ETBlock, LowRankGaussian, in_parts
from energy_models.nn.equilibrium import Rule
from energy_models.nn.et_block import MemoryKind
from energy_models.tasks.convergence import ReportsConvergence
from energy_models.tasks.et_equilibrium import study
from energy_models.tasks.et_images.completion import Completion
from energy_models.tasks.et_images.pictures import hidden_pixels, masked_mse, predict
from energy_models.tasks.images import as_images, image_facts, image_rows
from energy_models.tasks.parts import PartSettings, TakesParts
from energy_models.training.about import About, Label
from energy_models.training.batches import at_most
from energy_models.training.optimizer import AdamW
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold
from energy_models.training.unused import unused

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RANK, _CONTEXT = 256, 48


@dataclass(frozen=True, kw_only=True)
class EquilibriumSettings(PartSettings):
    """The model of `et-equilibrium`."""

    patch_size: int | None = None
    """The side of a patch. By default the one nearest to a quarter of the image, up to 16."""
    rank: int | None = None
    """The rank of the Gaussian's covariance, beside its diagonal. By default 256, or all of a smaller image."""
    ridge: float = 0.12
    """What is added to that diagonal, as a share of the pixels' mean variance."""
    context: int | None = None
    """How many of the Gaussian's strongest factors each token sees. By default 48, or all of a lower rank."""
    dim: int = 96
    """The width of a token."""
    heads: int = 6
    """Attention heads; 0 leaves attention out."""
    head_dim: int = 16
    """The width of a head."""
    memories: int = 192
    """Memories; 0 leaves them out."""
    memory: MemoryKind = "logsumexp"
    """The memories' energy."""
    steps: int = 512
    """The most steps of the descent that gives an answer."""
    rule: Rule = "accelerated"
    """Its step rule. Only "fixed" can let the energy rise."""
    tol: float = 2e-3
    """It stops once no pixel's slope exceeds this, in units of the Gaussian's least standard deviation."""
    restarts: int = 1
    """Its number of starts, of which the lowest final energy wins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "patch_size rank dim head_dim steps restarts", 1, prefix="model.")
        require_range(self, "context heads memories tol", 0, prefix="model.")
        require_range(self, "ridge", 0, above=True, prefix="model.")


@dataclass(frozen=True, kw_only=True)
class ETEquilibrium(ReportsConvergence, Completion, TakesParts):
    """Train an energy of pictures whose minimum fills in hidden patches. Without --data, on Fashion-MNIST's sample."""

    short_name = "et-equilibrium"
    whole_batch = True  # its images share masks

    steps: int = 2000
    """Optimiser updates. A larger number extends a finished run."""
    eval_every: int = 2000
    """Steps between scores on the validation data."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=5e-3))
    model: EquilibriumSettings = field(default_factory=EquilibriumSettings)
    depth: int = 4
    """The steps of a descent in training, from the Gaussian's minimum. The last one is differentiated."""
    step: float = 0.8
    """Their size, where 1 is Newton's step for the Gaussian term."""
    masks: int = 4
    """The different masks in a batch. Each costs a factorisation of rank × rank."""
    study_examples: int = 0
    """The most images for validation and for the report's curves, if fewer than eval_examples; 0 for as many."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "depth masks", 1)
        require_range(self, "study_examples", 0)
        require_range(self, "step", 0, above=True)
        if self.batch_size % (self.masks * self.accumulate):
            raise InputError(
                f"masks × accumulate must divide batch_size, {self.batch_size}, got {self.masks} × {self.accumulate}"
            )

    def about(self) -> About:
        model = Label("equilibrium Energy Transformer", "a learned energy of pictures, whose minimum is the answer")
        labels = {
            "whole": Label("of the whole energy"),
            "gaussian_term": Label("of its Gaussian term alone"),
            "steps_to_rest": Label("steps until the descent stopped"),
        }
        return super().about().updated(model=model, labels=labels)

    def unused_settings(self) -> dict[str, str]:
        found = super().unused_settings() | unused("" if self.model.heads else "head_dim", "without heads")
        found |= unused("" if self.start_from is None else "ridge", "with start_from, whose Gaussian is kept")
        return found | unused("" if self.model.memories else "memory", "without memories")

    def split(self, data: Dataset) -> Sequence[Fold]:
        folds = super().split(data)
        return [dataclasses.replace(fold, validation=at_most(fold.validation, self.study_examples)) for fold in folds]

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        return image_facts(fold, self.model.patch_size, self.augment)

    def build(self, facts: Facts, rngs: nnx.Rngs) -> EquilibriumET:
        model, rank = self.model, self._rank(facts)
        context = min(_CONTEXT, rank) if model.context is None else model.context
        if context > rank:
            raise InputError(f"model.context must be at most model.rank, {rank}, got {context}")
        if not (parts := self.block_parts(rngs))["terms"] and not model.heads and not model.memories:
            raise InputError("model.heads and model.memories are both 0, which leaves nothing to train")
        sizes = (model.dim, model.heads, model.head_dim, model.memories)
        block = ETBlock(*sizes, memory=model.memory, **parts, rngs=rngs)
        descent: dict[str, Any] = {name: getattr(model, name) for name in ("steps", "rule", "tol", "restarts")}
        return EquilibriumET(
            facts["shape"], facts["patch_size"], block, rank=rank, context=context, rngs=rngs, **descent
        )

    def initial_model(self, facts: Facts, fold: Fold, start: Any) -> nnx.Module | None:
        if start is not None:
            return None  # its tokens were trained on the factors of its own Gaussian
        size = math.prod(facts["shape"])
        gaussian = LowRankGaussian(size, self._rank(facts))
        gaussian.fit(image_rows(fold.train, size), self.model.ridge)
        return nnx.Dict(gaussian=gaussian)

    def loss(self, model: EquilibriumET, batch: Any, key: PRNGKeyArray) -> Array:
        hidden = self.hidden_patches(jax.random.split(key, self.masks), model.patches)

        def losses(model: EquilibriumET, images: Array) -> Array:
            one = functools.partial(model.loss, steps=self.depth, step=self.step)
            return jax.vmap(jax.vmap(one), (0, None))(images, hidden)

        images = as_images(batch).reshape(-1, self.masks, *model.image_shape)
        return in_parts(losses, self.accumulate, model, images).mean()

    def score(self, model: EquilibriumET, batch: Any, keys: PRNGKeyArray) -> dict[str, Any]:
        images, hidden = as_images(batch), self.hidden_patches(keys, model.patches)
        predictions, runs = predict(model, images, hidden)
        pixels = hidden_pixels(hidden, model.image_shape, model.patch_size)
        return {"masked_mse": masked_mse(predictions, images, pixels), "descent": runs}

    def with_descent(self, *, steps: int | None, rule: str | None, restarts: int | None) -> Self:
        asked: dict[str, Any] = {"steps": steps, "rule": rule, "restarts": restarts}
        changes = {name: value for name, value in asked.items() if value is not None}
        return dataclasses.replace(self, model=dataclasses.replace(self.model, **changes))

    def study(self, models: Sequence[EquilibriumET], folds: Sequence[Fold]) -> Mapping[str, Any]:
        masks = functools.partial(self.hidden_patches, patches=models[0].patches)
        images = at_most(folds[0].test, self.study_examples)
        return study.of_model(models[0], images, masks, self.depth, self.batch_size // self.accumulate)

    def findings(self, study: Mapping[str, Any]) -> Sequence[str]:
        whole, alone = study["masked_mse"]["whole"], study["masked_mse"]["gaussian_term"]
        comparison = (
            f"The Gaussian term alone ends at a masked MSE of {alone:.4g}, and the whole energy at {whole:.4g}, "
            f"on {study['convergence']['examples']:,} test images. "
            "Both descend from the mean image. Training's steps are longer: they start at the Gaussian's minimum, "
            "and are preconditioned by its covariance."
        )
        return [comparison, *super().findings(study)]

    def figures(self, model: EquilibriumET, fold: Fold) -> Mapping[str, "Figure"]:
        from energy_models.tasks.et_equilibrium import figures

        return figures.of_run(model, *self.shown_examples(fold, model.patches))

    def _rank(self, facts: Facts) -> int:
        size = math.prod(facts["shape"])
        if self.model.rank is not None and self.model.rank > size:
            raise InputError(f"model.rank must be at most the {size} values of an image, got {self.model.rank}")
        return self.model.rank or min(_RANK, size)
