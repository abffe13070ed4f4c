"""IDX files, the format of MNIST and its relatives, plain or gzipped."""

import math
import re
import struct

import numpy as np

from energy_models.data import limits
from energy_models.data.arrays import Split, array_dataset
from energy_models.data.blobs import Blob, decompressed
from energy_models.data.files import Files
from energy_models.data.pixels import Size
from energy_models.data.source import Dataset
from energy_models.data.splits import split_named
from energy_models.data.stored import Rows, stored_array
from energy_models.errors import InputError

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
FILE_NAME = re.compile(r"(?:^|[-_.])(?:idx\d?|ubyte)(?:\.gz)?$", re.IGNORECASE)


def is_idx(head: bytes) -> bool:
    return len(head) >= 8 and head[:2] == b"\0\0" and head[2] in DTYPES and 1 <= head[3] <= 4


def is_whole_idx(blob: Blob) -> bool:
    head = blob.read(0, 20)
    if not is_idx(head) or len(head) < 4 + 4 * head[3]:
        return False
    offset, shape, dtype = _layout(head)
    return blob.size == offset + math.prod(shape) * dtype.itemsize


def _layout(head: bytes) -> tuple[int, tuple[int, ...], np.dtype]:
    """Where the values start, their shape and their type."""
    shape = struct.unpack_from(f">{head[3]}I", head, 4)
    return 4 + 4 * len(shape), shape, np.dtype(DTYPES[head[2]])


def read_idx(blob: Blob) -> Rows:
    head = blob.read(0, 20)
    if not is_idx(head):
        raise InputError(f"{blob.name}: is not an IDX file, or its header is damaged.")
    with limits.reading(blob.name, "IDX file"):
        return stored_array(blob, *_layout(head))


def open_idx_file(blob: Blob, size: Size | None, channels: int | None) -> Dataset:
    rows = read_idx(blob)
    if len(rows.shape) == 1:
        raise InputError(f"{blob.name}: holds only labels. Give the folder that has the images too.")
    return array_dataset("idx", {"train": Split(blob.name, rows, None, "image")}, (), size, channels)


def open_idx_folder(files: Files, size: Size | None, channels: int | None) -> Dataset | None:
    """Files such as `train-images-idx3-ubyte.gz` and `t10k-labels-idx1-ubyte`. None if there are none."""
    names = {path: index for index, path in enumerate(files.paths) if FILE_NAME.search(path)}
    images: dict[str, tuple[str, Rows]] = {}
    labels: dict[str, tuple[str, Rows]] = {}
    for path, index in sorted(names.items()):
        if path.endswith(".gz") and path.removesuffix(".gz") in names:  # torchvision keeps both
            continue
        blob = decompressed(files.blob(index))
        if not is_idx(blob.read(0, 20)) and "ubyte" not in path.lower():  # other programs write .idx too
            continue
        rows = read_idx(blob)
        split = next(filter(None, map(split_named, re.split(r"[-_. /]", path)[::-1])), "train")
        group = labels if len(rows.shape) == 1 else images
        if split in group:
            raise InputError(f"{blob.name}: is a second file for the {split} split, after {group[split][0]}.")
        group[split] = blob.name, rows
    if orphans := labels.keys() - images.keys():
        split = min(orphans)
        raise InputError(f"{labels[split][0]}: holds labels, but the {split} images are missing.")
    if not images:
        return None
    found = {
        split: Split(name, rows, np.asarray(labels[split][1]) if split in labels else None, "image")
        for split, (name, rows) in images.items()
    }
    return array_dataset("idx", found, (), size, channels)
