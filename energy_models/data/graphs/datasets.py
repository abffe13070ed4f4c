"""The last step of every reader: from checked arrays to a `Dataset`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from energy_models.data.digests import Digest
from energy_models.data.graphs.edges import Where, tidy
from energy_models.data.graphs.features import Features, or_constant
from energy_models.data.graphs.structures import Graph, Graphs, Network
from energy_models.data.source import Dataset
from energy_models.errors import InputError

DESCRIPTIONS = {
    "graphs": "a set of graphs with a label each (for open_graphs and et-graphs)",
    "network": "one network with a label for each node (for open_network and et-anomaly)",
}


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller asked for. Without a `kind`, either will do."""

    kind: str | None = None
    label_column: str | None = None
    ignore_columns: tuple[str, ...] = ()
    positive: str | None = None

    def check_kind(self, name: str, found: str, reason: str = "") -> None:
        if self.kind and self.kind != found:
            raise InputError(f"{name}: is {DESCRIPTIONS[found]}, not {DESCRIPTIONS[self.kind]}. {reason}".strip())

    def check_no_columns(self, name: str) -> None:
        if self.label_column or self.ignore_columns:
            raise InputError(f"{name}: has no named columns; --label-column and --ignore-columns are for tables.")


@dataclasses.dataclass(frozen=True)
class Listed:
    """Nodes and edges as a file lists them. `ends` index the rows of `nodes`, and `where` places an edge."""

    nodes: Features
    ends: Int[np.ndarray, "L 2"]
    edges: Features
    where: Where


def split_graphs(listed: Listed, owners: Int[np.ndarray, " n"], labels: Int[np.ndarray, " G"]) -> Graphs:
    """`owners` gives each node's graph. The nodes of a graph keep their order, and need not be adjacent."""
    sides = owners[listed.ends]
    if (crossing := sides[:, 0] != sides[:, 1]).any():
        raise InputError(f"{listed.where(int(crossing.argmax()))}: the edge joins nodes of two different graphs.")
    nodes = or_constant(listed.nodes)
    values, ends = nodes.values, listed.ends
    if (np.diff(owners) < 0).any():
        order = np.argsort(owners, kind="stable")
        values, ends = values[order], np.argsort(order)[ends]
    senders, receivers, edges = tidy(ends, listed.edges.values, len(owners))
    starts = np.concatenate([[0], np.bincount(owners).cumsum()])
    bounds = np.searchsorted(receivers, starts)
    shift = np.repeat(starts[:-1], np.diff(bounds)).astype(np.int32)
    parts = [np.split(array, bounds[1:-1]) for array in (senders - shift, receivers - shift, edges)]
    return Graphs(map(Graph, np.split(values, starts[1:-1]), *parts), labels, nodes.names, listed.edges.names)


def make_network(
    listed: Listed, labels: Int[np.ndarray, " n"], names: Sequence[str], splits: Bool[np.ndarray, "S 3 n"] | None
) -> Network:
    nodes = or_constant(listed.nodes)
    graph = Graph(nodes.values, *tidy(listed.ends, listed.edges.values, len(labels)))
    splits = None if splits is None else splits & (labels >= 0)  # nothing can be learned or scored without a label
    return Network(graph, labels, names, splits, nodes.names, listed.edges.names)


def graphs_dataset(graphs: Graphs, classes: tuple[str, ...]) -> Dataset:
    digest = Digest()
    digest.add("graphs", graphs.labels.astype("<i4").tobytes())
    for index in range(len(graphs)):
        _add_graph(digest, graphs[index])
    totals = {"nodes": int(graphs.node_counts.sum()), "edges": int(graphs.edge_counts.sum())}
    shape = (int(graphs.node_counts.max()), len(graphs.node_columns))
    splits: dict[str, Any] = {"train": graphs}  # its examples are not dicts, as they differ in size
    return Dataset("graphs", splits, classes, shape, digest.text(), totals)


def network_dataset(network: Network, classes: tuple[str, str]) -> Dataset:
    digest = Digest()
    digest.add("network", network.labels.astype("<i4").tobytes())
    digest.add(b"" if network.splits is None else network.splits.tobytes())
    _add_graph(digest, network.graph)
    totals = {
        "nodes": len(network),
        "edges": len(network.graph.senders),
        "anomalies": int((network.labels == 1).sum()),
        "unlabelled": int((network.labels == -1).sum()),
    }
    return Dataset("network", {"train": network}, classes, (len(network.node_columns),), digest.text(), totals)


def _add_graph(digest: Digest, graph: Graph) -> None:
    digest.add(graph.nodes.shape, graph.edges.shape)
    for array, stored in ((graph.nodes, "<f4"), (graph.edges, "<f4"), (graph.senders, "<i4"), (graph.receivers, "<i4")):
        digest.add(array.astype(stored, copy=False).tobytes())
