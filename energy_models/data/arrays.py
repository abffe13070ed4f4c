"""Sources over arrays of images or tokens, and the rules that tell which an array holds."""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from energy_models.data import digests, limits, pixels, splits
from energy_models.data.labels import encode_labels
from energy_models.data.options import Options
from energy_models.data.source import Batched, Dataset, Example, Source
from energy_models.errors import InputError

Content = Literal["image", "tokens"]
Rows = Any  # an array, or something on disk with its `shape`, `dtype` and indexing

CHANNEL_COUNTS = (1, 3, 4)
SAMPLED_BYTES = 64 * limits.MIB
BLOCK_BYTES = limits.MIB


class Split(NamedTuple):
    """One split's arrays as they are stored. `content` is None where the format does not say."""

    name: str
    rows: Rows
    labels: np.ndarray | None = None
    content: Content | None = None


@dataclasses.dataclass(frozen=True)
class ArraySource(Batched):
    name: str
    rows: Rows
    labels: Int[np.ndarray, " N"] | None
    content: Content
    shape: tuple[int, ...]
    always_white: bool = False

    def __len__(self) -> int:
        return self.rows.shape[0]

    def take(self, indices: Int[np.ndarray, " B"]) -> Example:
        indices = np.asarray(indices, np.int64)
        values = _as_floats(self.rows[indices], self.content, self.name, indices)
        batch: Example = {self.content: self._fitted(values) if self.content == "image" else values}
        if self.labels is not None:
            batch["label"] = self.labels[indices]
        return batch

    def _fitted(self, images: np.ndarray) -> np.ndarray:
        height, width, channels = self.shape
        images = pixels.with_channels(_channels_last(images, self.name), channels, self.always_white)
        if images.shape[1:] != self.shape:
            images = np.array([pixels.resized(image, (height, width)) for image in images], np.float32)
        return np.ascontiguousarray(images).reshape(-1, *self.shape)


def array_dataset(kind: str, found: dict[str, Split], class_names: tuple[str, ...], options: Options) -> Dataset:
    filled = {split: arrays for split, arrays in found.items() if arrays.rows.shape[:1] != (0,)}
    any_name = next(iter(found.values())).name
    if not filled:
        raise InputError(f"{any_name}: holds no examples.")
    found = splits.in_order(filled, any_name)
    for arrays in found.values():
        _check_shape(arrays)
    content = found["train"].content or _guess_content(found["train"])
    shape = _example_shape(list(found.values()), content, options)
    stored_labels = {split: (a.name, a.labels) for split, a in found.items() if a.labels is not None}
    labels, classes = encode_labels(stored_labels, class_names)

    digest = digests.Digest()
    digest.add(content, classes)
    sources: dict[str, Source] = {}
    for split, arrays in found.items():
        digest.add(split, arrays.rows.shape, arrays.rows.dtype.str)
        digest.add(labels[split].tobytes() if split in labels else None)
        for indices in _sample_blocks(arrays.rows):
            block = arrays.rows[indices]
            digest.add(block.tobytes())
            if block.dtype != np.uint8:  # refuse bad values now, not in the middle of training
                _as_floats(block, content, arrays.name, indices)
        sources[split] = ArraySource(arrays.name, arrays.rows, labels.get(split), content, shape, options.former)
    return Dataset(kind, sources, classes, shape, digest.text())


def _sample_blocks(rows: Rows) -> list[Int[np.ndarray, " B"]]:
    """Evenly spaced rows, all of them in a small array, in blocks that take little memory."""
    row_bytes = int(np.prod(rows.shape[1:])) * rows.dtype.itemsize
    indices = np.array(digests.spread(rows.shape[0], max(1, SAMPLED_BYTES // row_bytes)))
    return np.array_split(indices, min(len(indices), 1 + len(indices) * row_bytes // BLOCK_BYTES))


def _check_shape(split: Split) -> None:
    shape, dtype = split.rows.shape, split.rows.dtype
    if dtype.kind not in "buif":
        raise InputError(f"{split.name}: holds {dtype}, not real numbers.")
    if len(shape) not in (3, 4) or 0 in shape or (split.content == "tokens" and len(shape) != 3):
        raise InputError(
            f"{split.name}: has shape {shape}. Images are examples × height × width, with or without "
            "channels, and tokens are examples × N × D."
        )
    if split.labels is not None and split.labels.shape[:1] != shape[:1]:
        raise InputError(f"{split.name}: has {shape[0]} examples, but labels of shape {split.labels.shape}.")


def _guess_content(split: Split) -> Content:
    shape = split.rows.shape
    if len(shape) == 4:
        return "image"
    if split.rows.dtype.kind != "f":
        if shape[2] not in (3, 4):
            return "image"
        other = "one colour picture"
    elif shape[1] != shape[2]:
        return "tokens"
    else:
        unit, whole_bytes = True, True
        for indices in _sample_blocks(split.rows):
            block = split.rows[indices]
            unit &= pixels.in_unit_range(block)
            whole_bytes &= bool((block == block.round().clip(0, 255)).all())
        if unit or not whole_bytes:
            return "image" if unit else "tokens"
        other = "tokens"
    raise InputError(
        f"{split.name}: {split.rows.dtype} of shape {shape} could be grey images or {other}. Save it in an "
        '.npz file under the key "images" (a stack, of bytes or of floats in 0 to 1) or "tokens".'
    )


def _channels_last(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    _, first, middle, last = images.shape
    # Where both ends could be channels, the square pair of axes is the picture.
    if first in CHANNEL_COUNTS and (last not in CHANNEL_COUNTS or first != middle == last):
        return np.moveaxis(images, 1, -1)
    if last not in CHANNEL_COUNTS:
        raise InputError(f"{name}: images of shape {images.shape[1:]} need 1, 3 or 4 channels, first or last.")
    return images


def _example_shape(found: list[Split], content: Content, options: Options) -> tuple[int, ...]:
    if content == "tokens":
        if options.size or options.channels:
            raise InputError(f"{found[0].name}: holds tokens, so an image size or channels cannot be set.")
        if len(shapes := {split.rows.shape[1:] for split in found}) > 1:
            raise InputError(f"{found[0].name}: the splits' tokens differ in shape: {sorted(shapes)}.")
        return shapes.pop()
    shapes = {_channels_last(np.empty((0, *split.rows.shape[1:])), split.name).shape[1:] for split in found}
    return pixels.common_shape(shapes, options.size, options.channels)


def _as_floats(values: np.ndarray, content: Content, name: str, indices: Int[np.ndarray, " B"]) -> np.ndarray:
    if content == "image" and values.dtype == np.uint8:
        return values / np.float32(255)
    with np.errstate(over="ignore", invalid="ignore"):
        floats = values.astype(np.float32)
    if content == "tokens":
        sound, expected = np.isfinite(floats), "tokens must be finite"
    else:
        if values.dtype.kind in "ui":
            floats /= 65535 if (values.dtype.kind, values.dtype.itemsize) == ("u", 2) else 255
        sound = (floats >= -pixels.ROUNDING) & (floats <= 1 + pixels.ROUNDING)
        expected = "pixels must be integers in 0 to 255 or floats in 0 to 1"
    if not sound.all():
        place = np.unravel_index(sound.argmin(), sound.shape)
        raise InputError(f"{name}: example {indices[place[0]]} holds {values[place]}, but {expected}.")
    return floats.clip(0, 1) if content == "image" else floats
