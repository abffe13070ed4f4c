"""Folders and archives of image files: which files are examples, of which split and class."""

import dataclasses
import logging
import posixpath
from collections import defaultdict

import numpy as np
from jaxtyping import Int

from energy_models.data import decoding, digests, limits, splits
from energy_models.data.encoded import Record, Records, encoded_dataset
from energy_models.data.files import Files, normalised
from energy_models.data.pixels import Size
from energy_models.data.source import Dataset
from energy_models.data.text import readable
from energy_models.errors import InputError

# Annotations come by the million beside large data sets, too many to look into each.
NEVER_IMAGES = (".xml", ".json")

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Listing:
    """One split's files, and the class of each if they have one."""

    indices: list[int]
    class_names: list[str] | None


@dataclasses.dataclass(frozen=True)
class _FileRecords:
    files: Files
    indices: Int[np.ndarray, " N"]
    labels: Int[np.ndarray, " N"] | None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Record:
        file = int(self.indices[index])
        label = None if self.labels is None else int(self.labels[index])
        return Record(self.files.describe(file), self.files.read(file, limits.MAX_IMAGE_BYTES), label)

    def path(self, index: int) -> str:
        return self.files.paths[int(self.indices[index])]


def find_images(files: Files) -> list[int]:
    """The images by suffix or else by content, in an order that no file system or archiver affects."""
    latest = {path: index for index, path in enumerate(files.paths)}  # an archive's later copy wins
    images = [index for path, index in latest.items() if _is_image(files, index, path)]
    return sorted(images, key=lambda index: normalised(files.paths[index]))


def _is_image(files: Files, index: int, path: str) -> bool:
    if decoding.has_image_suffix(path):
        return True
    if path.lower().endswith(NEVER_IMAGES):
        return False
    return decoding.has_image_signature(files.head(index, decoding.SIGNATURE_BYTES))


def open_folders(files: Files, images: list[int], size: Size | None, channels: int | None) -> Dataset:
    """Reads the layout `[wrapping folders/][split/][class/]image`."""
    first, last = (normalised(files.paths[index]) for index in (images[0], images[-1]))
    wrapping = posixpath.commonpath([posixpath.dirname(first), posixpath.dirname(last)])
    depth = wrapping.count("/") + 1 if wrapping else 0
    grouped = _by_split(files, images, depth)
    if len(grouped) > 1:
        depth += 1
    folders = {split: _folders_at(files, indices, depth) for split, indices in grouped.items()}
    classes = {name for names in folders.values() if "" not in names and len(set(names)) > 1 for name in names}

    listings = {}
    for split, indices in grouped.items():
        names = folders[split]
        if "" in names and any(names):
            stray = files.describe(indices[names.index("")])
            logger.warning("%s is in no class folder, so the %s images are read without labels.", stray, split)
        listings[split] = Listing(indices, names if classes.issuperset(names) else None)
    return listed_dataset("image-folder", files, listings, size, channels)


def listed_dataset(
    kind: str, files: Files, listings: dict[str, Listing], size: Size | None, channels: int | None
) -> Dataset:
    classes = tuple(sorted({name for listing in listings.values() for name in listing.class_names or ()}))
    label_of = {name: label for label, name in enumerate(classes)}
    digest = digests.Digest()
    records: dict[str, Records] = {}
    for split, listing in splits.in_order(listings, files.name).items():
        indices, names = listing.indices, listing.class_names
        labels = None if names is None else np.array([label_of[name] for name in names], np.int32)
        records[split] = _FileRecords(files, np.array(indices, np.int32), labels)
        digest.add(split, None if labels is None else labels.tobytes())
        for index in indices:
            digest.add(normalised(files.base_name(index)))
        digest.add([files.size(indices[at]) for at in digests.spread(len(indices), digests.SAMPLED_SIZES)])
    return encoded_dataset(kind, records, classes, digest, size, channels)


def _folders_at(files: Files, images: list[int], depth: int) -> list[str]:
    """Each image's folder at `depth`, or "" where the image itself lies there."""
    known: dict[str, str] = {}  # one string object for each folder, not one for each image
    parts = (files.paths[index].split("/", depth + 1) for index in images)
    names = (normalised(part[depth]) if len(part) > depth + 1 else "" for part in parts)
    return [known.get(name) or known.setdefault(name, readable(name)) for name in names]


def _by_split(files: Files, images: list[int], depth: int) -> dict[str, list[int]]:
    folders = _folders_at(files, images, depth)
    split_of = {folder: splits.split_named(folder) for folder in set(folders)}
    if len(set(split_of.values()) - {None}) < 2:  # a lone "train" beside "bus" and "car" is a class
        return {"train": images}
    grouped = defaultdict(list)
    for index, folder in zip(images, folders, strict=True):
        split = split_of[folder]
        if split is None:
            raise InputError(
                f"{files.describe(index)}: is outside the train, validation and test folders beside it. "
                "Move it, or give one split's folder as the source."
            )
        grouped[split].append(index)
    return grouped
