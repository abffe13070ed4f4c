"""Turns one image file into upright pixels in [0, 1], whatever its format and mode."""

import functools
import io
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from etils import epath
from jaxtyping import Float

from energy_models.data import limits, pixels
from energy_models.data.pixels import Size
from energy_models.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows many more, and runs an outside program for some of them.
FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
# HEIC is listed though it cannot be read, so that a phone's photos are named and not passed over.
SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp",
    ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif",
)  # fmt: skip
SIGNATURE_BYTES = 32
EXIF_ORIENTATION = 0x0112
QUARTER_TURNS = (5, 6, 7, 8)


class Header(NamedTuple):
    size: Size
    is_grey: bool


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def has_image_signature(head: bytes) -> bool:
    # A README can begin with "BM" or "P1" too.
    could_be_text = head.startswith((b"BM", b"P")) and not re.match(rb"BM.{4}\0|P\d\s+[\d#]", head, re.DOTALL)
    return not could_be_text and _opener(head) is not None


def read_image(
    path: str | os.PathLike[str], *, size: int | Size | None = None, channels: int | None = None
) -> Float[np.ndarray, "H W C"]:
    """One picture, upright, as float32 in [0, 1].

    Args:
        path: A local or `gs://` file.
        size: A side, or (height, width). The picture is scaled to cover it and cropped at the centre.
        channels: 1 or 3. By default a grey picture has 1 and any other has 3.
    """
    size = pixels.checked_size(size)
    pixels.check_channels(channels)
    name = os.fspath(path)
    with limits.reading(name, "image"):
        file = epath.Path(name).expanduser()
        limits.check_size(name, file.stat().length, limits.MAX_IMAGE_BYTES)
        content = file.read_bytes()
    return decode(content, name, size, channels)


def read_header(content: bytes, name: str) -> Header:
    with limits.reading(name, "image"):
        image = _open(content, name)
        # A PNG's `getexif` decodes all pixels, in case the tag follows them.
        skip_exif = image.format == "PNG" and b"eXIf" not in content
        # Pillow already gives a TIFF's upright size.
        turned = not skip_exif and image.format != "TIFF" and _orientation(image) in QUARTER_TURNS
        return Header(image.size if turned else image.size[::-1], _is_grey(image))


def decode(content: bytes, name: str, size: Size | None, channels: int | None) -> Float[np.ndarray, "H W C"]:
    from PIL import ImageOps

    with limits.reading(name, "image"):
        image = _open(content, name)
        channels = channels or (1 if _is_grey(image) else 3)
        if size:  # JPEG can skip most of the work for detail that the resize would remove
            image.draft(None, (2 * max(size), 2 * max(size)))
        image.load()
        image = _upright(image)
        if image.mode.startswith(("I", "F")):
            plane = _deep_grey(image, name)
            return pixels.with_channels(pixels.resized(plane, size) if size else plane, channels)
        image = _over_white(image).convert("L" if channels == 1 else "RGB")
        if size and image.size != size[::-1]:
            image = ImageOps.fit(image, size[::-1])
        return np.atleast_3d(np.asarray(image)) / np.float32(255)


def open_upright(content: bytes, name: str) -> "Image":
    """The picture in its own mode."""
    image = _open(content, name)
    image.load()
    return _upright(image)


@functools.cache
def _plugins() -> list[Any]:
    from PIL import Image

    Image.init()
    return [Image.OPEN[name] for name in FORMATS if name in Image.OPEN]


def _opener(head: bytes) -> Callable[..., "Image"] | None:
    return next((opener for opener, accepts in _plugins() if accepts(head) is True), None)


def _open(content: bytes, name: str) -> "Image":
    """Parses the header. `Image.open` would apply Pillow's global size limit, by a warning, before ours."""
    opener = _opener(content[:SIGNATURE_BYTES])
    if not content:
        raise InputError(f"{name}: the file is empty.")
    if opener is None:
        raise InputError(f"{name}: damaged, or not an image in one of the formats {', '.join(FORMATS)}.")
    image = opener(io.BytesIO(content), "")
    if image.width * image.height > limits.MAX_PIXELS:
        raise InputError(
            f"{name}: too large, at {image.width} × {image.height}; the limit is {limits.MAX_PIXELS:,} pixels."
        )
    return image


def _is_grey(image: "Image") -> bool:
    if image.mode in ("P", "PA"):
        colours = np.reshape(image.getpalette() or [], (-1, 3))
        return bool((colours == colours[:, :1]).all())
    return image.mode.startswith(("1", "I", "F")) or image.mode in ("L", "LA")


def _orientation(image: "Image") -> Any:
    try:
        return image.getexif().get(EXIF_ORIENTATION)
    except (SyntaxError, ValueError):  # cameras and editors do write broken EXIF beside sound pixels
        return None


def _upright(image: "Image") -> "Image":
    """Unlike `ImageOps.exif_transpose`, this writes no EXIF back, which fails on some cameras' tags."""
    from PIL.Image import Transpose

    turns = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    turn = turns.get(_orientation(image))
    return image if turn is None else image.transpose(turn)


def _deep_grey(image: "Image", name: str) -> Float[np.ndarray, "H W 1"]:
    """16-bit and float pixels, which Pillow's own conversion would clip to white."""
    plane = np.asarray(image, np.float32)[..., None] / np.float32(1 if image.mode == "F" else 65535)
    if not pixels.in_unit_range(plane):
        raise InputError(f"{name}: pixels must be 16-bit integers or floats in 0 to 1.")
    return plane.clip(0, 1)


def _over_white(image: "Image") -> "Image":
    from PIL import Image

    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
