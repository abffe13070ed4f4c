"""What the problems on images share: opening, describing and augmenting them."""

import dataclasses
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Bool, Float
from PIL import Image

from energy_models.data import Dataset, open_images, take
from energy_models.data.options import NoColumns
from energy_models.errors import InputError
from energy_models.problems.augmentation import AUGMENTATIONS
from energy_models.problems.files import ReadsText, file_settings
from energy_models.training.batches import Augmentation, at_most, chunks
from energy_models.training.task import Facts, Fold

MAX_FITTED_VALUES = 2**27
"""A Gaussian is fitted to evenly spaced training images up to this many values: 43,000 of CIFAR's size."""
_STATISTICS_SAMPLE = 1000


@dataclass(frozen=True, kw_only=True)
class ImageTask(ReadsText):
    """A task on any source of images."""

    free_on_resume = ReadsText.free_on_resume | {"plain_folders"}

    label_column: str | None = None
    """In Parquet, or in a table beside the images: the column of labels."""
    group_column: str | None = None
    """Likewise: the column whose value, such as a patient, must stay in one split."""
    ignore_columns: tuple[str, ...] = ()
    """Likewise: columns that give neither the label, the split nor the group."""
    plain_folders: bool = False
    """Read no table, and take the first level of folders for the classes, or for splits with the usual names."""
    image_size: int | None = None
    """Resize and crop to this square. By default images of one size keep it, and mixed ones get 64."""
    channels: int | None = None
    """1 or 3. By default 1 if all the images are grey."""
    augment: Literal["none", "flip", "shift", "zoom"] = "none"
    """Random changes to the training images."""

    def default_data(self, size: Any, channels: int | None) -> Dataset:
        """The images to use without --data."""
        raise NotImplementedError

    def open_data(self, facts: Facts | None = None) -> Dataset:
        size: Any = self.image_size
        channels = self.channels
        if facts is not None and not facts["tokens"]:
            size, channels = tuple(facts["shape"][:2]), facts["shape"][2]
        if self.data is None:
            return self.default_data(size, channels)
        try:
            return self.read_images(self.data, size, channels, self.label_column)
        except NoColumns:
            if facts is None:
                raise
            # Other data to score may have class folders.
            return dataclasses.replace(self, group_column=None, ignore_columns=()).read_images(
                self.data, size, channels, None
            )

    def read_images(self, source: str, size: Any, channels: int | None, label_column: str | None) -> Dataset:
        shared = {name: getattr(self, name) for name in ("group_column", "ignore_columns", "plain_folders", "encoding")}
        return open_images(source, size=size, channels=channels, label_column=label_column, **shared)

    def conform(self, data: Dataset, facts: Facts) -> Dataset:
        shape = as_images(take(data.splits["train"], np.arange(1))).shape[1:]
        if list(shape) != facts["shape"]:
            raise InputError(f"the data has examples of shape {data.shape}, which the trained model cannot take")
        return data

    def unused_settings(self) -> dict[str, str]:
        return super().unused_settings() | file_settings(self, "label_column group_column ignore_columns plain_folders")

    def patch_size(self) -> int | None:
        """The side of the model's patches, or None for the one nearest to a quarter of the image."""
        return getattr(getattr(self, "model", None), "patch_size", None)

    def describe(self, data: Dataset, fold: Fold) -> Facts:
        return image_facts(fold, self.patch_side(self.checked_shape(fold)), self.augment)

    def checked_shape(self, fold: Fold) -> tuple[int, ...]:
        """The images' shape, which must be the one that the settings ask for."""
        shape = height, width, channels = as_images(take(fold.train, np.arange(1))).shape[1:]
        if (self.image_size or height, self.image_size or width, self.channels or channels) != shape:
            raise InputError(
                f"image_size and channels apply as images are read from a path, but these examples have the shape "
                f"{shape}. Leave them out, or pass them to em.data.open_images."
            )
        return shape

    def patch_side(self, shape: Sequence[int]) -> int:
        """`patch_size` for images of this shape."""
        return fitting_patch_size(shape, self.patch_size())

    def example_identity(self, example: Any) -> Any:
        image = as_images(jax.tree.map(lambda values: np.asarray(values)[None], example))
        # Levels on a grid, since ways to divide by 255 differ in the last bit.
        return image if isinstance(example, dict) and "tokens" in example else np.rint(image * 255 * 16) + 0.0

    def augmentation(self, facts: Facts) -> Augmentation | None:
        return named_augmentation(self.augment)


