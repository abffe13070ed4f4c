"""Bags of instances with one label a bag, for multiple-instance learning."""

import contextlib
import os
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, Shaped

from energy_models.data import bag_labels, bag_tables, blobs, limits, matlab, tables
from energy_models.data.digests import Digest
from energy_models.data.graphs import layouts
from energy_models.data.graphs.edges import Where
from energy_models.data.graphs.features import real
from energy_models.data.source import Dataset, Example
from energy_models.errors import InputError

MAX_FILE_BYTES = 128 * limits.MIB
MAX_PADDED_BYTES = 2 * limits.GIB
KNOWN_KINDS = "Bags are a MATLAB .mat file or a CSV or TSV table"


class Bags:
    """Bag `i` is `features[offsets[i] : offsets[i + 1]]`, and its label is 1 if it is positive.

    An example is `{"instances": float32 (largest, F), "valid": bool (largest,), "label": int32}`, padded with zeros.
    `columns` names the features, if they came from a table.
    """

    def __init__(
        self,
        features: Float[np.ndarray, "instances F"],
        offsets: Int[np.ndarray, " bags+1"],
        labels: Int[np.ndarray, " bags"],
        names: Sequence[str],
        columns: Sequence[str] = (),
    ) -> None:
        self.features = np.asarray(features, np.float32)
        self.offsets = np.asarray(offsets, np.int64)
        self.labels = np.asarray(labels, np.int32)
        self.names, self.columns = tuple(names), tuple(columns)
        self.largest = int(np.diff(self.offsets).max())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Example:
        return {key: value[0] for key, value in self.take(np.array([index])).items()}

    def take(self, indices: Int[np.ndarray, " B"]) -> Example:
        indices = np.asarray(indices, np.int64)
        rows = self.offsets[:-1][indices, None] + np.arange(self.largest)  # (B, largest)
        valid = rows < self.offsets[1:][indices, None]
        instances = np.zeros((*valid.shape, self.features.shape[1]), np.float32)
        instances[valid] = self.features[rows[valid]]
        return {"instances": instances, "valid": valid, "label": self.labels[indices]}


def open_bags(
    source: str | os.PathLike[str],
    *,
    bag_column: str | None = None,
    label_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    positive: str | None = None,
) -> Dataset:
    """Reads bags, in order of first appearance. A bag is positive if any of its instances is.

    Args:
        source: A `.mat` file in the PRTools layout, or a table with a header and a row for each instance.
        bag_column: The column that names each row's bag. By default, one with a usual name such as "bag".
        label_column: Likewise, such as "label".
        ignore_columns: Columns that are not features.
        positive: The label of the positive class, where the two labels do not tell.

    Raises:
        InputError: Naming the file and, in a table, the line and the value.
    """
    name = os.fspath(source)
    ignored = [ignore_columns] if isinstance(ignore_columns, str) else list(ignore_columns)
    try:
        return _open(name, bag_column, label_column, ignored, positive)
    except InputError as error:
        # Only now, and not if a bag column is named: a table of bags may lie beside a graph's.
        if not bag_column and (layout := _graph_layout(name)):
            raise InputError(layout.refusal(name, "bags")) from error
        raise


def _graph_layout(name: str) -> layouts.Layout | None:
    with contextlib.suppress(InputError):
        return layouts.at_path(name)
    return None


def _open(
    name: str, bag_column: str | None, label_column: str | None, ignored: list[str], positive: str | None
) -> Dataset:
    content = _read(name)
    if matlab.is_matlab(content[: matlab.HEADER_BYTES]):
        if bag_column or label_column or ignored:
            raise InputError(f"{name}: is a MATLAB file; bag_column, label_column and ignore_columns are for tables.")
        return _group(name, *matlab.read_prtools(content, name), positive, lambda row: f"{name}, instance {row + 1}")
    if content.startswith(b"\xd0\xcf\x11\xe0") or (
        content.startswith(b"PK") and re.search(rb"xl/workbook|opendocument", content)
    ):
        raise InputError(f"{name}: is a spreadsheet's workbook. Save the sheet as CSV.")
    if content and not tables.is_table(content[: tables.HEAD_BYTES]):
        raise InputError(f"{name}: holds no bags. {KNOWN_KINDS}; images are for open_images and the tasks on images.")
    table, values, bags, labels, titles = bag_tables.read_instances(content, name, bag_column, label_column, ignored)
    return _group(name, values, bags, labels, positive, table.line, titles)


def generated_bags() -> Dataset:
    """200 seeded bags of 3 to 12 instances with 16 features. Half hold one or two witnesses, which are shifted."""
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(200) % 2)
    offsets = np.concatenate([[0], rng.integers(3, 13, len(labels)).cumsum()])
    features = rng.normal(size=(offsets[-1], 16))
    shift = rng.choice([-1.25, 1.25], 16)
    for label, bag in zip(labels, np.split(features, offsets[1:-1]), strict=True):
        if label:
            bag[rng.choice(len(bag), rng.integers(1, 3), replace=False)] += shift
    return _dataset(Bags(features, offsets, labels, [str(bag + 1) for bag in range(200)]), ("negative", "positive"))


def _read(name: str) -> bytes:
    with limits.reading(name, "file"):
        if name.startswith("tfds:") or (path := blobs.located(name)).is_dir():
            raise InputError(f"{name}: is a folder or TFDS data, as open_images reads for images. {KNOWN_KINDS}.")
        limits.check_size(name, path.stat().length, MAX_FILE_BYTES)  # before a store's file is copied
    return blobs.unpacked(blobs.open_blob(path), MAX_FILE_BYTES)


def _group(
    name: str,
    values: Shaped[np.ndarray, "I F"],
    bags: Sequence[str],
    labels: Sequence[str],
    positive: str | None,
    where: Where,
    titles: Sequence[str] = (),
) -> Dataset:
    features = real(values, where).values
    names, owner = bag_labels.owners(bags, where)
    classes, is_positive = bag_labels.classes(name, labels, positive, where)
    positives, sizes = np.bincount(owner, is_positive) > 0, np.bincount(owner)
    if positives.all():
        raise InputError(
            f"{name}: every bag has an instance labelled {classes[1]!r}, so there is only one class of bags."
        )
    if 4 * len(sizes) * int(sizes.max()) * features.shape[1] > MAX_PADDED_BYTES:
        raise InputError(
            f"{name}: {len(sizes):,} bags, padded to the {sizes.max():,} instances of bag "
            f"{names[sizes.argmax()]!r}, are past the limit of {MAX_PADDED_BYTES // limits.MIB:,} MiB."
        )
    offsets = np.concatenate([[0], sizes.cumsum()])
    features = features[np.argsort(owner, kind="stable")]
    return _dataset(Bags(features, offsets, positives, names, titles), classes)


def _dataset(bags: Bags, classes: tuple[str, str]) -> Dataset:
    shape, digest = (bags.largest, bags.features.shape[1]), Digest()
    digest.add("bags", shape, bags.features.astype("<f4").tobytes(), bags.offsets.tolist(), bags.labels.tolist())
    return Dataset("bags", {"train": bags}, classes, shape, digest.text())
