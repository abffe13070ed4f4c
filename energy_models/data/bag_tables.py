"""A table of instances: which column names the bag, which is the label, and which are features."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from energy_models.data import columns, tables
from energy_models.data.columns import BAG_NAMES, LABEL_NAMES
from energy_models.data.tables import Table
from energy_models.errors import InputError


class Instances(NamedTuple):
    table: Table
    values: Float[np.ndarray, "I F"]
    bags: Sequence[str]
    labels: Sequence[str]
    titles: Sequence[str]


def read_instances(
    content: bytes, name: str, bag_column: str | None, label_column: str | None, ignored: Sequence[str]
) -> Instances:
    usual = [title for group in (*BAG_NAMES, *LABEL_NAMES) for title in group]
    table = tables.read_table(content, name, [*usual, *filter(None, [bag_column, label_column])])
    bag, label, features = _roles(table, bag_column, label_column, ignored)
    values = table.numbers(features, "If the column is not a feature, name it in ignore_columns.")
    _warn_of_leaks(table, features, values)
    titles = [table.header[column] for column in features]
    return Instances(table, values, table.columns[bag], table.columns[label], titles)


def _roles(
    table: Table, bag_column: str | None, label_column: str | None, ignore_columns: Sequence[str]
) -> tuple[int, int, list[int]]:
    """The bag column, the label column and the columns of features."""
    shown = columns.shown(table)
    ignored = {column for name in ignore_columns for column in columns.named(table, name, "ignore_columns")}

    def choose(name: str | None, usual: Sequence[Sequence[str]], setting: str) -> int:
        found = columns.named(table, name, setting) if name else columns.usual(table, usual, ignored)
        if (column := columns.only(table, found, setting, "ignore_columns")) is None:
            raise InputError(
                f"{table.name}: has no column {usual[0][0]!r}; name it with {setting}. The header is {shown}."
            )
        return column

    bag, label = choose(bag_column, BAG_NAMES, "bag_column"), choose(label_column, LABEL_NAMES, "label_column")
    if bag == label:
        raise InputError(f"{table.name}: bag_column and label_column are both {table.header[bag]!r}.")
    features = [
        column
        for column in range(table.first_named, len(table.header))
        if column not in {bag, label, *ignored} and not columns.is_identifier(table.header[column])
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
        if column in suspects or columns.counts_rows(series):
            warnings.warn(
                f"{table.name}: column {table.header[column]!r} is read as a feature, but looks like an identifier "
                "or a label. If it is one, name it in ignore_columns.",
                stacklevel=5,
            )
