"""Brings pixels to the size and the channels that were asked for."""

import numpy as np
from jaxtyping import Float

from energy_models.data import limits
from energy_models.errors import InputError

Size = tuple[int, int]  # height, width

DEFAULT_SIZE = (64, 64)
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R 601, as in Pillow
ROUNDING = 1e-3  # how far past 0 or 1 arithmetic may have pushed a pixel


def checked_size(size: int | Size | None) -> Size | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
        raise InputError(f"size must be a positive whole number of pixels, not {size!r}.")
    height, width = map(int, sides)
    if height * width > limits.MAX_PIXELS:
        raise InputError(f"size {size} is past the limit of {limits.MAX_PIXELS:,} pixels.")
    return height, width


def check_channels(channels: int | None) -> None:
    if channels not in (None, 1, 3):
        raise InputError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")


def in_unit_range(values: np.ndarray) -> bool:
    """False for NaN as well."""
    return values.size == 0 or bool(values.min() >= -ROUNDING and values.max() <= 1 + ROUNDING)


def with_channels(pixels: Float[np.ndarray, "*batch H W C"], channels: int) -> Float[np.ndarray, "*batch H W K"]:
    """Grey or colour, from grey, colour or colour with alpha, which is laid over white."""
    if pixels.shape[-1] == 4:
        colour, alpha = pixels[..., :3], pixels[..., 3:]
        pixels = np.minimum(colour * alpha + (1 - alpha), 1)
    if pixels.shape[-1] == channels:
        return pixels
    return np.repeat(pixels, 3, axis=-1) if channels == 3 else np.minimum(pixels @ LUMA, 1)


def resized(pixels: Float[np.ndarray, "H W C"], size: Size) -> Float[np.ndarray, "h w C"]:
    """Scaled to cover `size` and cropped at the centre. Works plane by plane, as Pillow's floats have one."""
    from PIL import Image, ImageOps

    if pixels.shape[:2] == size:
        return pixels
    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(pixels, -1, 0)]
    return np.dstack([np.asarray(ImageOps.fit(plane, size[::-1])) for plane in planes]).clip(0, 1)
