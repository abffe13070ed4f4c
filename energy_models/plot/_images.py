"""Grids of images."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float
from matplotlib import colors
from matplotlib.axes import Axes

from energy_models.core.validation import require_shape
from energy_models.plot._axes import axes, literal

HIDDEN_COLOUR = "#56b4e9"


def image_grid(
    images: Float[ArrayLike, "rows columns H W C"],
    *,
    rows: Sequence[object] = (),
    columns: Sequence[object] = (),
    ax: Axes | None = None,
) -> Axes:
    """Draw images with values in [0, 1] and 1 or 3 channels. NaN pixels are light blue, for hidden.

    Args:
        images: (rows, columns, H, W, C).
        rows: A label for each row.
        columns: A label for each column.
        ax: Where to draw. The default is a new figure.
    """
    pixels = np.asarray(images, float)
    down, across, height, width, channels = require_shape("images", pixels, "rows columns H W C")
    if channels not in (1, 3):
        raise ValueError(f"images must have 1 or 3 channels, on the last axis, got shape {pixels.shape}")
    pixels = np.where(np.isnan(pixels), colors.to_rgb(HIDDEN_COLOUR), pixels.clip(0, 1))
    gap = max(min(height, width) // 16, 1)
    pixels = np.pad(pixels, [(0, 0), (0, 0), (0, gap), (0, gap), (0, 0)], constant_values=1)
    ax = axes(ax)
    ax.imshow(pixels.swapaxes(1, 2).reshape(down * (height + gap), across * (width + gap), 3), interpolation="nearest")
    ax.set_yticks(np.arange(len(rows)) * (height + gap) + (height - 1) / 2, map(literal, rows))
    ax.set_xticks(np.arange(len(columns)) * (width + gap) + (width - 1) / 2, map(literal, columns))
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return ax
