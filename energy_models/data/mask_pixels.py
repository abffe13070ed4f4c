"""Which pixels of one mask file are foreground."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from energy_models.data import decoding, limits
from energy_models.errors import InputError

_FEW_LEVELS = 8


def decode(content: bytes, name: str, foreground: Sequence[int]) -> Bool[np.ndarray, "H W"]:
    """The pixels with the named grey levels or palette indices. If none are named: opaque, or else bright on black."""
    with limits.reading(name, "mask"):
        image = decoding.open_upright(content, name)
        plain = image.mode in ("L", "P") or image.mode.startswith(("I", "F"))
        if foreground:
            return np.isin(np.asarray(image if plain else image.convert("L")), foreground)
        if image.has_transparency_data and (alpha := np.asarray(image.convert("RGBA"))[..., 3]).min() == 0:
            return alpha > alpha.max() / 2
        values = np.asarray(image) if plain and image.mode != "P" else np.asarray(image.convert("RGB")).max(-1)
        levels = np.unique(np.asarray(image) if plain else values)
    top = values.max()
    # Soft edges and JPEG's noise give many levels, most of them near the ends.
    soft = len(levels) > _FEW_LEVELS and np.mean((values < top / 4) | (values > 0.75 * top)) > 0.8
    noisy = len(levels) > 3 and top > 200 and ((values < top / 16) | (values > 0.9 * top)).all() and image.mode != "P"
    if len(levels) == 1 or (len(levels) == 2 and values.min() == 0) or soft or noisy:
        return values > top / 2
    shown = ", ".join(f"{level:g}" for level in levels[:_FEW_LEVELS]) + ", ..." * (len(levels) > _FEW_LEVELS)
    raise InputError(f"{name}: has the values {shown}. Say which are the foreground, as in --foreground 1 3.")


def fitted(mask: Bool[np.ndarray, "H W"], frame: Sequence[int], size: Sequence[int]) -> Bool[np.ndarray, "h w"]:
    """A mask over an image of size `frame`, scaled to cover `size` and cropped as that image was."""
    from PIL import Image

    scales = np.divide(size, frame)
    top, left = (1 - scales / scales.max()) / 2 * mask.shape
    box = (left, top, mask.shape[1] - left, mask.shape[0] - top)
    return np.asarray(Image.fromarray(mask * np.uint8(255)).resize((size[1], size[0]), Image.Resampling.BOX, box)) > 127
