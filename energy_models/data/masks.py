"""Foreground masks for some of a data set's images, matched to them by file name."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Bool

from energy_models.data import decoding, limits, mask_pixels
from energy_models.data.archives import open_archive
from energy_models.data.blobs import decompressed, open_blob
from energy_models.data.files import Files, Folder, normalised
from energy_models.data.folders import find_images
from energy_models.data.source import Dataset, take
from energy_models.errors import InputError

Masks = dict[str, dict[int, Bool[np.ndarray, "H W"]]]
"""By split, and by an image's index there."""
_TAG = re.compile(r"[_. -](mask|seg|segmentation|trimap|alpha|gt)$")
_NAMED = 5

logger = logging.getLogger(__name__)


def image_name(data: Dataset, split: str, index: int) -> str:
    """An image's path in its source. One from an array has none, and is called train-12.png or the like."""
    records = _records(data, split)
    return f"{split}-{index}.png" if records is None else records.path(index)


def has_files(data: Dataset) -> bool:
    return _records(data, "train") is not None


def open_masks(source: str | os.PathLike[str], data: Dataset, foreground: Sequence[int] = ()) -> Masks:
    """The masks in a folder or archive, cut and scaled as their images were. docs/doctor.md has the rules."""
    files, masks = _files(source), Masks((split, {}) for split in data.splits)
    found = find_images(files)
    found = [index for index in found if "annotations/trimaps/" in files.paths[index]] or found  # the Oxford pets
    if not found:
        raise InputError(f"{files.name}: holds no masks, which are image files.")
    first = take(data.splits["train"], np.arange(1))
    if "image" not in first:
        raise InputError(f"{files.name}: masks are for images, and this data holds tokens.")
    size = first["image"].shape[1:3]
    limits.check_count(files.name, len(found), limits.MAX_FEATURE_BYTES // (size[0] * size[1]), "masks")
    images = defaultdict(list)
    for split, examples in data.splits.items():
        for index in range(len(examples)):
            *folders, stem = _parts(image_name(data, split, index))
            images[stem].append((folders, split, index))
    telling = {name.casefold() for name in (*data.classes, *data.splits)} & {
        folder for namesakes in images.values() for folders, *_ in namesakes for folder in folders
    }

    taken: dict[tuple[str, int], str] = {}
    problems = defaultdict(list)
    for file in found:
        name, image = files.describe(file), _match(files, file, images, telling, data)
        if image is None:
            problems["belong to no image, and are left out"].append(files.paths[file])
            continue
        if taken.setdefault(image, name) != name:
            raise InputError(f"{name}: and {taken[image]} are both masks of {image_name(data, *image)}. Remove one.")
        drawn = mask_pixels.decode(files.read(file, limits.MAX_IMAGE_BYTES), name, foreground)
        frame = _size(data, *image)
        height, width = frame or size
        if abs(np.log(drawn.shape[0] * width / (drawn.shape[1] * height))) > 0.05:
            how = "stretched" if frame else "cropped"
            problems[f"have other proportions than their images, and are {how} to fit"].append(files.paths[file])
        if np.concatenate([drawn[0], drawn[-1], drawn[:, 0], drawn[:, -1]]).mean() > 0.95:
            problems["are foreground all around their border, and may be inverted"].append(files.paths[file])
        mask = mask_pixels.fitted(drawn, frame or drawn.shape, size)
        if mask.any():
            masks[image[0]][image[1]] = mask
        else:
            problems["have no foreground in what the model sees, and are left out"].append(files.paths[file])
    for problem, names in problems.items():
        more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
        logger.warning("%s: these masks %s: %s%s.", files.name, problem, ", ".join(names[:_NAMED]), more)
    if not any(masks.values()):
        raise InputError(
            f"{files.name}: has no usable mask. One is named as its image, say {image_name(data, 'train', 0)}."
        )
    return masks


def _files(source: str | os.PathLike[str]) -> Files:
    name = os.fspath(source)
    with limits.reading(name, "path"):
        path = epath.Path(name).expanduser()
        if name and path.is_dir():
            return Folder(path)
        archive = open_archive(decompressed(open_blob(path))) if name and path.is_file() else None
    if archive is None:
        raise InputError(f"{name or repr(name)}: is no folder or archive of masks.")
    return archive


def _parts(path: str) -> list[str]:
    *folders, name = normalised(path).casefold().split("/")
    while decoding.has_image_suffix(name):  # editors export cat.jpg as cat.jpg.png
        name = name.rpartition(".")[0]
    return [*folders, name]


def _match(
    files: Files, file: int, images: dict[str, list[Any]], telling: set[str], data: Dataset
) -> tuple[str, int] | None:
    """The image of the same name. Among several, the one that shares the most folders' names with the mask.

    A mask in a folder named as a class or split, `telling`, belongs only to an image there.
    """
    *folders, stem = _parts(files.paths[file])
    namesakes = images.get(stem) or images.get(_parts(_TAG.sub("", stem))[-1], [])
    namesakes = [image for image in namesakes if telling.intersection(folders) <= set(image[0])]
    shared = [len(set(folders) & set(own)) for own, *_ in namesakes]
    best = [(split, index) for (_, split, index), count in zip(namesakes, shared, strict=True) if count == max(shared)]
    if len(best) > 1:
        one, two = (image_name(data, *image) for image in best[:2])
        raise InputError(
            f"{files.describe(file)}: fits both {one} and {two}. Put masks in folders named as the images'."
        )
    return best[0] if best else None


def _records(data: Dataset, split: str) -> Any:
    source: Any = data.splits[split]
    records = getattr(getattr(source, "original", source), "records", None)
    return records if hasattr(records, "path") else None


def _size(data: Dataset, split: str, index: int) -> tuple[int, int] | None:
    records = _records(data, split)
    return None if records is None else decoding.read_header(records[index].content, records[index].name).size
