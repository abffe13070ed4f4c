"""Graphs as named arrays: .npz files in the common layouts, and MATLAB files in CARE-GNN's."""

import numpy as np
from jaxtyping import Int, Shaped

from energy_models.data import limits
from energy_models.data.graphs import classes, datasets, features
from energy_models.data.graphs.datasets import Listed, Request
from energy_models.data.graphs.edges import Where, checked_ends
from energy_models.data.graphs.features import Coded, Features
from energy_models.data.graphs.masks import stored_masks
from energy_models.data.graphs.stores import Store
from energy_models.data.labels import as_text
from energy_models.data.source import Dataset
from energy_models.data.sparse import Sparse
from energy_models.errors import InputError

EDGE_LISTS = ("edges", "edge_index", "edge_list", "edgelist")
END_PAIRS = (("senders", "receivers"), ("src", "dst"), ("row", "col"))
ADJACENCIES = ("homo", "adj", "adj_matrix", "adjacency", "network", "a")
NODE_FEATURES = (
    "node_features", "features", "x", "node_feat", "node_attr", "feature", "feat", "feats", "attributes", "attr",
    "attr_matrix",
)  # fmt: skip
EDGE_FEATURES = ("edge_features", "edge_attr", "edge_feat", "edge_weight", "edge_weights")
EDGE_TYPES = ("edge_type", "edge_types", "edge_labels")
NODE_LABELS = ("node_labels", "labels", "label", "y", "node_label", "gnd")
GRAPH_LABELS = ("graph_labels", "labels", "label", "y")
OWNERS = ("graph_indicator", "batch", "graph_id", "graph_ids")

# CARE-GNN's Amazon file stores its unlabelled users first, as normal ones.
AMAZON = ((11_944, 25), ("relation=upu", "relation=usu", "relation=uvu"))
AMAZON_UNLABELLED = 3_305


def holds_graph(store: Store) -> bool:
    # Names this short also occur beside images, so they count only in a MATLAB file with labels.
    if store.is_matlab:
        return bool(_adjacencies(store)) and (store.find(ADJACENCIES[:-1]) or store.find(NODE_LABELS)) is not None
    if store.find(("images", "image", "tokens")):
        return False
    has_pair = any(store.find([one]) and store.find([other]) for one, other in END_PAIRS)
    return has_pair or bool(store.find(EDGE_LISTS + ADJACENCIES[:-1]))


def read_store(store: Store, request: Request) -> Dataset:
    owner_key = store.find(OWNERS)
    request.check_kind(store.name, "graphs" if owner_key else "network")
    request.check_no_columns(store.name)
    label_key = store.find(GRAPH_LABELS if owner_key else NODE_LABELS)
    if not label_key:
        wanted, held = (GRAPH_LABELS if owner_key else NODE_LABELS)[:4], ", ".join(list(store.loaders)[:12])
        raise InputError(f"{store.name}: has no labels, only {held}. Name them one of {', '.join(wanted)}.")
    labels, label_name = _vector(store, label_key), store.describe(label_key)
    owners = Coded.of(_vector(store, owner_key)).in_order() if owner_key else None
    count, lister = (len(owners.codes), owner_key) if owners else (len(labels), label_key)
    limits.check_count(store.name, count, limits.MAX_NODES, "nodes")
    key = store.find(NODE_FEATURES)
    nodes = _real(store, key, count, f"{lister} has {count:,} nodes") if key else features.joined([], count, "")
    if owners and (key := store.find(["node_labels"])):
        types = Coded.of(_vector(store, key))
        _check_length(store.describe(key), len(types.codes), count, f"{lister} has {count:,} nodes")
        nodes = features.joined([features.one_hot(types, "label", store.describe(key)), nodes], count, store.name)
    listed = Listed(nodes, *_edges(store, count))

    if owners:
        _check_length(label_name, len(labels), len(owners.texts), f"{owner_key} has {len(owners.texts):,} graphs")
        numbers, names = classes.graph_classes(Coded.of(labels), label_name, _rows(label_name))
        return datasets.graphs_dataset(datasets.split_graphs(listed, owners.codes, numbers), names)
    numbers, pair = classes.anomalies(Coded.of(labels), label_name, request.positive)
    if (nodes.values.shape, listed.edges.names) == AMAZON:
        numbers[:AMAZON_UNLABELLED] = -1
    ids = as_text(_vector(store, key)).tolist() if (key := store.find(["node_ids"])) else []
    _check_length(f"{store.name}, node_ids", len(ids) or count, count, f"{lister} has {count:,} nodes")
    return datasets.network_dataset(datasets.make_network(listed, numbers, ids, stored_masks(store, count)), pair)


def _rows(name: str) -> Where:
    return lambda row: f"{name}[{row}]"


def _check_length(name: str, length: int, expected: int, reason: str) -> None:
    if length != expected:
        raise InputError(f"{name}: has {length:,} rows, but {reason}.")


