"""`et-images`: an Energy Transformer fills in hidden patches, trained through a fixed number of descent steps."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from energy_models.data import Dataset
from energy_models.energies.attention_terms import Implementation
from energy_models.errors import InputError
from energy_models.nn import ETBlock, GlobalMemory, ImageCompleter, ImageET, Transformer, in_parts
from energy_models.nn.et_block import MemoryKind
from energy_models.problems import novelty, probes
from energy_models.problems.completion import predict
from energy_models.problems.images import as_images, is_picture, named_augmentation
from energy_models.tasks.models.labels import VISION_TRANSFORMER
from energy_models.tasks.models.parts import BlockSettings
from energy_models.tasks.preset import Preset
from energy_models.training.batches import Augmentation, map_batches
from energy_models.training.model_settings import ModelChoice, ModelSettings, Parts
from energy_models.training.optimizer import AdamW
from energy_models.training.report_labels import About, Label
from energy_models.training.scoring import example_keys
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold, Study
from energy_models.training.unused_settings import unused

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FEW_PICTURES = 2500  # the model memorises fewer than this unless they are augmented


@dataclass(frozen=True, kw_only=True)
class _OnPatches(ModelSettings):
    """Both models have the same embedding and read-out."""

    patch_size: int | None = None
    """The side of a patch. By default the one nearest to a quarter of the image, up to 16."""
    dim: int = 64
    """The width of a token."""
    heads: int = 4
    """Attention heads; 0 leaves attention out of an ET."""
    head_dim: int = 16
    """The width of a head."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the block's matrix products. Parameters and energies stay in float32."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "patch_size dim head_dim", 1, prefix="model.")


