"""Joins an edge table to its node table."""

import numpy as np
from jaxtyping import Int

from energy_models.data import columns
from energy_models.data.graphs import headers
from energy_models.data.graphs.features import Coded
from energy_models.data.graphs.ids import NodeIds, matched
from energy_models.data.graphs.sheets import Sheet
from energy_models.errors import InputError


def filled(sheet: Sheet, column: int, what: str) -> Coded:
    cells = sheet.coded(column)
    if "" in cells.texts:
        raise InputError(f"{sheet.table.where(cells.first_row(cells.texts.index('')), column)}: the {what} is missing.")
    return cells


def likely_ids(sheet: Sheet) -> list[int | None]:
    """The columns that could hold the ids, likeliest first. None stands for the rows' numbers, from 0."""
    table = sheet.table
    if named := [at for name in headers.NODE_IDS for at in table.find([name]) if at not in sheet.taken]:
        return [*named, *table.find(["name"])]
    free = [at for at in range(len(table.header)) if at not in sheet.taken]
    indices = [at for at in free if not table.header[at] or columns.is_identifier(table.header[at])]
    first = [at for at in free if at not in indices][:1]
    return [*table.find(["name"]), *(at for at in first if at not in table.find(headers.NODE_NAMES)), *indices, None]


def join(
    nodes: Sheet, id_columns: list[int | None], edges: Sheet, graphs: Coded | None
) -> tuple[NodeIds, Int[np.ndarray, "L 2"]]:
    """The nodes' ids, and the node table's row for both ends of each edge."""
    edge_graphs, graph_column = None, edges.claim(headers.GRAPH_IDS, "graph's id")
    if graphs is not None and graph_column is not None:
        edge_graphs = matched(graphs.texts, edges.coded(graph_column))
        check_found(edge_graphs, edges, graph_column, f"has no nodes in {nodes.name}")
    end_columns = headers.end_columns(edges.table, edges.taken)
    edges.taken.update(end_columns)
    wanted = [edges.coded(column) for column in end_columns]
    owners = None if graphs is None or edge_graphs is None else graphs.codes
    named = nodes.table.find(headers.NODE_IDS)

    tried = []
    for column in id_columns:
        ids = NodeIds(
            Coded.of([str(row) for row in range(len(nodes))]) if column is None else nodes.coded(column), owners
        )
        if column in named or column == id_columns[-1] or not ids.repeat():
            ends = np.stack([ids.rows(end, edge_graphs) for end in wanted], axis=1)
            tried.append((float((ends >= 0).mean()), column, ids, ends))
            if tried[-1][0] > 0.5:  # the rest are mistakes to report, even if another column would fit them all
                break
    _, column, ids, ends = max(tried, key=lambda attempt: attempt[0])
    nodes.taken.update(named if column is None else [*named, column])
    if column is not None:
        filled(nodes, column, "node's id")
        if repeat := ids.repeat():
            advice = " If ids repeat between graphs, the edge table needs graph_id too." if graphs else ""
            raise InputError(
                f"{nodes.where(repeat[0])}: node {nodes.table.columns[column][repeat[0]][:60]!r} "
                f"is already on line {nodes.table.lines[repeat[1]]}.{advice}"
            )
    if (missing := ends < 0).any():
        row, end = divmod(int(missing.argmax()), 2)
        place = "the rows, counted from 0," if column is None else f"column {nodes.table.header[column] or 1!r}"
        raise InputError(
            f"{edges.where(row)}: an edge to node {edges.table.columns[end_columns[end]][row][:60]!r}, which is not "
            f"in {place} of {nodes.name}{'' if owners is None else ' for this graph'}."
        )
    return ids, ends


def check_found(places: Int[np.ndarray, " rows"], sheet: Sheet, column: int, fault: str) -> None:
    for row in np.flatnonzero(places < 0)[:1]:
        raise InputError(f"{sheet.table.where(row, column)}: {sheet.table.columns[column][row][:60]!r} {fault}.")
