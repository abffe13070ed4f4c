"""What the columns of node and edge tables are called by pandas, networkx, Gephi, Neo4j and people."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Iterator

import numpy as np

from energy_models.data import columns, limits, tables
from energy_models.data.graphs.features import number
from energy_models.data.graphs.masks import MASK_NAMES
from energy_models.data.tables import Table
from energy_models.errors import InputError

END_PAIRS = tuple(
    (f"{one}{suffix}", f"{other}{suffix}")
    for one, other in (
        ("source", "target"), ("source", "destination"), ("src", "dst"), ("src", "dest"), ("src", "tgt"),
        ("from", "to"), ("sender", "receiver"), ("senders", "receivers"), ("node1", "node2"), ("nodea", "nodeb"),
        ("id1", "id2"), ("start", "end"), ("u", "v"),
    )
    for suffix in ("id", "node", "nodeid", "")
)  # fmt: skip
NODE_IDS = ("node_id", "node", "vertex_id", "vertex", "node_index", "node_idx", "id")
GRAPH_IDS = (
    ("graph", "graph_id", "graph_index", "graph_idx", "graph_indicator", "graph_name", "graph_number"),
    ("molecule", "molecule_id", "molecule_name", "mol_id"),
)
GRAPH_LABELS = (("graph_label", "graph_labels", "graph_class"), ("label", "labels", "class", "target"), ("y",))
NODE_LABELS = (
    (
        "label", "labels", "node_label", "class", "target", "anomaly", "is_anomaly", "anomalous", "outlier",
        "is_outlier", "fraud", "is_fraud",
    ),
    ("y",),
)  # fmt: skip
SPLIT_NAMES = ("split", "subset", "partition", "set")
END_NAMES = tuple(name for pair in END_PAIRS for name in pair)
NODE_NAMES = (
    *NODE_IDS,
    *SPLIT_NAMES,
    *(name for group in (*GRAPH_IDS, *GRAPH_LABELS, *NODE_LABELS, *MASK_NAMES) for name in group),
)

HEADER_LINES = 12
_NO_ROW = r" *#(?:[ \t].*|[^,;\t| \n]*)$|sep=.*"  # but "#jax,#flax" is an edge between two hashtags
_NEO4J_ROLES = {"ID": "node_id", "START_ID": "start_id", "END_ID": "end_id", "LABEL": "node_type", "TYPE": "relation"}
_NEO4J_ROLE = re.compile(r".*:(ID|START_ID|END_ID|LABEL|TYPE)(\(.*\))?")
_NEO4J_TYPE = re.compile(r"(?<=.):(int|long|float|double|boolean|byte|short|char|string)$", re.I)


def retitled(title: str) -> str:
    """Neo4j writes a column's role or type after a colon."""
    if match := _NEO4J_ROLE.fullmatch(title):
        return _NEO4J_ROLES[match[1]]
    return {"_labels": "node_type", "_type": "relation"}.get(title) or _NEO4J_TYPE.sub("", title)


def first_keys(text: str) -> Iterator[set[str]]:
    """The cells of the first lines, as names are compared. One of those lines is the header."""
    for line in text[: tables.HEAD_BYTES].split("\n")[:HEADER_LINES]:
        yield {tables.key(retitled(cell.strip(' "'))) for cell in _cells(line)}


def names_ends(text: str) -> bool:
    return any(one in keys and other in keys for keys in first_keys(text) for one, other in END_PAIRS)


def parse(text: str, name: str, expected: Collection[str]) -> Table:
    limits.check_count(name, text.count("\n"), limits.MAX_TABLE_LINES, "lines")
    table = tables.parse_table(_delimited(text), name, expected)
    kept = [column for column, title in enumerate(table.header) if not title.endswith(":IGNORE")]
    if not any(table.header[column] for column in kept):
        raise InputError(f"{name}: its header names no columns.")
    return dataclasses.replace(
        table, header=[retitled(table.header[at]) for at in kept], columns=[table.columns[at] for at in kept]
    )


def parse_edges(text: str, name: str, ids: Collection[str], may_have_features: bool) -> Table:
    """An edge list may lack a header, as networkx and SNAP write it. Its first row then names nodes."""
    line = next(iter(_filled(text)), "")
    first = [cell.strip(' "') for cell in _cells(line)]
    is_edge = len(first) > 1 and first[0] and (any(cell in ids for cell in first[:2]) or _are_numbers(first[:2]))
    if not is_edge or names_ends(text):
        table = parse(text, name, (*END_NAMES, *GRAPH_IDS[0]))
        if not names_ends(text) and all(title and title in ids for title in table.header[:2]):
            raise InputError(f"{name}: its header is an edge: {columns.shown(table)}. Add the header source,target.")
        return table
    if "{" in text:
        text = re.sub(r"(?m)[,;\t ]\{\}$", "", text)
        if match := re.search(r"[,;\t ]\{", text):
            at = text.count("\n", 0, match.start()) + 1
            raise InputError(f"{name}, line {at}: holds a dictionary. Use write_edgelist(data=False), or data=[keys].")
    text = _delimited(re.sub(f"(?m)^(?:{_NO_ROW})", "", text) if "#" in text or "sep=" in text else text)
    line = next(iter(_filled(text)), "")
    delimiter = next((mark for mark in "\t;|," if mark in line), ",")
    extra = [f"attribute {at + 1}" for at in range(line.rstrip(delimiter).count(delimiter) - 1)]
    if extra and not may_have_features:
        raise InputError(f"{name}: has no header. Add one that names source, target and any graph_id.")
    if line == "0,1":
        warnings.warn(f"{name}: '0,1' is read as an edge. If it is a header, make it 'source,target'.", stacklevel=2)
    header = ["source", "target", *(["weight"] if len(extra) == 1 else extra)]
    table = parse(f"{delimiter.join(header)}\n{text}", name, header)
    return dataclasses.replace(table, lines=np.asarray(table.lines) - 1)


def end_columns(table: Table, taken: Collection[int]) -> tuple[int, int]:
    """By their names, or else the first two that have no other role."""
    keys = [None if column in taken else tables.key(title) for column, title in enumerate(table.header)]
    for one, other in END_PAIRS:
        if one in keys and other in keys:
            return keys.index(one), keys.index(other)
    free = [column for column, key in enumerate(keys) if key and not is_row_id(table.header[column])]
    if len(free) < 2:
        raise InputError(f"{table.name}: needs the columns source and target. The header is {columns.shown(table)}.")
    return free[0], free[1]


def is_row_id(title: str) -> bool:
    return columns.is_identifier(title) or tables.key(title) in ("edgeid", "edgeindex", "key")


def _are_numbers(cells: list[str]) -> bool:
    return all(np.isfinite(number(cell)) for cell in cells)


def _cells(line: str) -> list[str]:
    return re.split(r"[,;\t|]", line) if re.search(r"[,;\t|]", line) else line.split()


def _filled(text: str) -> list[str]:
    return re.findall(rf"(?m)^(?!{_NO_ROW})(?=.*\w).+", text[: tables.HEAD_BYTES])


def _delimited(text: str) -> str:
    """Spaces separate the columns only where nothing else does."""
    if re.search(r"[,;\t|]", "".join(_filled(text))):
        return text
    if "#" in text:
        text = re.sub(r"(?m)^# +", "#", text)
    if "  " in text or "\n " in text or text.startswith(" "):
        text = re.sub(r"(?m)^ +| +(?= )", "", text)
    return text.replace(" ", "\t")
