"""What the tasks that fill in hidden patches share: their data, masks, scores and baselines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from energy_models.data import Dataset, fashion_mnist, take
from energy_models.nn import random_patch_mask
from energy_models.tasks.et_images import baselines
from energy_models.tasks.et_images.baselines import Baseline
from energy_models.tasks.et_images.pictures import hidden_pixels
from energy_models.tasks.images import ImageTask, as_images
from energy_models.training.about import About, Label
from energy_models.training.scoring import example_keys
from energy_models.training.settings import require_range
from energy_models.training.task import Facts, Fold, Scores

_MASKS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class Completion(ImageTask):
    """A task whose model fills in hidden patches. Its `score` gives "masked_mse"."""

    uses_labels = False

    eval_examples: int = 1000
    """The most validation and test images to score; 0 for all."""
    hidden_share: float = 0.5
    """The share of the patches that are hidden."""
    against: tuple[Baseline, ...] = get_args(Baseline)
    """Baselines to score on the same masks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "hidden_share", 0, 1, above=True)

    def about(self) -> About:
        return About(
            goal=f"fill in the hidden {self.hidden_share:.0%} of an image's patches",
            data="a sample of Fashion-MNIST, small grey photographs of clothes",
            examples="images",
            labels={
                "masked_mse": Label(
                    "masked MSE", "the mean squared error of the hidden pixels, each from 0 to 1", "lower"
                ),
                "psnr": Label("PSNR", "the peak signal-to-noise ratio of the hidden pixels, in decibels", "higher"),
                "mean_image": Label("mean image", "each pixel's mean over the training images"),
                "nearest_neighbour": Label(
                    "nearest neighbour", "the training image that best matches the visible pixels"
                ),
                "linear_gaussian": Label(
                    "linear Gaussian", "a linear prediction of the hidden pixels from the visible ones"
                ),
            },
        )

    def default_data(self, size: Any, channels: int | None) -> Dataset:
        return fashion_mnist(size=size, channels=channels)

    def hidden_patches(self, keys: PRNGKeyArray, patches: int, extra: float = 0.0) -> Bool[Array, "B N"]:
        """Each example's hidden patches: at least one. A share `extra` more gives a superset."""
        count = min(max(round(self.hidden_share * patches), 1) + round(extra * patches), patches)
        return jax.vmap(lambda key: random_patch_mask(key, patches, count))(keys)

    def scored_patches(self, places: np.ndarray, patches: int) -> Bool[np.ndarray, "B N"]:
        """The hidden patches of the examples at these places in a split."""
        # Each other number of keys would compile the generator again.
        rows = np.resize(places, (-(-len(places) // _MASKS_AT_ONCE), _MASKS_AT_ONCE))
        return np.concatenate([self.hidden_patches(example_keys(row), patches) for row in rows])[: len(places)]

    def summarise(self, values: Mapping[str, np.ndarray]) -> Scores:
        error = float(np.mean(values["masked_mse"], dtype=float))
        return {"masked_mse": error, "psnr": -10 * math.log10(error) if error else math.inf}

    def baselines(self, fold: Fold, facts: Facts) -> Mapping[str, Scores]:
        errors = self.baseline_errors(fold, facts["shape"], facts["patch_size"])
        return {name: self.summarise({"masked_mse": values}) for name, values in errors.items()}

    def baseline_errors(self, fold: Fold, shape: Sequence[int], patch_size: int) -> dict[str, np.ndarray]:
        """Each baseline's error on each test image, under the masks that the model is scored with."""

        def masks(places: np.ndarray) -> np.ndarray:
            return hidden_pixels(self.scored_patches(places, shape[0] * shape[1] // patch_size**2), shape, patch_size)

        return baselines.errors(fold, masks, [name for name in self.against if name in get_args(Baseline)])

    def shown_examples(self, fold: Fold, patches: int) -> tuple[Float[np.ndarray, "B H W C"], Bool[np.ndarray, "B N"]]:
        """Up to ten test images for the figures, and their hidden patches."""
        places = np.arange(len(fold.test))[:: max(len(fold.test) // 10, 1)][:10]
        return np.asarray(as_images(take(fold.test, places))), self.scored_patches(np.arange(len(places)), patches)
