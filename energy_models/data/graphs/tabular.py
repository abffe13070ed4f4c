"""Graphs as a table of nodes, a table of edges and perhaps a table of labels."""

import numpy as np

from energy_models.data import columns, numerals
from energy_models.data.files import Files
from energy_models.data.graphs import classes, datasets, headers, pairing
from energy_models.data.graphs.datasets import Listed, Request
from energy_models.data.graphs.features import Coded
from energy_models.data.graphs.ids import NodeIds, matched
from energy_models.data.graphs.joining import check_found, filled, join, likely_ids
from energy_models.data.graphs.rows import read_text
from energy_models.data.graphs.sheets import Sheet
from energy_models.data.source import Dataset
from energy_models.errors import InputError


def read_tables(files: Files, found: pairing.Found, request: Request) -> Dataset:
    node_file, edge_file, label_file = (pairing.only(files, found, role) for role in ("node", "edge", "label"))
    assert node_file is not None
    assert edge_file is not None
    expected = (*headers.NODE_NAMES, *filter(None, [request.label_column]))

    def sheet(index: int) -> Sheet:
        return Sheet(headers.parse(read_text(files, index), files.describe(index), expected), request.ignore_columns)

    nodes, extra = sheet(node_file), None if label_file is None else sheet(label_file)
    graphs = _graph_ids(nodes, request)
    id_columns = likely_ids(nodes)
    ids = set(nodes.table.columns[id_columns[0]]) if id_columns[0] is not None else set()
    table = headers.parse_edges(read_text(files, edge_file), files.describe(edge_file), ids, graphs is None)
    edges = Sheet(table, request.ignore_columns)
    for name in request.ignore_columns:
        if not any(columns.matching(one.table, name) for one in (nodes, edges, extra) if one is not None):
            columns.named(nodes.table, name, "--ignore-columns")

    node_ids, ends = join(nodes, id_columns, edges, graphs)
    labels, source = _labels(nodes, extra, graphs, node_ids, request.label_column)
    splits = nodes.claim_splits()
    edges.taken.update(edges.table.find(["split"]))
    nodes.warn_of_labels(None if graphs is None else graphs.codes)
    if graphs is not None:
        edges.warn_of_labels(graphs.codes[ends[:, 0]])
    in_network = graphs is None
    listed = Listed(nodes.features(in_network=in_network), ends, edges.features(in_network=in_network), edges.where)
    if graphs is not None:
        numbers, names = classes.graph_classes(labels, source.name, lambda _: source.name)
        return datasets.graphs_dataset(datasets.split_graphs(listed, graphs.codes, numbers), names)
    numbers, pair = classes.anomalies(labels, source.name, request.positive)
    return datasets.network_dataset(datasets.make_network(listed, numbers, node_ids.ids.texts, splits), pair)


def _graph_ids(nodes: Sheet, request: Request) -> Coded | None:
    """Each node's graph, or None for a network."""
    column = nodes.claim(headers.GRAPH_IDS, "graph's id")
    graphs = None if column is None else filled(nodes, column, "graph's id")
    if column is None or graphs is None or (len(graphs.texts) == 1 and request.kind != "graphs"):
        request.check_kind(nodes.name, "network", "A set of graphs needs a column graph_id in its node table.")
        return None
    title = nodes.table.header[column]
    request.check_kind(nodes.name, "graphs", f"If {title!r} does not tell graphs apart, name it in --ignore-columns.")
    return graphs


def _labels(
    nodes: Sheet, extra: Sheet | None, graphs: Coded | None, ids: NodeIds, name: str | None
) -> tuple[Coded, Sheet]:
    """A label for each graph or, in a network, for each node; and the table that they come from."""
    usual = headers.NODE_LABELS if graphs is None else headers.GRAPH_LABELS
    owners = ids.ids if graphs is None else graphs
    source, column, places = nodes, None, owners.codes
    if extra is not None and (column := extra.claim_label(name, usual)) is not None:
        key = None if graphs is None else extra.claim(headers.GRAPH_IDS, "graph's id")
        key = likely_ids(extra)[0] if key is None else key
        if key is None:
            raise InputError(
                f"{extra.name}: needs a column {'id' if graphs is None else 'graph_id'} beside the labels."
            )
        source, places = extra, matched(owners.texts, extra.coded(key))
        check_found(places, extra, key, f"is not in {nodes.name}")
    elif (column := nodes.claim_label(name, usual)) is None:
        lacking, wanted = nodes if extra is None else extra, f"{name!r}, which --label-column names" if name else ""
        raise InputError(
            f"{lacking.name}: has no column {wanted or 'label; name it with --label-column'}. "
            f"The header is {columns.shown(lacking.table)}."
        )
    cells = classes.merged(source.coded(column))
    what = "node" if graphs is None else "graph"
    is_given = np.array([text.casefold() not in numerals.MISSING for text in cells.texts])[cells.codes]
    codes = np.full(len(owners.texts), len(cells.texts))  # the code of no label
    rows = np.flatnonzero(is_given)[::-1]  # backwards, so that the first row of each stays
    codes[places[rows]] = cells.codes[rows]
    for row in np.flatnonzero(is_given & (codes[places] != cells.codes))[:1]:
        raise InputError(
            f"{source.table.where(row, column)}: {what} {owners.texts[places[row]]!r} has the label "
            f"{cells.texts[cells.codes[row]]!r} here and {cells.texts[codes[places[row]]]!r} above. "
            f"A {what} has one label; check --label-column."
        )
    for graph in np.flatnonzero(codes == len(cells.texts))[: 0 if graphs is None else 1]:
        raise InputError(
            f"{nodes.where(owners.first_row(graph))}: graph {owners.texts[graph]!r} has no label in {source.name}."
        )
    texts, (used, codes) = [*cells.texts, ""], np.unique(codes, return_inverse=True)
    return Coded([texts[code] for code in used], codes), source
