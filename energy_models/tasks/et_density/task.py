"""The task `et-density`: settings, loss and scores."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, PRNGKeyArray

from energy_models.data import Dataset, take
from energy_models.errors import InputError
from energy_models.nn import DensityET, in_parts
from energy_models.nn.density import Denoiser
from energy_models.tasks.et_density import drawing, gaussians, models, study, words
from energy_models.tasks.et_density.frechet import FeatureClassifier, frechet_distance
from energy_models.tasks.et_density.models import DensitySettings
from energy_models.tasks.et_images import novelty
from energy_models.tasks.et_images.pictures import hidden_pixels, masked_mse
from energy_models.tasks.images import as_images, fitting_patch_size, image_facts
from energy_models.tasks.parts import TakesParts
from energy_models.training.about import About
from energy_models.training.batches import at_most, chunks
from energy_models.training.optimizer import AdamW
from energy_models.training.scoring import example_keys
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold, Scores, Task
from energy_models.training.unused import unused

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Against = Literal["gaussian", "held_out", "mean_image", "nearest_neighbour", "linear_gaussian", "direct"]

_PATCHES_ACROSS = 7
_MAX_CLASSES_ALONE = 10


@dataclass(frozen=True, kw_only=True)
class ETDensity(novelty.Detecting, TakesParts):
    """Train an energy of whole pictures, which generates new ones. Without --data, on a sample of Fashion-MNIST."""

    short_name = "et-density"
    whole_batch = True  # its images share the noise levels out evenly

    steps: int = 3000
    """Optimiser updates. A larger number extends a finished run."""
    eval_every: int = 1000
    """Steps between scores on the validation data."""
    optimizer: AdamW = field(default_factory=lambda: AdamW(learning_rate=2e-2, weight_decay=0.02))
    muon: float = 2.0
    """Muon trains the weight matrices, at this multiple of the learning rate. 0 leaves them to AdamW."""
    model: DensitySettings = field(default_factory=DensitySettings)
    against: tuple[Against, ...] = get_args(Against)  # type: ignore[assignment]
    """Baselines: the best Gaussian, real images as samples, three ways to complete, and a noise predictor to train."""
    validation_examples: int = 128
    """The most validation images to score, as each costs a sample; 0 for as many as eval_examples."""
    completed_examples: int = 64
    """The most test images to complete; 0 for none."""
    completion_samples: int = 16
    """The samples whose mean completes each of them."""
    novelty_level: float = 0.3
    """The noise level at which an image's energy is read, to tell whether it is familiar."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "muon validation_examples completed_examples", 0)
        require_range(self, "completion_samples", 1)
        require_range(self, "novelty_level", 0, above=True)

    def about(self) -> About:
        goal = "remove noise of any strength from images, and so to generate new ones"
        return super().about().updated(model=words.MODELS[self.model.kind], goal=goal, labels=words.LABELS)

    def unused_settings(self) -> dict[str, str]:
        model, found = self.model, super().unused_settings()
        if model.kind == "matching":  # an Energy Transformer too, so its parts count as they do in that kind
            found = dataclasses.replace(self, model=dataclasses.replace(model, kind="et")).unused_settings()
            del found["model.guarded"]
        found |= unused("" if model.heads else "head_dim", "without heads")
        found |= unused("" if model.layers else "hidden", "without layers")
        found |= unused("" if model.memories else "memory", "without memories")
        if not self.completed_examples:
            masks = "hidden_share" * (not self.held_out_classes and self.other_data is None)
            found |= unused(f"completion_samples {masks}", "without completed_examples", prefix="")
        if model.kind != "matching":
            found |= unused("guarded", f"with model.kind {model.kind}, whose samples are no descent")
        else:
            condition = "with model.kind matching, which has no noise levels"
            found |= unused("fresh_noise completion_noise least_noise most_noise", condition)
        if model.kind == "direct":
            condition = "with model.kind direct, which has no energy"
            found |= unused("model.memory other_data novelty_level", condition, prefix="")
        return found

    def defaults_until_format_2(self, table: Mapping[str, Any]) -> dict[str, Any]:
        return super().defaults_until_format_2(table) | {"model.guarded": False}

    def split(self, data: Dataset) -> Sequence[Fold]:
        return [
            dataclasses.replace(
                fold,
                validation=at_most(fold.validation, self.validation_examples),
                others={**fold.others, "held_out": fold.validation},
            )
            for fold in super().split(data)
        ]

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        shape = as_images(take(fold.train, np.arange(1))).shape[1:]
        facts = image_facts(fold, fitting_patch_size(shape, self.model.patch_size, _PATCHES_ACROSS), self.augment)
        self.require_unfamiliar(data, fold, shape)
        return facts | {"classes": list(data.classes) if len(data.classes) > 1 else []}

    def build(self, facts: Facts, rngs: nnx.Rngs) -> Denoiser:
        model = models.build(self.model, facts, {} if self.model.kind == "direct" else self.block_parts(rngs), rngs)
        model.classifier = FeatureClassifier(facts["classes"])  # type: ignore[attr-defined]
        return model

    def build_optimizer(self, own: optax.GradientTransformation | None = None) -> optax.GradientTransformation:
        if own is not None and self.muon not in (0, ETDensity.muon):
            raise InputError("muon has no effect with an optimiser of your own.")
        return (
            super().build_optimizer(own)
            if own or not self.muon
            else models.with_muon(self.optimizer, self.steps, self.muon)
        )

    def initial_model(self, facts: Facts, fold: Fold, start: Any) -> nnx.Module:
        # A start keeps its Gaussian, since its tokens were trained on that one's estimates.
        model = start or nnx.Dict(gaussian=gaussians.fitted(fold, facts["shape"], self.model.rank_for(facts)))
        model.classifier = _classifier(fold, facts)
        return model

    def loss(self, model: Denoiser, batch: Any, key: PRNGKeyArray) -> Array:
        images = as_images(batch)
        keys = jax.random.split(key, len(images) + 1)
        quantiles = (jnp.arange(len(images), dtype=images.dtype) + jax.random.uniform(keys[0])) / len(images)

        def losses(model: Denoiser, *inputs: Array) -> Array:
            return jax.vmap(model.loss)(*inputs)

        return in_parts(losses, self.accumulate, model, images, keys[1:], quantiles).mean()

    def score(self, model: Any, batch: Any, keys: PRNGKeyArray) -> dict[str, Any]:
        images, runs = as_images(batch), jax.vmap(model.descend)(keys)
        return {
            "denoising_loss": gaussians.denoising_losses(model, images, keys),
            "features": model.classifier(images),
            "sample_features": model.classifier(drawing.in_range(runs.state[0])),
            **({"descent": runs} if isinstance(model, DensityET) else {}),
        }

    def summarise(self, values: Mapping[str, np.ndarray]) -> Scores:
        return {
            "denoising_loss": float(np.mean(values["denoising_loss"], dtype=float)),
            "frechet_distance": frechet_distance(values["features"], values["sample_features"]),
        }

    def baselines(self, fold: Fold, facts: Facts) -> Mapping[str, Scores]:
        found: dict[str, Scores] = {}
        sets: dict[str, Iterable[Array]] = {}
        shape, validation = facts["shape"], fold.others["held_out"]
        if "gaussian" in self.against:
            gaussian = gaussians.best(fold, shape, validation)
            found["gaussian"] = {"denoising_loss": gaussians.mean_denoising_loss(gaussian, fold.test)}
            drawn = jax.jit(lambda gaussian, places: jax.vmap(gaussian.sample)(example_keys(places)))
            places = np.split(np.arange(len(fold.test)), range(256, len(fold.test), 256))
            sets["gaussian"] = (drawing.in_range(drawn(gaussian, at).reshape(-1, *shape)) for at in places)
        if "held_out" in self.against:
            sets["held_out"] = map(as_images, chunks(validation, 256))
        # Other training data would give another classifier than the model's, and distances that do not compare.
        if sets and np.allclose(image_facts(fold, facts["patch_size"])["mean"], facts["mean"], rtol=1e-9, atol=0):
            features = _classifier(fold, facts).of_batches
            real = features(map(as_images, chunks(fold.test, 256)))
            for name, batches in sets.items():
                found.setdefault(name, {})["frechet_distance"] = frechet_distance(real, features(batches))
        return found

    def rivals(self) -> Mapping[str, Task]:
        if "direct" not in self.against or self.model.kind == "direct":
            return {}
        direct = dataclasses.replace(self.model, kind="direct")
        return {"direct": dataclasses.replace(self, model=direct, against=(), completed_examples=0)}

    def with_descent(self, *, steps: int | None, rule: str | None, restarts: int | None) -> Self:
        super().with_descent(steps=None, rule=rule, restarts=restarts)  # a sampler has no use for either
        return dataclasses.replace(self, model=dataclasses.replace(self.model, steps=steps or self.model.steps))

    def study(self, models: Sequence[Denoiser], folds: Sequence[Fold]) -> Mapping[str, Any]:
        model, fold = models[0], folds[0]
        found = {"generation": study.of_samples(model, fold)}
        if self.completed_examples:
            found["completion"] = self._completion(model, fold)
        if isinstance(model, DensityET) and (unfamiliar := self.unfamiliar(fold, model.image_shape)):
            found["out_of_distribution"] = self._detection(model, fold, unfamiliar)
        return found

    def findings(self, study: Mapping[str, Any]) -> Sequence[str]:
        return words.findings(study)

    def figures(self, model: Denoiser, fold: Fold) -> Mapping[str, "Figure"]:
        from energy_models.tasks.et_density import figures

        found = {"samples": figures.samples(model, fold), "path": figures.path(model, fold)}
        if isinstance(model, DensityET):
            unfamiliar = self.unfamiliar(fold, model.image_shape)
            found["energies"] = figures.energies(model, fold, unfamiliar, self.novelty_level)
        if self.completed_examples:
            images = study.some_images(fold.test, figures.COMPLETED)
            found["completions"] = figures.completions(model, images, self._hidden(images), self.completion_samples)
        return found

    def _hidden(self, images: np.ndarray) -> Bool[np.ndarray, "B H W 1"]:
        """The masks that `et-images` and `et-equilibrium` have by default, whatever this model's patches are."""
        shape, keys = images.shape[1:], example_keys(np.arange(len(images)))
        side = fitting_patch_size(shape, None)
        return np.asarray(hidden_pixels(self.hidden_patches(keys, shape[0] * shape[1] // side**2), shape, side))

    def _errors(self, fold: Fold, source: Any, shape: Sequence[int]) -> dict[str, np.ndarray]:
        fold = dataclasses.replace(fold, validation=fold.others["held_out"], test=source)
        return self.baseline_errors(fold, shape, fitting_patch_size(shape, None))

    def _completion(self, model: Denoiser, fold: Fold) -> dict[str, Any]:
        images = study.some_images(fold.test, self.completed_examples)
        hidden = self._hidden(images)
        means = drawing.mean_completions(model, images, ~hidden, self.completion_samples)
        errors = {"mean_of_samples": masked_mse(means, images, hidden), **self._errors(fold, images, model.image_shape)}
        scores = {name: float(np.mean(values, dtype=float)) for name, values in errors.items()}
        return {"examples": len(images), "samples_each": self.completion_samples, "masked_mse": scores}

    def _detection(self, model: DensityET, fold: Fold, unfamiliar: Mapping[str, Any]) -> dict[str, Any]:
        def scores(source: Any) -> dict[str, np.ndarray]:
            own = study.novelty_scores(model, source, self.novelty_level)
            return own | self._errors(fold, source, model.image_shape)

        familiar, theirs = scores(fold.test), {name: scores(source) for name, source in unfamiliar.items()}
        found: dict[str, Any] = {name: novelty.detection(familiar, values) for name, values in theirs.items()}
        if 1 < len(self.held_out_classes) <= _MAX_CLASSES_ALONE and "held_out_classes" in unfamiliar:
            labels = np.concatenate([batch["label"] for batch in chunks(unfamiliar["held_out_classes"], 256)])
            found["held_out_classes"]["each_class"] = {
                model.classifier.classes[label]: novelty.detection(  # type: ignore[attr-defined]
                    familiar, {name: values[labels == label] for name, values in theirs["held_out_classes"].items()}
                )
                for label in np.unique(labels)
            }
        return found


def _classifier(fold: Fold, facts: Facts) -> FeatureClassifier:
    classifier = FeatureClassifier(facts["classes"])
    classifier.fit(fold.train, facts["shape"])
    return classifier
