"""Batches as images, their predictions, and the errors on their hidden pixels."""

from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import Array, Bool, Float

from energy_models.core.result import Descent
from energy_models.errors import InputError
from energy_models.nn import ImageCompleter, ImageET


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


def predict(
    model: ImageCompleter, images: Float[Array, "B H W C"], hidden: Bool[Array, "B N"]
) -> tuple[Float[Array, "B H W C"], Descent | None]:
    """The predictions, and the descents behind them if the model has an energy."""
    if not isinstance(model, ImageET):
        return jax.vmap(model)(images, hidden), None
    runs = jax.vmap(model.descend)(images, hidden)
    return jax.vmap(model.decode)(runs.state), runs


def hidden_pixels(hidden: Bool[Array, "B N"], shape: Sequence[int], patch_size: int) -> Bool[Array, "B H W 1"]:
    """Masks of patches as masks of pixels."""
    grid = hidden.reshape(len(hidden), shape[0] // patch_size, shape[1] // patch_size, 1)
    return grid.repeat(patch_size, 1).repeat(patch_size, 2)


def masked_mse(
    predictions: Float[Array, "B H W C"], images: Float[Array, "B H W C"], hidden: Bool[Array, "B H W 1"]
) -> Float[Array, " B"]:
    """Each image's mean squared error over its hidden pixels. Predictions are not clipped."""
    return (hidden * (predictions - images) ** 2).mean((1, 2, 3)) / hidden.mean((1, 2, 3))