def _vector(store: Store, key: str) -> Shaped[np.ndarray, " N"]:
    """From a row, a column or one-hot rows."""
    array = store.array(key)
    if array.ndim == 1 or (array.ndim == 2 and 1 in array.shape):
        return array.ravel().astype(np.uint8) if array.dtype.kind == "b" else array.ravel()
    is_binary = array.ndim == 2 and array.size and array.dtype.kind not in "SU" and np.isin(array, (0, 1)).all()
    if is_binary and (array.sum(axis=1) <= 1).all():
        return np.where(array.any(axis=1), array.argmax(axis=1), np.nan)
    raise InputError(f"{store.describe(key)}: must be one list of values, and has the shape {array.shape}.")


def _real(store: Store, key: str, count: int, reason: str) -> Features:
    array, name = store.array(key), store.describe(key)
    if array.ndim > 2:
        raise InputError(f"{name}: must be a matrix with a row of features for each, and has the shape {array.shape}.")
    array = array[:, None] if array.ndim == 1 else array
    _check_length(name, len(array), count, reason)
    features.check_room(name, *array.shape)
    return features.real(array, _rows(name))


def _adjacencies(store: Store) -> list[str]:
    """The relations, if there are any: `homo` is then only their union."""
    relations = sorted((key for key in store.loaders if key.lower().startswith("net_")), key=str.lower)
    return relations or list(filter(None, [store.find(ADJACENCIES)]))


def _edges(store: Store, count: int) -> tuple[Int[np.ndarray, "L 2"], Features, Where]:
    if store.is_matlab or not (found := _edge_list(store)):
        return _relations(store, _adjacencies(store), count)
    key, listed = found
    limits.check_count(store.describe(key), len(listed), limits.MAX_LISTED_EDGES, "edges")
    where, reason, parts = _rows(store.describe(key)), f"{key} has {len(listed):,} edges", []
    ends = checked_ends(listed, count, where)
    if type_key := store.find(EDGE_TYPES):
        types = Coded.of(_vector(store, type_key))
        _check_length(store.describe(type_key), len(types.codes), len(ends), reason)
        if len(types.texts) > 1 or store.find(OWNERS):
            parts.append(features.one_hot(types, "relation", store.describe(type_key)))
    if feature_key := store.find(EDGE_FEATURES):
        parts.append(_real(store, feature_key, len(ends), reason))
    return ends, features.joined(parts, len(ends), store.name), where


def _edge_list(store: Store) -> tuple[str, Shaped[np.ndarray, "L 2"]] | None:
    if key := store.find(EDGE_LISTS):
        array = store.array(key)
        if not array.size:
            return key, np.zeros((0, 2), np.int64)
        if array.ndim != 2 or 2 not in array.shape:
            raise InputError(f"{store.describe(key)}: must have the shape (edges, 2) or (2, edges), not {array.shape}.")
        # Two edges fit either way round, so the name decides.
        is_wide = array.shape[1] != 2 or (array.shape[0] == 2 and key.lower() == "edge_index")
        return key, array.T if is_wide else array
    for names in END_PAIRS:
        if (one := store.find(names[:1])) and (other := store.find(names[1:])):
            senders, receivers = _vector(store, one), _vector(store, other)
            _check_length(store.describe(other), len(receivers), len(senders), f"{one} has {len(senders):,}")
            return f"{one} and {other}", np.stack([senders, receivers], axis=1)
    return None


def _relations(store: Store, keys: list[str], count: int) -> tuple[Int[np.ndarray, "L 2"], Features, Where]:
    """Any entry other than 0 is an edge."""
    lists: list[np.ndarray] = []
    for key in keys:
        matrix, name = store.matrix(key), store.describe(key)
        if matrix.shape != (count, count):
            raise InputError(f"{name}: has the shape {matrix.shape}, but there are {count:,} nodes.")
        values = matrix.values if isinstance(matrix, Sparse) else matrix
        if values.dtype.kind in "SU" or not np.isfinite(values).all():
            raise InputError(f"{name}: an adjacency matrix must hold finite numbers.")
        limits.check_count(name, int(np.count_nonzero(values)) + sum(map(len, lists)), limits.MAX_LISTED_EDGES, "edges")
        if isinstance(matrix, Sparse):
            lists.append(np.stack([matrix.rows, matrix.columns], axis=1)[values != 0].astype(np.int64))
        else:
            lists.append(np.argwhere(matrix))
    ends = np.concatenate(lists)
    names = tuple(f"relation={key[4:].lower()}" for key in keys) if len(keys) > 1 else ()
    features.check_room(store.name, len(ends), len(names))
    relations = np.repeat(np.eye(len(keys), len(names), dtype=np.float32), list(map(len, lists)), axis=0)
    return ends, Features(relations, names), lambda row: f"{store.name}, entry {tuple(ends[row].tolist())}"
