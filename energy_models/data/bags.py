"""Bags of instances with one label a bag, for multiple-instance learning."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath
from jaxtyping import Bool, Float, Int, Shaped

from energy_models.data import blobs, columns, limits, matlab, tables
from energy_models.data.columns import BAG_NAMES, LABEL_NAMES
from energy_models.data.digests import Digest
from energy_models.data.graphs import layouts
from energy_models.data.source import Dataset, Example
from energy_models.data.tables import Table
from energy_models.data.text import read_bytes
from energy_models.errors import InputError

MAX_FILE_BYTES = 128 * limits.MIB
MAX_PADDED_BYTES = 2 * limits.GIB
KNOWN_KINDS = "Bags are a MATLAB .mat file or a CSV or TSV table"

Where = Callable[[int], str]  # an instance's place in its file, for messages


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
    expected = [
        *BAG_NAMES[0],
        *BAG_NAMES[1],
        *LABEL_NAMES[0],
        *LABEL_NAMES[1],
        *filter(None, [bag_column, label_column]),
    ]
    table = tables.read_table(content, name, expected)
    bag, label, features = _roles(table, bag_column, label_column, ignored)
    values = table.numbers(features, "If the column is not a feature, name it in ignore_columns.")
    _warn_of_leaks(table, features, values)
    bags, labels = table.columns[bag], table.columns[label]
    titles = [table.header[column] for column in features]
    return _group(name, values, bags, labels, positive, lambda row: f"{name}, line {table.lines[row]}", titles)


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
    if name.startswith(("http://", "https://")):
        raise InputError(f"{name}: web addresses are not read. Download the file and give its path.")
    with limits.reading(name, "file"):
        path = epath.Path(name).expanduser()
        if name.startswith("tfds:") or path.is_dir():
            raise InputError(f"{name}: is a folder or TFDS data, as open_images reads for images. {KNOWN_KINDS}.")
        content = read_bytes(name, MAX_FILE_BYTES)
    if not content.startswith(tuple(blobs.DECOMPRESSORS)):
        return content
    blob = blobs.decompressed(blobs.open_blob(path))
    limits.check_size(name, blob.size, MAX_FILE_BYTES)
    return blob.read(0, blob.size)


def _roles(
    table: Table, bag_column: str | None, label_column: str | None, ignore_columns: Sequence[str]
) -> tuple[int, int, list[int]]:
    """The bag column, the label column and the columns of features."""
    shown = columns.shown(table)
    ignored = {column for name in ignore_columns for column in columns.named(table, name, "ignore_columns")}

    def choose(name: str | None, usual: Sequence[Sequence[str]], setting: str) -> int:
        found = columns.named(table, name, setting) if name else columns.usual(table, usual, ignored)
        if not found:
            raise InputError(
                f"{table.name}: has no column {usual[0][0]!r}; name it with {setting}. The header is {shown}."
            )
        if len(found) > 1:
            options = " and ".join(repr(table.header[column]) for column in found[:4])
            raise InputError(f"{table.name}: {options} could each be the {setting}. Put all but one in ignore_columns.")
        return found[0]

    bag, label = choose(bag_column, BAG_NAMES, "bag_column"), choose(label_column, LABEL_NAMES, "label_column")
    if bag == label:
        raise InputError(f"{table.name}: bag_column and label_column are both {table.header[bag]!r}.")
    first_named = next(column for column, title in enumerate(table.header) if title)  # before it is an index
    features = [
        column
        for column, title in enumerate(table.header)
        if column >= first_named and column not in {bag, label, *ignored} and not columns.is_identifier(title)
    ]
    for column in features:
        if not table.header[column]:
            raise InputError(f"{table.where(0, column)}: the column has no name in the header. Name it or remove it.")
    if not features:
        raise InputError(f"{table.name}: has no columns of features. The header is {shown}.")
    return bag, label, features


def _warn_of_leaks(table: Table, features: Sequence[int], values: Float[np.ndarray, "I F"]) -> None:
    """A second label gives the answer away, and so does a row's number in a file that is sorted by class."""
    suspects = set(table.find([*BAG_NAMES[0], *LABEL_NAMES[0]]))
    for column, series in zip(features, values.T, strict=True):
        if column in suspects or (len(series) >= 10 and np.array_equal(series, series[0] + np.arange(len(series)))):
            warnings.warn(
                f"{table.name}: column {table.header[column]!r} is read as a feature, but looks like an identifier "
                "or a label. If it is one, name it in ignore_columns.",
                stacklevel=4,
            )


