"""Random changes to a training image, each from an example and a generator to an example."""

import numpy as np

from energy_models.data.source import Example


def flip(example: Example, rng: np.random.Generator) -> Example:
    """Mirror half of the images."""
    return {**example, "image": example["image"][:, :: rng.choice((1, -1))]}


def shift(example: Example, rng: np.random.Generator) -> Example:
    """Move by up to an eighth of each side, reflecting at the edges, and flip."""
    height, width, _ = example["image"].shape
    margins = [(height // 8,) * 2, (width // 8,) * 2, (0, 0)]
    top, left = rng.integers(0, (2 * (height // 8) + 1, 2 * (width // 8) + 1))
    image = np.pad(example["image"], margins, "reflect")[top : top + height, left : left + width]
    return flip({**example, "image": image}, rng)


def zoom(example: Example, rng: np.random.Generator) -> Example:
    """Enlarge a crop of 8% to 100% of the area, change brightness, contrast and saturation by up to 40%, and flip."""
    image = example["image"]
    area, stretch = rng.uniform(0.08, 1), np.exp(rng.uniform(-1, 1) * np.log(4 / 3))
    for axis, share in enumerate(np.minimum(np.sqrt([area * stretch, area / stretch]), 1)):
        last = image.shape[axis] - 1
        places = last * (rng.uniform(0, 1 - share) + np.linspace(0, share, last + 1))
        below = places.astype(int)
        weight = np.expand_dims(places - below, (1 - axis, 2)).astype(np.float32)
        image = (1 - weight) * image.take(below, axis) + weight * image.take(np.minimum(below + 1, last), axis)
    brightness, contrast, saturation = rng.uniform(0.6, 1.4, 3).tolist()
    grey = image.mean(-1, keepdims=True)
    image = brightness * (grey.mean() + contrast * (grey - grey.mean() + saturation * (image - grey)))
    return flip({**example, "image": image.clip(0, 1)}, rng)


AUGMENTATIONS = {"none": None, "flip": flip, "shift": shift, "zoom": zoom}
