"""Sources whose examples are image files, decoded one at a time."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from energy_models.data import decoding, digests, pixels
from energy_models.data.pixels import Size
from energy_models.data.source import Dataset, Example, Source

# Decoding this much at opening names a broken file in a small data set before any training starts.
TRIAL_PIXELS = 30_000_000


@dataclasses.dataclass(frozen=True)
class Record:
    name: str
    content: bytes
    label: int | None


class Records(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Record: ...


class EncodedImages:
    def __init__(self, records: Records, size: Size, channels: int) -> None:
        self.records = records
        self.size = size
        self.channels = channels

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        record = self.records[range(len(self))[index]]
        example = {"image": decoding.decode(record.content, record.name, self.size, self.channels)}
        if record.label is not None:
            example["label"] = np.asarray(record.label, np.int32)
        return example


def encoded_dataset(
    kind: str,
    splits: dict[str, Records],
    classes: tuple[str, ...],
    digest: digests.Digest,
    size: Size | None,
    channels: int | None,
) -> Dataset:
    """Reads a sample of each split, to finish `digest` and to choose the size and channels not given."""
    digest.add(classes)
    sample = (
        records[index] for records in splits.values() for index in digests.spread(len(records), digests.SAMPLED_FILES)
    )
    headers = _survey(sample, digest.add)
    sizes = {header.size for header in headers}
    size = size or (sizes.pop() if len(sizes) == 1 else pixels.DEFAULT_SIZE)
    channels = channels or (1 if all(header.is_grey for header in headers) else 3)
    sources: dict[str, Source] = {split: EncodedImages(records, size, channels) for split, records in splits.items()}
    return Dataset(kind, sources, classes, (*size, channels), digest.text())


def _survey(sample: Iterable[Record], fingerprint: Callable[..., None]) -> set[decoding.Header]:
    headers = set()
    pixels_seen = 0
    for record in sample:
        fingerprint(record.content, record.label)
        header = decoding.read_header(record.content, record.name)
        headers.add(header)
        pixels_seen += header.size[0] * header.size[1]
        if pixels_seen <= TRIAL_PIXELS:
            decoding.decode(record.content, record.name, (1, 1), 1)
    return headers