@dataclass(frozen=True, kw_only=True)
class ImageETSettings(_OnPatches, BlockSettings):
    """An Energy Transformer on patches."""

    usual_step = 0.5

    memories: int = 128
    """An ET's memories of single patches, which 0 leaves out."""
    memory: MemoryKind = "relu"
    """The memories' energy."""
    global_memories: int = 256
    """An ET's memories of whole pictures. 0 leaves them out, which gives the paper's model."""
    global_rank: int = 16
    """The number of dimensions to which a token is projected for the global memories."""
    steps: int = 4
    """An ET's descent steps."""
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
    recompute: bool = True
    """Recompute each step in the backward pass, to save memory."""
    implementation: Implementation = "auto"
    """How an ET's attention is computed. "pallas" is a fused kernel for one TPU or GPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "steps global_rank", 1, prefix="model.")
        require_range(self, "heads memories global_memories", 0, prefix="model.")
        require_range(self, "beta", 0, above=True, prefix="model.")
        if self.backtracking and not self.key_term:
            raise InputError("model.backtracking needs model.key_term: a search needs the energy's true gradient")

    def build(self, facts: Facts, rngs: nnx.Rngs, parts: Parts | None = None) -> ImageET:
        passed_on = ("steps", "beta", "self_attention", "key_term", "memory", "dtype", "recompute", "implementation")
        options = {name: getattr(self, name) for name in passed_on} | (parts or self.parts)(rngs)
        if self.global_memories:
            if "global_memory" in options["terms"]:
                raise InputError("the term name 'global_memory' is taken: rename yours, or set model.global_memories 0")
            height, width, _ = facts["shape"]
            sizes = (height * width // facts["patch_size"] ** 2 + 1, self.dim, self.global_memories, self.global_rank)
            options["terms"] = options["terms"] | {"global_memory": GlobalMemory(*sizes, dtype=self.dtype, rngs=rngs)}
        step = self.own_step(self.backtracking) if self.key_term else self.step_size
        block = ETBlock(self.dim, self.heads, self.head_dim, self.memories, step=step, **options, rngs=rngs)
        return ImageET(facts["shape"], facts["patch_size"], block, **_pixel_statistics(facts), rngs=rngs)

    def unused_settings(self) -> dict[str, str]:
        names = "" if self.global_memories else "global_rank"
        return super().unused_settings() | unused(names, "without global_memories")

    @property
    def _has_built_in_energy(self) -> bool:
        return super()._has_built_in_energy or bool(self.global_memories)

    def step_rule(self, name: str) -> Any:
        if name != "fixed" and not self.key_term:
            raise InputError(f"this model cannot honour --rule {name}: without model.key_term it has no true gradient.")
        return super().step_rule(name)


@dataclass(frozen=True, kw_only=True)
class ImageViTSettings(_OnPatches):
    """An ordinary transformer on patches."""

    label = VISION_TRANSFORMER

    hidden: int = 256
    """The width of a ViT's MLP."""
    depth: int = 4
    """A ViT's layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "heads hidden depth", 1, prefix="model.")

    def build(self, facts: Facts, rngs: nnx.Rngs, parts: Parts | None = None) -> ImageCompleter:
        body = Transformer(
            self.dim, self.heads, self.head_dim, self.hidden, depth=self.depth, dtype=self.dtype, rngs=rngs
        )
        return ImageCompleter(facts["shape"], facts["patch_size"], body, **_pixel_statistics(facts), rngs=rngs)


@dataclass(frozen=True, kw_only=True)
class ImageSettings(ModelChoice, ImageViTSettings, ImageETSettings):
    """The model of `et-images`.

    Examples:
        >>> paper = em.tasks.ImageSettings(dim=128, heads=8, memories=256, global_memories=0)
        >>> em.tasks.ETImages(model=paper).model.steps
        4
    """

    kinds: ClassVar = {"et": ImageETSettings, "vit": ImageViTSettings}

    kind: Literal["et", "vit"] = "et"
    """An Energy Transformer, or an ordinary transformer with the same embedding and read-out."""


@dataclass(frozen=True, kw_only=True)
class ETImages(novelty.Detecting, Preset):
    """Train an Energy Transformer to fill in hidden patches. Without --data, on a sample of Fashion-MNIST.

    Examples:
        >>> task = em.tasks.ETImages(steps=2, eval_examples=8, against=("mean_image",))
        >>> em.fit(task, out="runs/images").results["descent"]["rose"]
        0
    """

    short_name = "et-images"
    whole_batch = True

    steps: int = 1400
    """Optimiser updates. A larger number extends a finished run."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=1.2e-2, muon=3.0))
    augment: Literal["auto", "none", "flip", "shift", "zoom"] = "auto"  # type: ignore[assignment]
    """Random changes to the training images. "auto" applies "zoom" to half of them if there are fewer than 2,500."""
    model: ImageSettings = field(default_factory=ImageSettings)
    scored_visible: float = 0.1
    """The fraction of the patches that are visible and yet count in the training loss."""
    probes: bool = False
    """Also score more descent steps than in training, and a linear classifier on the features."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "scored_visible", 0, 1)

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        facts = super().describe(data, fold)
        is_few = self.augment == "auto" and is_picture(facts["shape"]) and len(fold.train) < _FEW_PICTURES
        return facts | ({"augment": "zoom-half"} if is_few else {})

    def augmentation(self, facts: Facts) -> Augmentation | None:
        return named_augmentation(facts.get("augment", "none") if self.augment == "auto" else self.augment)

    def loss(self, model: ImageCompleter, batch: Any, key: PRNGKeyArray) -> tuple[Array, dict[str, Any]]:
        images = as_images(batch)
        keys = jax.random.split(key, len(images))
        predictions, runs = in_parts(predict, self.accumulate, model, images, self.hidden_patches(keys, model.patches))
        scored = self.hidden_patches(keys, model.patches, self.scored_visible)
        return model.loss(predictions, images, scored), {} if runs is None else {"descent": runs}

    def study(self, models: Sequence[ImageCompleter], folds: Sequence[Fold]) -> Study:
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
        return Study(found, [_detection_in_words(*one) for one in found.get("out_of_distribution", {}).items()])

    def figures(self, model: ImageCompleter, fold: Fold) -> Mapping[str, "Figure"]:
        from energy_models.tasks.figures.et_images import of_run

        if not isinstance(model, ImageET):
            return super().figures(model, fold)
        return of_run(model, *self.shown_examples(fold, model.patches))

    def about(self) -> About:
        labels = {
            "energy_auc": Label("AUC of the final energy, whose level is not trained"),
            "completion_error_auc": Label("AUC of the masked MSE"),
            "pixel_accuracy": Label("accuracy from the raw pixels"),
            "by_steps": Label("with eight times the descent steps"),
            "rose": Label("images whose energy rose"),
        }
        about = super().about().updated(labels=labels)
        if self.model.kind == "et" and self.model.global_memories:
            meaning = (
                f"{about.model.meaning}, here with a global memory of whole pictures, which the paper's model lacks"
            )
            return about.updated(model=Label(about.model.name, meaning))
        return about

    def _novelty_scores(self, model: ImageCompleter, fold: Fold, source: Any) -> dict[str, np.ndarray]:
        """Each image's completion error, its final energy if the model has one, and the baselines' errors."""

        @jax.jit
        def of_batch(model: ImageCompleter, batch: Any, places: Array) -> dict[str, Array]:
            values = self.score(model, batch, example_keys(places))
            energy = {"energy": values["descent"].energy[:, -1]} if "descent" in values else {}
            return {"completion_error": values["masked_mse"], **energy}

        own = map_batches(functools.partial(of_batch, model), source, self.batch_size)
        return own | self.baseline_errors(dataclasses.replace(fold, test=source), model.image_shape, model.patch_size)


def _detection_in_words(source: str, aucs: Mapping[str, float]) -> str:
    images = {"held_out_classes": "the held-out classes", "other_data": "the other data"}[source]
    text = (
        f"To detect unfamiliar images, use the completion error. It tells {images} from the test images with an AUC "
        f"of {aucs['completion_error_auc']:.3f}, where chance is 0.5."
    )
    if "energy_auc" in aucs:
        text += f" Do not use the final energy (AUC {aucs['energy_auc']:.3f}), because nothing trains its level."
    return text


def _pixel_statistics(facts: Facts) -> dict[str, Any]:
    return {"mean": tuple(facts["mean"]), "std": tuple(facts["std"])}
