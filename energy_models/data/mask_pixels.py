"""Which pixels of one mask file are foreground."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.ndimage
from jaxtyping import Bool

from energy_models.data import decoding, limits
from energy_models.errors import InputError

_FEW_LEVELS, _EDGE_PIXELS = 8, 17


def decode(content: bytes, name: str, foreground: Sequence[int]) -> Bool[np.ndarray, "H W"]:
    """The pixels with the named levels or palette indices. If none are named: opaque, or else bright on black."""
    with limits.reading(name, "mask"):
        image = decoding.open_upright(content, name)
        plain = image.mode in ("1", "L", "P") or image.mode.startswith(("I", "F"))
        shown = np.asarray(image) * 1 if plain and image.mode != "P" else np.asarray(image.convert("RGB")).max(-1)
        values = np.asarray(image) if image.mode == "P" else shown
        alpha: Any = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else 255
    levels, top = np.unique(values), shown.max()
    # Soft edges and JPEG's noise: many levels, of which the low ones are faint or lie beside bright pixels.
    soft = len(levels) > _FEW_LEVELS and top > 100 and _is_two_toned(shown, lossy=_is_lossy(content))
    if foreground and not soft:
        return np.isin(values, foreground) if np.isin(levels, foreground).any() else np.isin(shown, foreground)
    opaque = alpha > np.max(alpha) / 2
    if np.min(alpha) == 0 and opaque.any() and np.ptp(shown[opaque]) < 128:
        return opaque
    if soft or (len(levels) <= 2 and shown.min() == 0) or (len(levels) == 1 and (top == 255 or image.mode == "1")):
        return (shown > top / 2) & opaque
    listed = ", ".join(f"{level:g}" for level in levels[:_FEW_LEVELS]) + ", ..." * (len(levels) > _FEW_LEVELS)
    raise InputError(f"{name}: has the values {listed}. Say which are the foreground, as in --foreground 1 3.")


def _is_lossy(content: bytes) -> bool:
    """JPEG, or WebP as it is saved by default."""
    return content.startswith(b"\xff\xd8") or (content.startswith(b"RIFF") and b"VP8 " in content[:64])


def _is_two_toned(values: np.ndarray, lossy: bool) -> bool:
    top = values.max()
    bright = values > top / 2
    edge = scipy.ndimage.maximum_filter(bright, _EDGE_PIXELS) & scipy.ndimage.maximum_filter(~bright, _EDGE_PIXELS)
    flat = (values <= lossy * top / 16) | (values > 0.9 * top)
    # A blur passes through the middle tones, which small labels inside a white border do not.
    graded = lossy or ((values > top / 4) & (values < 0.75 * top)).any()
    return bool(graded and (flat | edge).all() and flat.mean() > 0.5)


def fitted(mask: Bool[np.ndarray, "H W"], frame: Sequence[int], size: Sequence[int]) -> Bool[np.ndarray, "h w"]:
    """A mask over an image of size `frame`, scaled to cover `size` and cropped as that image was."""
    from PIL import Image

    scales = np.divide(size, frame)
    top, left = (1 - scales / scales.max()) / 2 * mask.shape
    box = (left, top, mask.shape[1] - left, mask.shape[0] - top)
    return np.asarray(Image.fromarray(mask * np.uint8(255)).resize((size[1], size[0]), Image.Resampling.BOX, box)) > 127
