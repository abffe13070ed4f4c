"""How a pretrained model wants its pictures."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from energy_models.errors import InputError
from energy_models.nn.pretrained.files import Checkpoint, flag

_FILE, _MAX_SIDE = "preprocessor_config.json", 8192


@dataclass(frozen=True)
class Preprocessing:
    """A resize, a crop at the centre, and the mean and deviation for pixels in [0, 1]."""

    resize: int | tuple[int, int] | None
    """The shorter side, or (height, width)."""
    crop: tuple[int, int] | None
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, checkpoint: Checkpoint, channels: int) -> "Preprocessing":
        """From preprocessor_config.json. Without it the pixels' scale would be a guess, so it is required."""
        config = checkpoint.json(_FILE, required=False)
        if not config:
            raise InputError(
                f"{checkpoint.name}: has no {_FILE}. Copy it from the model that this one was trained from."
            )
        try:
            cropping = flag(config, "do_center_crop", "crop_size" in config)
            size = config.get("size", 224)
            size = size.get("shortest_edge", size) if isinstance(size, dict) else size
            resize = _sides(size)[0] if cropping and isinstance(size, int) else _sides(size)
            scale = 255 * (config.get("rescale_factor", 1 / 255) if flag(config, "do_rescale", True) else 1)
            if not 0 < scale < np.inf:
                raise ValueError("rescale_factor must be a positive number")
            if (resample := config.get("resample", 3 if cropping else 2)) not in range(6):
                raise ValueError(f"resample must be one of Pillow's filters, 0 to 5, got {resample!r}")
            stated = (config["image_mean"], config["image_std"]) if flag(config, "do_normalize", True) else (0, 1)
            mean, std = (np.broadcast_to(np.asarray(values, float) / scale, channels) for values in stated)
            if not np.isfinite([mean, std]).all() or std.min() <= 0:
                raise ValueError("image_mean must be finite, and image_std positive")
            return cls(
                resize if flag(config, "do_resize", True) else None,
                _sides(config.get("crop_size", size)) if cropping else None,
                int(resample),
                *(tuple(values.tolist()) for values in (mean, std)),
            )
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{checkpoint.name}: {_FILE} lacks a value, or has a wrong one: {error}") from None

    @property
    def size(self) -> tuple[int, int]:
        """The height and width that the model was trained at."""
        return self.crop or _sides(self.resize or 224)

    def __call__(self, image: Float[np.ndarray, "H W C"]) -> Float[np.ndarray, "h w C"]:
        from PIL import Image

        # Through bytes, as the model's own pictures went.
        planes = [Image.fromarray(plane) for plane in np.moveaxis(np.rint(255 * image).astype(np.uint8), -1, 0)]
        height, width = image.shape[:2]
        if isinstance(self.resize, int):
            height, width = (self.resize * side // min(image.shape[:2]) for side in image.shape[:2])
        elif self.resize is not None:
            height, width = self.resize
        rows, columns = self.crop or (height, width)
        top, left = (height - rows) // 2, (width - columns) // 2
        box = (left, top, left + columns, top + rows)
        cut = [np.asarray(plane.resize((width, height), self.resample).crop(box)) for plane in planes]
        return np.dstack(cut) / np.float32(255)


def _sides(size: Any) -> tuple[int, int]:
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else np.broadcast_to(size, 2).tolist()
    if not all(type(side) is int and 0 < side <= _MAX_SIDE for side in (height, width)):
        raise ValueError(f"a size must be from 1 to {_MAX_SIDE:,} pixels, got {size!r}")
    return height, width
