"""CIFAR's binary format: records of one or two label bytes and then 32 × 32 red, green and blue planes."""

import dataclasses
import re
from collections import defaultdict

import numpy as np
from jaxtyping import Int

from energy_models.data.arrays import Split, array_dataset
from energy_models.data.blobs import Blob
from energy_models.data.files import Files
from energy_models.data.pixels import Size
from energy_models.data.source import Dataset
from energy_models.data.stored import StoredRows
from energy_models.errors import InputError

PLANES = (3, 32, 32)
RECORDS_PER_READ = 512


@dataclasses.dataclass(frozen=True)
class Variant:
    kind: str
    label_counts: tuple[int, ...]  # one for each label byte; the last is the label that is used
    file_name: str
    names_file: str

    @property
    def record_bytes(self) -> int:
        return len(self.label_counts) + 3 * 32 * 32


VARIANTS = (
    Variant("cifar-10", (10,), r"(data_batch_\d+|test_batch)\.bin", "batches.meta.txt"),
    Variant("cifar-100", (20, 100), r"(train|test)\.bin", "fine_label_names.txt"),
)


def open_cifar_folder(files: Files, size: Size | None, channels: int | None) -> Dataset | None:
    """None if no file has one of CIFAR's names."""
    for variant in VARIANTS:
        batch = re.compile(f"(?:.*/)?{variant.file_name}", re.IGNORECASE)
        batches = {path: index for index, path in enumerate(files.paths) if batch.fullmatch(path)}
        if not batches:
            continue
        if len({path.rpartition("/")[0] for path in batches}) > 1:
            raise InputError(f"{files.name}: has CIFAR files in several folders. Give one of them.")
        blobs = defaultdict(list)
        for _, index in sorted(batches.items()):
            is_test = files.base_name(index).lower().startswith("test")
            blobs["test" if is_test else "train"].append(files.blob(index))
        found = {split: _split(parts, variant) for split, parts in blobs.items()}
        return array_dataset(variant.kind, found, _class_names(files, variant), size, channels)
    return None


def open_cifar_file(blob: Blob, size: Size | None, channels: int | None) -> Dataset | None:
    """The format has no signature, so this is None unless the length and all labels fit it."""
    for variant in VARIANTS:
        try:
            found = {"train": _split([blob], variant)}
        except InputError:
            if re.fullmatch(variant.file_name, blob.name.rpartition("/")[2]):
                raise
            continue
        return array_dataset(variant.kind, found, _numbered(variant), size, channels)
    return None


def _split(blobs: list[Blob], variant: Variant) -> Split:
    labels = np.concatenate([_labels(blob, variant) for blob in blobs])
    rows = StoredRows(blobs, PLANES, np.dtype(np.uint8), prefix=len(variant.label_counts))
    return Split(blobs[0].name, rows, labels, "image")


def _labels(blob: Blob, variant: Variant) -> Int[np.ndarray, " N"]:
    record, counts = variant.record_bytes, variant.label_counts
    if blob.size == 0 or blob.size % record:
        raise InputError(
            f"{blob.name}: cut short, or not {variant.kind.upper()}: "
            f"{blob.size:,} bytes is not a whole number of {record:,}-byte records."
        )
    parts = []
    for offset in range(0, blob.size, RECORDS_PER_READ * record):
        records = np.frombuffer(blob.read(offset, RECORDS_PER_READ * record), np.uint8).reshape(-1, record)
        wrong = (records[:, : len(counts)] >= counts).any(axis=1)
        if wrong.any():
            number = offset // record + wrong.argmax()
            raise InputError(f"{blob.name}: record {number} has a label that {variant.kind.upper()} lacks.")
        parts.append(records[:, len(counts) - 1].copy())
    return np.concatenate(parts)


def _class_names(files: Files, variant: Variant) -> tuple[str, ...]:
    for index in range(len(files.paths)):
        if files.base_name(index) == variant.names_file:
            names, expected = files.lines(index), variant.label_counts[-1]
            if len(names) != expected:
                raise InputError(f"{files.describe(index)}: has {len(names)} lines, not {expected} class names.")
            return tuple(names)
    return _numbered(variant)


def _numbered(variant: Variant) -> tuple[str, ...]:
    return tuple(map(str, range(variant.label_counts[-1])))