def _group(
    name: str,
    values: Shaped[np.ndarray, "I F"],
    bags: Sequence[str],
    labels: Sequence[str],
    positive: str | None,
    where: Where,
    titles: Sequence[str] = (),
) -> Dataset:
    with np.errstate(over="ignore", invalid="ignore"):
        features = values.astype(np.float32) + np.float32(0)  # −0 becomes 0, for the digest
    if not np.isfinite(features).all():
        row, column = divmod(int(np.isfinite(features).argmin()), features.shape[1])
        raise InputError(
            f"{where(row)}: feature {column + 1} is {values[row, column]}, which is not finite in float32."
        )
    spellings = _spellings(bags, "bag", where)
    seen: dict[str, str] = {}
    for bag, plain in spellings.items():
        if seen.setdefault(plain, bag) != bag:
            raise InputError(
                f"{where(bags.index(bag))}: are {bag!r} and {seen[plain]!r} one bag? Spell them alike, or apart."
            )
    numbers = {bag: number for number, bag in enumerate(spellings)}
    owner = np.array([numbers[bag] for bag in bags])
    classes, is_positive = _classes(name, labels, positive, where)
    bag_labels, sizes = np.bincount(owner, is_positive) > 0, np.bincount(owner)
    if bag_labels.all():
        raise InputError(
            f"{name}: every bag has an instance labelled {classes[1]!r}, so there is only one class of bags."
        )
    if 4 * len(sizes) * int(sizes.max()) * features.shape[1] > MAX_PADDED_BYTES:
        raise InputError(
            f"{name}: {len(sizes):,} bags, padded to the {sizes.max():,} instances of bag "
            f"{list(numbers)[sizes.argmax()]!r}, are past the limit of {MAX_PADDED_BYTES // limits.MIB:,} MiB."
        )
    offsets = np.concatenate([[0], sizes.cumsum()])
    features = features[np.argsort(owner, kind="stable")]
    return _dataset(Bags(features, offsets, bag_labels, list(numbers), titles), classes)


def _spellings(texts: Sequence[str], what: str, where: Where) -> dict[str, str]:
    """Each distinct text, in order of first appearance, with its plain spelling."""
    spellings = {text: columns.plain(text) for text in dict.fromkeys(texts)}
    for text, plain in spellings.items():
        if plain in tables.MISSING:
            raise InputError(f"{where(texts.index(text))}: the {what} is missing: {text!r}. Every instance needs one.")
    return spellings


def _classes(
    name: str, labels: Sequence[str], positive: str | None, where: Where
) -> tuple[tuple[str, str], Bool[np.ndarray, " I"]]:
    """The names of the negative and the positive class, and which instances are positive."""
    spellings = _spellings(labels, "label", where)
    names: dict[str, str] = {}
    for text, plain in spellings.items():
        names.setdefault(plain, plain if plain.lstrip("-").isdigit() else text)
        if len(names) > 2:
            raise InputError(
                f"{where(labels.index(text))}: {text!r} is a third label, after {list(names.values())[:2]}. "
                "Bags have two classes; check label_column."
            )
    if len(names) < 2:
        raise InputError(f"{name}: every label is {labels[0]!r}. Bags have two classes; check label_column.")
    for low, high in (tuple(names), tuple(names)[::-1]):
        if columns.is_usual_pair(low, high) if positive is None else high == columns.plain(str(positive)):
            return (names[low], names[high]), np.array([spellings[label] == high for label in labels])
    options = " and ".join(map(repr, names.values()))
    given = "" if positive is None else f", not {positive!r}"
    raise InputError(f"{name}: the labels are {options}. Set positive to the one that marks a positive bag{given}.")


def _dataset(bags: Bags, classes: tuple[str, str]) -> Dataset:
    shape, digest = (bags.largest, bags.features.shape[1]), Digest()
    digest.add("bags", shape, bags.features.astype("<f4").tobytes(), bags.offsets.tolist(), bags.labels.tolist())
    return Dataset("bags", {"train": bags}, classes, shape, digest.text())
