"""The TU format: NAME_A.txt lists the edges, NAME_graph_indicator.txt each node's graph, and so on."""

import re

import numpy as np
from jaxtyping import Int

from energy_models.data import limits
from energy_models.data.files import Files
from energy_models.data.graphs import features
from energy_models.data.graphs.classes import graph_classes
from energy_models.data.graphs.datasets import Listed, Request, graphs_dataset, split_graphs
from energy_models.data.graphs.edges import checked_ends
from energy_models.data.graphs.features import Features
from energy_models.data.graphs.rows import Rows, read_text
from energy_models.data.source import Dataset
from energy_models.errors import InputError

FILE_NAME = re.compile(
    r"(|.*[_/])(A|graph_indicator|graph_labels|(?:node|edge)_(?:labels|attributes))\.txt(?:\.gz|\.xz|\.bz2)?", re.I
)
REQUIRED = ("A", "graph_indicator", "graph_labels")


def find_sets(files: Files) -> dict[str, dict[str, int]]:
    """For each data set's prefix, the file of each part. One such name alone may be chance."""
    sets: dict[str, dict[str, int]] = {}
    for index, path in enumerate(files.paths):
        if ".txt" in path.lower() and (match := FILE_NAME.fullmatch(path)):
            sets.setdefault(match[1], {})[match[2].lower()] = index
    return {
        prefix: parts
        for prefix, parts in sets.items()
        if "graph_indicator" in parts or ("a" in parts and len(parts) > 1)
    }


def read_tu(files: Files, sets: dict[str, dict[str, int]], request: Request) -> Dataset:
    if len(sets) > 1:
        names = ", ".join(sorted(prefix.rstrip("_/") for prefix in sets)[:8])
        raise InputError(f"{files.name}: holds several TU data sets ({names}). Give the folder or _A.txt file of one.")
    request.check_kind(files.name, "graphs")
    request.check_no_columns(files.name)
    ((prefix, indices),) = sets.items()
    for part in REQUIRED:
        if part.lower() not in indices:
            raise InputError(f"{files.name}: has no {prefix}{part}.txt, which classifying TU graphs needs.")
    parts = {part: Rows(files.describe(index), read_text(files, index)) for part, index in indices.items()}

    label_rows, edge_rows = parts["graph_labels"], parts["a"]
    labels, *others = label_rows.labels()
    if others:
        raise InputError(f"{label_rows.where(0)}: has {len(others) + 1} labels, and a graph must have one.")
    owners = _owners(parts["graph_indicator"], label_rows, len(labels.codes))
    ends = checked_ends(edge_rows.numbers(2), len(owners), edge_rows.where, first=1)
    limits.check_count(edge_rows.name, len(ends), limits.MAX_LISTED_EDGES, "edges")
    if not len(ends):
        raise InputError(f"{edge_rows.name}: lists no edges.")
    nodes = _features(parts, "node", len(owners), parts["graph_indicator"].name)
    edges = _features(parts, "edge", len(ends), edge_rows.name)
    numbers, classes = graph_classes(labels, label_rows.name, label_rows.where)
    return graphs_dataset(split_graphs(Listed(nodes, ends, edges, edge_rows.where), owners, numbers), classes)


def _owners(indicator: Rows, label_rows: Rows, labelled: int) -> Int[np.ndarray, " n"]:
    """Each node's graph, from 0."""
    ids = indicator.numbers(1)[:, 0]
    if not len(ids):
        raise InputError(f"{indicator.name}: lists no nodes.")
    limits.check_count(indicator.name, len(ids), limits.MAX_NODES, "nodes")
    if (wrong := ~np.isfinite(ids) | (ids != ids.round()) | (ids < 0)).any():
        raise InputError(f"{indicator.where(int(wrong.argmax()))}: {ids[wrong][0]:g} is not the number of a graph.")
    present, owners = np.unique(ids, return_inverse=True)
    first = min(int(present[0]), 1)
    if (skips := present != first + np.arange(len(present))).any():
        gap = int(skips.argmax())
        raise InputError(
            f"{indicator.where(int((owners == gap).argmax()))}: names graph {present[gap]:.0f}, "
            f"but graph {first + gap} has no nodes."
        )
    label_rows.check_length(labelled, len(present), f"{indicator.name} lists {len(present):,} graphs")
    return owners


def _features(parts: dict[str, Rows], what: str, count: int, lister: str) -> Features:
    found, reason = [], f"{lister} lists {count:,} {what}s"
    if rows := parts.get(f"{what}_labels"):
        for at, column in enumerate(rows.labels()):
            rows.check_length(len(column.codes), count, reason)
            found.append(features.one_hot(column, f"label {at + 1}" if at else "label", rows.name))
    if rows := parts.get(f"{what}_attributes"):
        values = rows.numbers()
        rows.check_length(len(values), count, reason)
        found.append(features.real(values, rows.where))
    return features.joined(found, count, lister)
