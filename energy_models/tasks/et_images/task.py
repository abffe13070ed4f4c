"""The task `et-images`: settings, model, masks, loss and scores."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from energy_models.core.result import Descent
from energy_models.data import Dataset
from energy_models.energies.attention_terms import Implementation
from energy_models.errors import InputError
from energy_models.nn import ETBlock, ImageCompleter, ImageET, Transformer, in_parts
from energy_models.nn.et_block import MemoryKind
from energy_models.tasks import migration
from energy_models.tasks.descending import BlockSettings, Descending
from energy_models.tasks.et_images import novelty, probes
from energy_models.tasks.et_images.baselines import Baseline
from energy_models.tasks.et_images.pictures import hidden_pixels, masked_mse, predict
from energy_models.tasks.images import as_images, image_facts
from energy_models.tasks.labels import ENERGY_TRANSFORMER, VISION_TRANSFORMER
from energy_models.training.about import About, Label
from energy_models.training.optimizer import AdamW
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold
from energy_models.training.unused import unused

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, kw_only=True)
class ImageSettings(BlockSettings):
    """The model of `et-images`."""

    usual_step = 0.5

    kind: Literal["et", "vit"] = "et"
    """An Energy Transformer, or an ordinary transformer with the same embedding and read-out."""
    patch_size: int | None = None
    """The side of a patch. By default the one nearest to a quarter of the image, up to 16."""
    dim: int = 128
    """The width of a token."""
    heads: int = 8
    """Attention heads; 0 leaves attention out of an ET."""
    head_dim: int = 16
    """The width of a head."""
    memories: int = 256
    """An ET's memories, which 0 leaves out."""
    steps: int = 4
    """An ET's descent steps."""
    hidden: int = 256
    """The width of a ViT's MLP."""
    depth: int = 4
    """A ViT's layers."""
    step: float | None = None
    """The size of a descent step, or of the first in a search. By default 0.5, and less where the energy would rise."""
    backtracking: bool = False
    """Search for each step's size, which may then also grow."""
    beta: float | None = None
    """Attention's inverse temperature. By default 1/√head_dim."""
    self_attention: bool = True
    """Whether a token sees itself."""
    key_term: bool = True
    """Whether a token is also pushed as a key. Without that the update is no descent."""
    memory: MemoryKind = "relu"
    """The memories' energy."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the block's matrix products. Parameters and energies stay in float32."""
    recompute: bool = True
    """Recompute each step in the backward pass, to save memory."""
    implementation: Implementation = "auto"
    """How an ET's attention is computed. "pallas" is a fused kernel for one TPU or GPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "patch_size dim head_dim steps hidden depth", 1, prefix="model.")
        require_range(self, "heads", 1 if self.kind == "vit" else 0, prefix="model.")
        require_range(self, "memories", 0, prefix="model.")
        require_range(self, "step beta", 0, above=True, prefix="model.")
        if self.backtracking and not self.key_term:
            raise InputError("model.backtracking needs model.key_term: a search needs the energy's true gradient")


@dataclass(frozen=True, kw_only=True)
class ETImages(novelty.Detecting, Descending):
    """Train an Energy Transformer to fill in hidden patches. Without --data, on a sample of Fashion-MNIST."""

    short_name = "et-images"
    whole_batch = True

    steps: int = 1400
    """Optimiser updates. A larger number extends a finished run."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=6e-3))
    model: ImageSettings = field(default_factory=ImageSettings)
    scored_visible: float = 0.1
    """The share of the patches that are visible and yet count in the training loss."""
    probes: bool = False
    """Also score more descent steps than in training, and a linear classifier on the features."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "scored_visible", 0, 1)

    def about(self) -> About:
        labels = {
            "energy_auc": Label("AUC of the final energy"),
            "completion_error_auc": Label("AUC of the masked MSE"),
            "pixel_accuracy": Label("accuracy from the raw pixels"),
            "by_steps": Label("with eight times the descent steps"),
            "rose": Label("images whose energy rose"),
        }
        model = ENERGY_TRANSFORMER if self.model.kind == "et" else VISION_TRANSFORMER
        return super().about().updated(model=model, labels=labels)

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        facts = image_facts(fold, self.model.patch_size, self.augment)
        self.require_unfamiliar(data, fold, facts["shape"])
        return facts

    def build(self, facts: Facts, rngs: nnx.Rngs) -> ImageCompleter:
        model = self.model
        sizes = (model.dim, model.heads, model.head_dim)
        geometry = (facts["shape"], facts["patch_size"])
        pixels: dict[str, Any] = {"mean": tuple(facts["mean"]), "std": tuple(facts["std"]), "rngs": rngs}
        if model.kind == "vit":
            body = Transformer(*sizes, model.hidden, depth=model.depth, dtype=model.dtype, rngs=rngs)
            return ImageCompleter(*geometry, body, **pixels)
        if not (parts := self.block_parts(rngs))["terms"] and not model.heads and not model.memories:
            raise InputError("model.heads and model.memories are both 0, which leaves no energy")
        block = ETBlock(
            *sizes,
            model.memories,
            steps=model.steps,
            step=self.own_step() if model.key_term else model.step_size,
            beta=model.beta,
            self_attention=model.self_attention,
            key_term=model.key_term,
            memory=model.memory,
            dtype=model.dtype,
            recompute=model.recompute,
            implementation=model.implementation,
            **parts,
            rngs=rngs,
        )
        return ImageET(*geometry, block, **pixels)

    def step_rule(self, name: str) -> Any:
        if name != "fixed" and not self.model.key_term:
            raise InputError(f"this model cannot honour --rule {name}: without model.key_term it has no true gradient.")
        return super().step_rule(name)

    def unused_settings(self) -> dict[str, str]:
        model, found = self.model, super().unused_settings()
        attention = "beta self_attention key_term implementation"
        if model.kind == "vit":
            found |= unused("memories steps", self.of_kind("which has model.hidden and model.depth"))
            return found | unused(f"step backtracking memory recompute {attention}", self.of_kind())
        found |= unused("hidden depth", self.of_kind("which has model.memories and model.steps"))
        found |= unused("" if model.heads else f"head_dim {attention}", "without heads")
        return found | unused("" if model.memories else "memory", "without memories")

    def migrate_settings(self, table: dict[str, Any]) -> dict[str, Any]:
        if isinstance(table.get("simple_baselines"), bool):
            table["against"] = get_args(Baseline) if table.pop("simple_baselines") else ()
        if (model := migration.model_table(table)).get("kind", self.model.kind) == "vit":
            migration.rename(model, memories="hidden", steps="depth")
        return super().migrate_settings(table)

    def former_defaults(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return super().former_defaults(table) | {"model": migration.shared(table, memories="hidden", steps="depth")}

    def loss(self, model: ImageCompleter, batch: Any, key: PRNGKeyArray) -> tuple[Array, dict[str, Any]]:
        images = as_images(batch)
        keys = jax.random.split(key, len(images))
        predictions, runs = in_parts(predict, self.accumulate, model, images, self.hidden_patches(keys, model.patches))
        scored = self.hidden_patches(keys, model.patches, self.scored_visible)
        return model.loss(predictions, images, scored), _checked(runs)

    def score(self, model: ImageCompleter, batch: Any, keys: PRNGKeyArray) -> dict[str, Any]:
        images, hidden = as_images(batch), self.hidden_patches(keys, model.patches)
        predictions, runs = predict(model, images, hidden)
        return {
            "masked_mse": masked_mse(predictions, images, hidden_pixels(hidden, images.shape[1:], model.patch_size)),
            **_checked(runs),
        }

    def flops(self, model: ImageCompleter) -> int:
        return model.flops()

    def study(self, models: Sequence[ImageCompleter], folds: Sequence[Fold]) -> Mapping[str, Any]:
        model, fold = models[0], folds[0]
        found: dict[str, Any] = {}
        if self.probes:
            found["linear_probe"] = probes.linear_probe(model, fold, self.batch_size)
        if self.probes and isinstance(model, ImageET):
            found["by_steps"] = probes.by_steps(
                model, fold.test, functools.partial(self.hidden_patches, patches=model.patches), self.batch_size
            )
        if unfamiliar := self.unfamiliar(fold, model.image_shape):
            familiar = self._novelty_scores(model, fold, fold.test)
            found["out_of_distribution"] = {
                name: novelty.detection(familiar, self._novelty_scores(model, fold, source))
                for name, source in unfamiliar.items()
            }
        return found

    def figures(self, model: ImageCompleter, fold: Fold) -> Mapping[str, "Figure"]:
        from energy_models.tasks.et_images import figures

        return figures.of_run(model, *self.shown_examples(fold, model.patches))

    def _novelty_scores(self, model: ImageCompleter, fold: Fold, source: Any) -> dict[str, np.ndarray]:
        scores = novelty.scores(self.score, model, source, self.batch_size)
        return scores | self.baseline_errors(
            dataclasses.replace(fold, test=source), model.image_shape, model.patch_size
        )


def _checked(runs: Descent | None) -> dict[str, Descent]:
    return {} if runs is None else {"descent": runs}
