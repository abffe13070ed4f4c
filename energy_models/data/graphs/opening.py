"""Opens a set of graphs or a network, in whatever layout it is stored."""

import os
from collections.abc import Sequence

from energy_models.data.graphs import layouts
from energy_models.data.graphs.datasets import Request
from energy_models.data.source import Dataset
from energy_models.errors import InputError

KNOWN_KINDS = (
    "Graphs are a folder or archive in the TU format or with a node table and an edge table, "
    "an .npz file with edges or edge_index, or a MATLAB file with homo or net_* matrices"
)


def open_graphs(
    source: str | os.PathLike[str], *, label_column: str | None = None, ignore_columns: Sequence[str] = ()
) -> Dataset:
    """Reads graphs with a class each. The one split, "train", is a `Graphs`.

    Args:
        source: A folder or archive in the TU format or of CSV tables, one of its files, or an .npz file.
        label_column: In tables, the column with each graph's label. By default, one with a usual name.
        ignore_columns: In tables, columns that are not features.

    Raises:
        InputError: Naming the file and, in text, the line.
    """
    return _open(source, Request("graphs", label_column, _several(ignore_columns)))


def open_network(
    source: str | os.PathLike[str],
    *,
    positive: str | None = None,
    label_column: str | None = None,
    ignore_columns: Sequence[str] = (),
) -> Dataset:
    """Reads one graph whose nodes are normal, anomalous or unlabelled. The one split, "train", is a `Network`.

    Args:
        source: A .mat or .npz file, a folder or archive of CSV tables, or one of those tables.
        positive: The label of an anomaly, where the labels do not tell. All others are then normal.
        label_column: In tables, the column with each node's label. By default, one with a usual name.
        ignore_columns: In tables, columns that are not features.

    Raises:
        InputError: Naming the file and, in text, the line.
    """
    return _open(source, Request("network", label_column, _several(ignore_columns), positive))


def _several(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _open(source: str | os.PathLike[str], request: Request) -> Dataset:
    name = os.fspath(source)
    if layout := layouts.at_path(name):
        return layout.read(request)
    raise InputError(f"{name}: holds no graphs. {KNOWN_KINDS}. `energy-models inspect` says what a source holds.")