def named_augmentation(name: str) -> Augmentation | None:
    """One of `AUGMENTATIONS`, for an example in any of the forms that `as_images` takes."""
    change = AUGMENTATIONS[name]

    def augment(example: Any, rng: np.random.Generator) -> Any:
        rest = example if isinstance(example, dict) else {}
        return change({**rest, "image": as_images(take([example], np.arange(1)))[0]}, rng)  # type: ignore[misc,dict-item]

    return None if change is None else augment


def image_facts(fold: Fold, patch_size: int | None, augment: str = "none") -> Facts:
    """The training images' shape and each channel's mean and deviation, with a patch size that fits."""
    first = take(fold.train, np.arange(1))
    shape, tokens = as_images(first).shape[1:], isinstance(first, dict) and "tokens" in first
    if tokens and augment not in ("none", "auto"):
        raise InputError("augment is for images, and this data holds tokens")
    sample = chunks(at_most(fold.train, _STATISTICS_SAMPLE), 50)
    pixels = (as_images(chunk).astype(float) for chunk in sample)
    mean, square = np.concatenate([np.stack([p, p * p], 1).mean((2, 3)) for p in pixels]).mean(0)
    std = np.sqrt(np.maximum(square - mean**2, 0))
    return {
        "shape": list(shape),
        "tokens": tokens,
        "patch_size": fitting_patch_size(shape, patch_size),
        "mean": mean.tolist(),
        "std": np.where(std > 1e-6, std, 1).tolist(),
    }


def as_images(batch: Any) -> Float[Array, "B H W C"]:
    """A batch's images. Tokens (N, D) are an image of N×1 pixels with D channels."""
    images = batch
    if isinstance(batch, dict):
        images = batch["tokens"][:, :, None] if "tokens" in batch else batch.get("image")
    if images is None or images.ndim not in (3, 4) or images.dtype.kind != "f":
        found = f"keys {sorted(batch)}" if images is None else f"{images.dtype} of shape {images.shape[1:]}"
        raise InputError(
            "an example must be an image of floats in [0, 1] and shape (H, W, C), alone or under the key "
            f"'image', or 'tokens' of shape (N, D); got {found}"
        )
    return images if images.ndim == 4 else images[..., None]


def image_rows(source: Any, size: int) -> Float[np.ndarray, "B size"]:
    """The images that a Gaussian is fitted to, each as one row."""
    sample = at_most(source, max(MAX_FITTED_VALUES // size, 2))
    return np.concatenate([np.reshape(as_images(chunk), (-1, size)) for chunk in chunks(sample, 256)])


def hidden_pixels(hidden: Bool[Array | np.ndarray, "B N"], shape: Sequence[int], patch_size: int) -> Any:
    """Masks of patches as masks of pixels, (B, H, W, 1)."""
    grid = hidden.reshape(len(hidden), shape[0] // patch_size, shape[1] // patch_size, 1)
    return grid.repeat(patch_size, 1).repeat(patch_size, 2)


def is_picture(shape: Sequence[int]) -> bool:
    """Whether arrays of shape (..., H, W, C) can be shown: they are not tokens, and are grey or in colour."""
    return shape[-2] > 1 and shape[-1] in (1, 3)


def png_bytes(image: Float[np.ndarray, "H W C"]) -> bytes:
    """A picture in the range 0 to 1, as a file."""
    pixels, buffer = np.round(image.clip(0, 1) * 255).astype(np.uint8), io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).save(buffer, "PNG")
    return buffer.getvalue()


def fitting_patch_size(shape: Sequence[int], chosen: int | None, across: int = 4) -> int:
    """The chosen side if it fits, or the one up to 16 that comes nearest to `across` patches along the image."""
    common = math.gcd(*shape[:2])
    fitting = [size for size in range(1, common + 1) if common % size == 0]
    if chosen is None:
        chosen = min(fitting, key=lambda size: abs(size - min(min(shape[:2]) / across, 16)))
        if shape[1] > 1 and shape[0] * shape[1] > 4096 * chosen**2:
            raise InputError(
                f"images of {shape[0]}×{shape[1]} give over 4,096 patches; set image_size or model.patch_size"
            )
    if chosen not in fitting:
        raise InputError(
            f"model.patch_size must divide the images' {shape[0]}×{shape[1]} pixels, got {chosen}. "
            f"Choose from {', '.join(map(str, fitting))}, or set image_size."
        )
    return chosen
