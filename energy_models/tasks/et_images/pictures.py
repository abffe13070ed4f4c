"""Batches as images, their predictions, and the errors on their hidden pixels."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from energy_models.core.result import Descent
from energy_models.nn import EquilibriumET, ImageCompleter, ImageET

Completer = ImageCompleter | EquilibriumET


def predict(
    model: Completer, images: Float[Array, "B H W C"], hidden: Bool[Array, "B N"]
) -> tuple[Float[Array, "B H W C"], Descent | None]:
    """The predictions, and the descents behind them if the model has an energy."""
    if not isinstance(model, ImageET | EquilibriumET):
        return jax.vmap(model)(images, hidden), None
    runs = jax.vmap(model.descend)(images, hidden)
    return jax.vmap(model.decode)(runs.state), runs


def hidden_pixels(hidden: Bool[Array | np.ndarray, "B N"], shape: Sequence[int], patch_size: int) -> Any:
    """Masks of patches as masks of pixels, (B, H, W, 1)."""
    grid = hidden.reshape(len(hidden), shape[0] // patch_size, shape[1] // patch_size, 1)
    return grid.repeat(patch_size, 1).repeat(patch_size, 2)


def masked_mse(
    predictions: Float[Array | np.ndarray, "B H W C"],
    images: Float[Array | np.ndarray, "B H W C"],
    hidden: Bool[Array | np.ndarray, "B H W 1"],
) -> Any:
    """Each image's mean squared error over its hidden pixels. Predictions are not clipped."""
    return (hidden * (predictions - images) ** 2).mean((1, 2, 3)) / hidden.mean((1, 2, 3))
